"""The smallest and plainest call that fails as an explored one did, and that call in words."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from numerics.comparison.exploring.sizes import Dimension
from numerics.comparison.exploring.space import Edit, Edits, Step, words_for
from numerics.comparison.exploring.trials import Trials
from numerics.comparison.patterns import size_rule
from numerics.model.program.sample import Sample
from numerics.reference.judge.records import Result

_COMPILES = 8
_CLOSE = 1.2
"""The factor to which an amount is narrowed down."""
_TILES = 2, 4, 8, 16, 32, 64, 128, 256


@dataclass(frozen=True)
class FailingCall:
    """A call that fails, with the calls that must come before it."""

    edits: Edits
    """Those that it needs."""
    words: str
    earlier: tuple[Sample, ...]
    sample: Sample
    result: Result


class Shrinker:
    """Leaves out each edit that is not needed, and makes the others as mild as they can be."""

    def __init__(
        self, trials: Trials, dimensions: Sequence[Dimension], edits: Edits, failure: Result
    ) -> None:
        self._trials, self._edits, self._failure = trials, edits, failure
        self._dimensions = {dimension.edit.subject: dimension for dimension in dimensions}
        self._most_compiles = trials.compiles + _COMPILES

    def shrunk(self, before: Sample | None) -> FailingCall:
        """`before` is the call that came before the one that failed."""
        earlier = self._needed_first(before)
        rules: dict[str, str] = {}
        if not earlier:
            for edit in self._edits if len(self._edits) > 1 else ():
                if rest := tuple(other for other in self._edits if other is not edit):
                    self._fails(rest)
            for edit in self._edits:
                if edit.step == Step.SIZE:
                    rules[edit.subject] = self._shrink_size(edit)
                elif edit.amount:
                    self._shrink_amount(edit)
        needed = self._edits
        words = ", and ".join(rules.get(edit.subject, str(edit)) for edit in needed) or words_for(needed)
        if not earlier and not self._trials.builds_by_layout:
            self._shrink_other_sizes()
        if earlier:
            shapes = ", ".join(str(list(shape)) for shape in earlier[-1].shapes)
            words += (
                f", after an earlier call{f' on {shapes}' * (earlier[-1] is not self._trials.space.sample)}"
            )
        sample = self._trials.space.made(self._edits)
        assert sample is not None
        return FailingCall(needed, words, earlier, sample, self._failure)

    def _needed_first(self, before: Sample | None) -> tuple[Sample, ...]:
        """No call if it fails on a new build too. Else the fewest after which it does."""
        trials, sample = self._trials, self._trials.space.sample
        longest = (sample, before) if before else (sample,)
        if not trials.is_called_as_the_model:
            return ()
        if not trials.can_restart:  # All that can be seen is whether the sample itself now fails.
            return longest if self._fails(()) else ()
        for earlier in dict.fromkeys([(), (sample,), longest[1:], longest]):
            if (finding := trials.afresh(self._edits, earlier)) and finding.failure:
                break
        if earlier and (finding := trials.afresh((), earlier)) and finding.failure:
            self._edits, self._failure = (), finding.failure
        self._most_compiles = trials.compiles + _COMPILES
        return earlier

    def _fails(self, edits: Edits) -> bool | None:
        """Take these edits if they fail too. None if they make no valid call, or cost a compile too many."""
        is_reshaped = any(edit.step in (Step.SIZE, Step.LAYOUT) for edit in edits)
        if is_reshaped and self._trials.compiles >= self._most_compiles:
            return None
        if (finding := self._trials.attempt(edits)) and finding.failure:
            self._edits, self._failure = edits, finding.failure
        return finding.failure is not None if finding else None

    def _with(self, edit: Edit) -> Callable[[float], bool | None]:
        place = next(at for at, other in enumerate(self._edits) if other.change is edit.change)
        return lambda amount: self._fails(
            (*self._edits[:place], replace(edit, amount=amount), *self._edits[place + 1 :])
        )

    def _shrink_amount(self, edit: Edit) -> None:
        fails, good, bad = self._with(edit), 1.0, abs(edit.amount)
        while max(bad / good, good / bad) > _CLOSE:
            middle = float(f"{math.sqrt(good * bad):.2g}")
            good, bad = (good, middle) if fails(math.copysign(middle, edit.amount)) else (middle, bad)

    def _shrink_size(self, edit: Edit) -> str:
        """Try sizes until a rule tells the failing ones from the others, and keep the least that fails."""
        dimension, fails, found = self._dimensions[edit.subject], self._with(edit), int(edit.amount)
        verdicts: dict[int, bool | None] = {found: True, dimension.size: False}
        best = self._edits, self._failure

        def sizes(verdict: bool) -> set[int]:
            return {size for size, other in verdicts.items() if other is verdict}

        def tried(size: int) -> bool | None:
            nonlocal best
            if size not in verdicts and dimension.allows(size):
                verdicts[size] = fails(size)
                best = (self._edits, self._failure) if verdicts[size] and size == min(sizes(True)) else best
            return verdicts.get(size)

        own = dimension.size
        for size in (own - 1, 2 * own, own + 1, 1, 3, *_TILES):
            if size <= 2 * max(own, 64):
                tried(size)
        while (
            sizes(False)
            and min(sizes(True)) - (below := max((n for n in verdicts if n < min(sizes(True))), default=0))
            > 1
        ):
            if tried((below + min(sizes(True))) // 2) is None:
                break
        least = min(sizes(True))
        tried(least + 1)
        if least > 2 and tried(power := 1 << least.bit_length()) is False:
            for tile in _TILES[: least.bit_length() - 1]:
                tried(power + tile)
        self._edits, self._failure = best
        return f"{edit.subject} is {size_rule(sizes(True), sizes(False)) or f'{min(sizes(True)):,}'}"

    def _shrink_other_sizes(self) -> None:
        """Only to a size that passes by itself, so that it stays the same fault."""
        for subject, dimension in self._dimensions.items():
            if all(edit.subject != subject for edit in self._edits):
                for size in (size for size in (1, 2, 8) if size < dimension.size and dimension.allows(size)):
                    held = self._edits, self._failure
                    if self._fails((*self._edits, dimension.at(size))):
                        if (alone := self._trials.attempt((dimension.at(size),))) and not alone.failure:
                            break
                        self._edits, self._failure = held
