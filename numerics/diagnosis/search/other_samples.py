"""The samples that a fix was not found on: which of them join the search, and how the rest do."""

import contextlib
import itertools
from dataclasses import dataclass
from functools import cached_property

from numerics.comparison.calls import Call
from numerics.comparison.checker import RunnerResult
from numerics.comparison.reference import NoReferenceError, Reference
from numerics.diagnosis.records import HeldOut
from numerics.diagnosis.search.built_in import built_in_calls, gated
from numerics.diagnosis.search.fixes import Verifier
from numerics.diagnosis.search.headroom import Peaks, peaks_of
from numerics.reference.judge.records import FAIL, PASS, SampleResult

_HELD_OUT_GIVEN, _HELD_OUT_BUILT_IN = 4, 2
"""One sample in so many is kept out of the search."""
_MOST_RANGED = 8


@dataclass(frozen=True)
class _Row:
    result: SampleResult
    index: int
    is_held_out: bool
    is_built_in: bool = False


class OtherSamples:
    """Scores each fix on the samples, and offers the search those on which it fails."""

    def __init__(self, verify: Verifier) -> None:
        self._verify = verify
        others = [index for index in range(len(verify.calls)) if index != verify.diagnosed]
        self._held = set(others[::-_HELD_OUT_GIVEN])
        self._searched = [index for index in others if index not in self._held]
        self._offered: set[str] = set()
        self._rows: list[_Row] = []
        self.held_out: HeldOut | None = None
        """The score of the first fix that passed on every sample of the search."""

    @cached_property
    def _built_in(self) -> list[Call]:
        return list(built_in_calls(self._verify.calls))

    @cached_property
    def peaks(self) -> Peaks:
        """On the first few of those that are not held out."""
        chosen = self._searched[:_MOST_RANGED]
        given = itertools.islice(self._verify.calls.given(), max(chosen, default=-1) + 1)
        calls = itertools.chain((e for e in given if e.index in chosen), self._built_in[::_HELD_OUT_BUILT_IN])
        return peaks_of(call.reference for call in calls if isinstance(call.reference, Reference))

    def add(self, judged: RunnerResult) -> None:
        """Take in a check of the fix on the given samples. If it passes, make it on the built-in ones."""
        results = judged.result.samples
        self._rows = [_Row(result, index, index in self._held) for index, result in enumerate(results)]
        if judged.result.verdict == PASS and self._built_in:
            for index, other in enumerate(gated(self._built_in, judged.runner, judged.calls)):
                self._rows.append(_Row(other, index, index % _HELD_OUT_BUILT_IN == 1, is_built_in=True))
        scores = [row.result for row in self._rows if row.is_held_out]
        if scores and not self.held_out and all(row.is_held_out for row in self._fresh_failures()):
            passed = sum(score.verdict == PASS for score in scores)
            self.held_out = HeldOut(len(scores), passed, max(score.relative_l2 for score in scores))

    def next_failure(self) -> Reference | None:
        """The worst failing sample that has not been offered yet. Those that are held out come last."""
        for row in sorted(
            self._fresh_failures(), key=lambda other: (other.is_held_out, -other.result.relative_l2)
        ):
            self._offered.add(row.result.name)
            if reference := self._reference(row):
                return reference
        return None

    def count(self) -> int:
        """How many samples the last fix was checked on."""
        return len(self._rows)

    def notes(self) -> list[str]:
        """The user's own samples decide the verdict. A failure of ours is only told."""
        return [
            f"the fix fails on {row.result.name}, with a relative L2 of {row.result.relative_l2:.3g}."
            for row in self._rows
            if row.is_built_in and row.result.verdict == FAIL
        ]

    def _fresh_failures(self) -> list[_Row]:
        return [e for e in self._rows if e.result.verdict == FAIL and e.result.name not in self._offered]

    def _reference(self, row: _Row) -> Reference | None:
        """A scan needs a graph with fixed sizes, and with the state that the call started from."""
        calls = self._verify.calls
        call = next(itertools.islice(self._built_in if row.is_built_in else calls.given(), row.index, None))
        if not isinstance(reference := call.reference, Reference):
            return None
        if reference.serves or reference.has_state:
            with contextlib.suppress(NoReferenceError):
                return Reference.open(reference.source.target, calls.request, reference.source.eager)
        return reference
