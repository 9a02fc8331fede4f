"""Which calls are explored: single edits, then the margin, and then edits together, uphill."""

import itertools
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from numerics._support.formats.floats import FLOATS
from numerics.comparison.checker import RunnerResult
from numerics.comparison.exploring.found import write_calls
from numerics.comparison.exploring.layouts import layout_edits
from numerics.comparison.exploring.margin import find_margin
from numerics.comparison.exploring.shrinking import FailingCall, Shrinker
from numerics.comparison.exploring.sizes import dimensions_of, size_edits
from numerics.comparison.exploring.space import Edit, Edits, Step
from numerics.comparison.exploring.steering import steering_edits
from numerics.comparison.exploring.trials import Trials, UnexplorableError
from numerics.comparison.exploring.values import in_turns, value_edits
from numerics.comparison.reference import NoReferenceError
from numerics.reference.judge.explored import Finding, with_exploration
from numerics.reference.judge.records import FAIL, Found
from numerics.reference.wide_weights import keeping_wide_weights

_ALONE = 0.65
"""The share of the calls that make one edit."""
_MARGIN_CALLS = 10
_CALLS_A_COMPILE, _CALLS_A_CAPTURE = 16, 8
"""For so many calls, one may cost a compile, or the capture of a large graph."""
_LARGE_GRAPH = 200
_REFUSALS = 4
"""After so many in a row, a dimension is taken to be fixed in what was built."""
_BEST, _ROUND = 4, 32
_RESHAPING = Step.SIZE, Step.LAYOUT


def explored(judged: RunnerResult, seed: int, folder: Path | None = None) -> RunnerResult:
    """The result after the calls that the request asks for. One that has failed already is left as it is."""
    result, count, waivers = judged.result, judged.calls.request.explore, judged.runner.waivers
    if not count or result.verdict == FAIL or result.stage != "compare":
        return judged
    try:
        with keeping_wide_weights(), Trials(judged) as trials:
            explorer = _Explorer(trials, count, seed, judged)
            margin, note = explorer.run()
    except (UnexplorableError, NoReferenceError) as error:
        return replace(judged, result=with_exploration(result, [], f"no call was explored: {error}", waivers))
    failures = [(_found(call, trials.space.names, folder), call.result) for call in explorer.failing]
    made, skipped = explorer.made, explorer.skipped
    doubt = trials.doubt or (
        "no call could be explored: the model or the build refused them all" if made == skipped else None
    )
    outside = ", ".join(trials.space.outside_their_ranges())
    notes = (
        *result.notes,
        *filter(None, (note, outside and f"the first sample lies outside the range of {outside}")),
    )
    result = replace(result, explored=made, skipped=skipped, margin=margin, notes=notes)
    found = tuple(sample for call in explorer.failing for sample in (*call.earlier, call.sample))
    return replace(judged, result=with_exploration(result, failures, doubt, waivers), found=found)


def _found(call: FailingCall, names: Sequence[str], folder: Path | None) -> Found:
    file = str(write_calls(folder, [*call.earlier, call.sample], names)) if folder else None
    shapes = ", ".join(f"{name} {list(shape)}" for name, shape in zip(names, call.sample.shapes, strict=True))
    return Found(f"{call.words} ({shapes})", f"fails when {call.words}: {call.result.reason}", file)


class _Explorer:
    """Spends the calls. Once a sort of edit has shown a fault, it goes on with the other sorts."""

    def __init__(self, trials: Trials, count: int, seed: int, judged: RunnerResult) -> None:
        self._trials, self._count, self._random = trials, count, random.Random(seed)
        self._dtype, self._progress = judged.result.dtype, judged.runner.progress
        space, model = trials.space, judged.calls.target.model
        self._dimensions = dimensions_of(space, trials.accepts, may_part=not trials.has_a_file)
        dtype = self._dtype if self._dtype in FLOATS else "float32"
        values = list(in_turns(value_edits(space)))
        layouts = list(layout_edits(space, trials.is_called_as_the_model)) if trials.sees_layouts else []
        steering = steering_edits(space, dtype, trials.runner.backend.name)[: count // 5]
        sizes = size_edits(space, self._dimensions, model)
        self._lists = [values[::2], sizes, values[1::2], steering, layouts]
        self._needed = [
            one.at(one.least if one.size < one.least else one.most)
            for one in self._dimensions
            if not one.allows(one.size)
        ]
        self._best: list[tuple[float, Edits]] = []
        self._done: set[Step] = set()
        self._shape: tuple[str, ...] = ()
        """The sizes and the layout that were last tried."""
        self._refusals = Counter[str]()
        self._reshapes = count // _CALLS_A_CAPTURE + 3 if len(space.program.nodes) > _LARGE_GRAPH else count
        self.failing: list[FailingCall] = []
        self.made = self.skipped = self._compiles = 0

    def run(self) -> tuple[float | None, str | None]:
        """Gives the margin, and a sentence on it."""
        singles = [(edit,) for edit in in_turns(self._lists)]
        late = []
        if self._trials.builds_by_layout:  # Each return to the sample's shape would cost a compile too.
            late = [edits for edits in singles if edits[0].step in _RESHAPING]
            singles = [edits for edits in singles if edits[0].step not in _RESHAPING]
        room = self._count - min(3 * len(late), 3 * self._most_compiles, self._count // 2)
        for_margin = min(_MARGIN_CALLS, room // 3) * bool(self._trials.space.places("real"))
        self._spend(iter(singles), max(round(room * _ALONE), min(room - for_margin, 20)))
        margin: tuple[float | None, str | None] = None, None
        if Step.VALUES not in self._done and not self._needed:
            margin = find_margin(self._trials, self._dtype, self._attempt, min(for_margin, room - self.made))
        self._spend(self._combinations(reshapes=not late), room)
        self._spend((edits for (first,) in late for edits in self._in_shape(first)), self._count)
        self._spend(self._combinations(reshapes=False), self._count)
        return margin

    @property
    def _most_compiles(self) -> int:
        return self._count // _CALLS_A_COMPILE + 3

    def _spend(self, many: Iterator[Edits], until: int) -> None:
        wanted = filter(self._is_wanted, map(self._completed, many))
        while self.made < until:
            size = min(_ROUND, until - self.made) if self._trials.is_offline else 1
            if not (batch := list(itertools.islice(wanted, size))):
                return
            self._attempts(batch)

    def _completed(self, edits: Edits) -> Edits:
        """With draws of its own, and with each size inside its range."""
        edits += tuple(edit for edit in self._needed if all(edit.subject != other.subject for other in edits))
        return tuple(
            edit if edit.seed else replace(edit, seed=self._random.getrandbits(62)) for edit in edits
        )

    def _is_wanted(self, edits: Edits) -> bool:
        is_new = any(edit.step in _RESHAPING for edit in edits) and _shape_of(edits) != self._shape
        if is_new and (self._compiles >= self._most_compiles or self._reshapes <= 0):
            return False
        return not any(
            _sort_of(edit) in self._done or self._refusals[edit.subject] >= _REFUSALS for edit in edits
        )

    def _attempt(self, edits: Edits) -> Finding | None:
        return self._attempts([edits])[0]

    def _attempts(self, batch: Sequence[Edits]) -> list[Finding | None]:
        trials, findings, failures = self._trials, [], []
        made, skipped, compiles, refused, before = (
            trials.made,
            trials.skipped,
            trials.compiles,
            trials.refused,
            trials.last,
        )
        self._progress(f"{trials.runner.label}: exploring, call {self.made + 1} of {self._count}")
        for edits, finding in zip(batch, trials.attempts(batch), strict=True):
            findings.append(finding)
            self._reshapes -= _shape_of(edits) not in ((), self._shape)
            self._shape = _shape_of(edits) or self._shape
            for edit in (edit for edit in edits if edit.step == Step.SIZE):
                self._refusals[edit.subject] += -self._count if finding else trials.refused > refused
            refused = trials.refused
            if finding and finding.failure:
                failures.append((edits, finding.failure))
            elif finding:
                self._best = sorted([*self._best, (finding.used, edits)], key=lambda pair: -pair[0])[:_BEST]
        self.made, self.skipped = self.made + trials.made - made, self.skipped + trials.skipped - skipped
        self._compiles += (trials.compiles - compiles) * any(map(_shape_of, batch))
        for edits, failure in failures:
            if not any(_sort_of(edit) in self._done for edit in edits):
                self._progress(f"{trials.runner.label}: shrinking a call that fails")
                self.failing.append(call := Shrinker(trials, self._dimensions, edits, failure).shrunk(before))
                # A fault that needs earlier calls would show in any later one.
                self._done |= set(Step) if call.earlier else set(map(_sort_of, call.edits))
        return findings

    def _in_shape(self, first: Edit) -> Iterator[Edits]:
        first = replace(first, seed=self._random.getrandbits(62))
        yield (first,)
        values = [edit for edits in self._lists for edit in edits[:6] if edit.step in (Step.VALUES, Step.IDS)]
        yield from ((first, edit) for edit in self._random.sample(values, min(2, len(values))))

    def _combinations(self, reshapes: bool) -> Iterator[Edits]:
        """In turn, a few edits at random, and one step from a call that used the most of its tolerance."""
        lists = [edits for edits in self._lists if edits and (reshapes or edits[0].step not in _RESHAPING)]
        for turn in range(20 * self._count if lists else 0):
            best = [edits for _, edits in self._best if reshapes or not _shape_of(edits)]
            if turn % 2 and best:
                edits = self._further(self._random.choice(best), lists)
            else:
                edits = tuple(map(self._drawn, self._random.sample(lists, min(len(lists), 2))))
            if (
                len({edit.subject for edit in edits if edit.step == Step.SIZE})
                == sum(edit.step == Step.SIZE for edit in edits)
                <= 1
            ):
                yield edits

    def _drawn(self, edits: Sequence[Edit]) -> Edit:
        """Those at the head of a list are drawn more often."""
        return edits[int(len(edits) * self._random.random() ** 2)]

    def _further(self, edits: Edits, lists: Sequence[Sequence[Edit]]) -> Edits:
        place = self._random.randrange(len(edits))
        edit, others = edits[place], (*edits[:place], *edits[place + 1 :])
        if edit.amount and edit.step != Step.SIZE and self._random.random() < 0.5:
            return *others, replace(edit, amount=edit.amount * 4 ** self._random.uniform(-1, 1))
        return *(edits if len(edits) < 3 else others), self._drawn(self._random.choice(lists))


def _sort_of(edit: Edit) -> Step:
    return Step.VALUES if edit.step == Step.STEER else edit.step


def _shape_of(edits: Iterable[Edit]) -> tuple[str, ...]:
    return tuple(sorted(str(edit) for edit in edits if edit.step in _RESHAPING))
