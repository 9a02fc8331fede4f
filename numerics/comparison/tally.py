"""Every call on every backend, judged one at a time and summed up by the worst."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from numerics.comparison.caller import Caller
from numerics.comparison.calls import Turn, Turns
from numerics.comparison.check import Checked
from numerics.comparison.one_call import blank_result, check_backend
from numerics.comparison.patterns import pattern_of
from numerics.comparison.reference import BrokenFileError, NoReferenceError, Subject
from numerics.model.capture.flat import input_names
from numerics.model.runs import Ran, Stopped
from numerics.model.saved_graph import SavedGraph
from numerics.reference.expectation import Expectation
from numerics.reference.judge.gradients import vanishing
from numerics.reference.judge.judge import judge
from numerics.reference.judge.measure import measure
from numerics.reference.judge.metrics import Metric, Scores
from numerics.reference.judge.records import EXPORT, FAIL, INCONCLUSIVE, PASS, Pair, Result, SampleResult
from numerics.runners.runner import Executor
from numerics.runners.sessions.stages import same_outputs

_RANK = {PASS: 0, INCONCLUSIVE: 1, FAIL: 2}


@dataclass(frozen=True)
class Judged:
    """What one backend came to."""

    result: Result
    executor: Executor
    turn: Turn
    """The worst call."""
    checked: Checked
    is_shipped: bool
    """Whether it was called as the model is, and not through the captured graph."""
    turns: Turns
    """All the calls, as it took them."""


def check_turns(
    turns: Turns,
    executors: Sequence[Executor],
    case: str,
    per_op: bool = False,
    metrics: Sequence[Metric] = (),
) -> tuple[list[Judged], tuple[Pair, ...]]:
    """Each backend's verdict, and the backends against each other. A sample's truth serves them all."""
    views = {file: _through(turns, file) for file in dict.fromkeys(each.candidate for each in executors)}
    tallies = [_Tally(each, views[each.candidate], case, per_op, metrics) for each in executors]
    pairs: dict[tuple[str, str], Pair] = {}
    with contextlib.ExitStack() as stack:
        for tally in tallies:
            stack.enter_context(tally.caller)
        for number, turn in enumerate(turns.given(), start=1):
            outputs = {tally.label: tally.add(turn, is_last=number == len(turns)) for tally in tallies}
            for pair in _pairs(outputs):
                held = pairs.setdefault((pair.first, pair.second), pair)
                pairs[pair.first, pair.second] = max(held, pair, key=lambda each: each.relative_l2)
    return [tally.judged() for tally in tallies], tuple(pairs.values())


def _through(turns: Turns, file: SavedGraph | None) -> Turns:
    if file is None:
        return turns
    from numerics.comparison.through_file import FileTurns

    return turns if isinstance(turns, FileTurns) else FileTurns(turns, file)


class _Tally:
    def __init__(
        self, executor: Executor, turns: Turns, case: str, per_op: bool, metrics: Sequence[Metric]
    ) -> None:
        self._executor, self._turns, self._case, self._per_op = executor, turns, case, per_op
        self.caller, self.label, self._scores = Caller(executor, turns), executor.label, Scores(metrics)
        self._rows: dict[bool, list[SampleResult]] = {False: [], True: []}
        """By whether the call was made up."""
        self._worst: tuple[Turn, Checked] | None = None
        self._notes: list[str] = []

    def add(self, turn: Turn, is_last: bool) -> dict[str, Any]:
        """Make the call and judge it. Gives its outputs."""
        wanted = turn.subject.truth.outputs if isinstance(turn.subject, Subject) else {}
        turn = self._turns.seen(turn)
        ran, further = self._call(turn), list[tuple[Turn, Ran | Stopped]]()
        if is_last:  # The worker is free again before single ops need it.
            if isinstance(ran, Ran) and self._executor.backend.repeats:
                carries_state = self.caller.restraint is not None
                if isinstance(turn.subject, Subject):
                    further = [(each, self._call(each)) for each in self._turns.made_up(carries_state)]
            self.caller.close()
        checked = self._check(turn, ran)
        self._keep(turn, checked)
        for each, outcome in further if checked.result.verdict != FAIL else ():
            self._add_made_up(each, outcome, checked)
        if is_last:
            self._executor.release()
        outputs = {name: each for name, each in checked.outputs().items() if isinstance(each, Tensor)}
        if isinstance(turn.subject, Subject) and isinstance(ran, Ran):
            truth = {name: each.value for name, each in turn.subject.truth.outputs.items()}
            whole = {name: each for name, each in outputs.items() if each.shape == truth[name].shape}
            if returned := {name: each for name, each in truth.items() if name.startswith("output")}:
                self._scores.add(turn.index or 0, whole, returned)
            for name in vanishing(turn.subject.truth):  # Two backends' noise says nothing of either.
                outputs.pop(name, None)
            if checked.result.outputs and (unseen := [n for n in wanted if n not in checked.outputs()]):
                self._notes.append(f"not checked, since it does not show them: {', '.join(unseen[:5])}")
            self._notes += filter(None, [ran.audit.unchecked() if ran.audit else None])
        return outputs

    def _call(self, turn: Turn) -> Ran | Stopped:
        try:
            if isinstance(turn.subject, NoReferenceError):
                raise turn.subject
            return self.caller(turn, turn.subject)
        except NoReferenceError as error:
            return Stopped(error.stage, str(error))

    def _check(self, turn: Turn, ran: Ran | Stopped) -> Checked:
        subject = turn.subject if isinstance(turn.subject, Subject) else self._turns.first
        checked = check_backend(subject, self._executor, self._case, self._per_op, ran)
        if isinstance(turn.subject, BrokenFileError):
            return replace(checked, result=replace(checked.result, verdict=FAIL, blame=EXPORT))
        return checked

    def _add_made_up(self, turn: Turn, ran: Ran | Stopped, first: Checked) -> None:
        if isinstance(ran, Stopped) and ran.stage in ("capture", "reference", "load"):
            return  # Only we lack something for it, such as an entry in an older recording.
        assert isinstance(turn.subject, Subject)
        expectation = turn.subject.prepared_for(self._executor)[1]
        if turn.subject is self._turns.first and isinstance(ran, Ran) and _is_repeat(ran, first.ran):
            result = first.result
        else:
            blank = blank_result(self._case, self._executor, turn.subject.source.dtype)
            try:
                result = judge(expectation, ran, replace(blank, applied=first.result.applied), gated=False)
                if (
                    result.verdict == FAIL
                    and not (isinstance(ran, Ran) and ran.audit)
                    and _is_beyond_the_dtype(expectation)
                ):
                    return
            except (RuntimeError, IndexError):
                return
        if result.verdict != INCONCLUSIVE or isinstance(ran, Stopped):
            self._keep(turn, Checked(result, ran, self._executor))

    def _keep(self, turn: Turn, checked: Checked) -> None:
        result, is_made_up = checked.result, turn.index is None
        seconds = checked.ran.seconds if isinstance(checked.ran, Ran) else {}
        times = {kind: seconds[kind] for kind in ("first_call", "steady") if kind in seconds}
        self._rows[is_made_up].append(
            SampleResult(result.verdict, result.relative_l2, turn.name, turn.sample.shapes, times)
        )
        if self._worst is None:
            self._worst = turn, checked
        ours, theirs = badness(result), badness(self._worst[1].result)
        if ours[0] > theirs[0] or (ours > theirs and not is_made_up):
            self._worst = turn, checked

    def judged(self) -> Judged:
        assert self._worst is not None
        (turn, checked), samples = self._worst, self._turns.samples
        result, given = checked.result, self._rows[False]
        if result.reason and (turn.index is None or len(given) > 1):
            result = replace(result, reason=f"on {turn.name}, {result.reason}")
        if result.verdict != FAIL and result.stage == "compare" and (missed := self._scores.failures()):
            result = replace(result, verdict=FAIL, reason="; ".join(missed))
        names, verdicts = list(input_names(self._turns.call)), [each.verdict for each in given]
        result = replace(
            result,
            samples=tuple(given),
            made_up=tuple(self._rows[True]),
            pattern=pattern_of(verdicts, samples, names) if samples and len(samples) == len(given) else None,
            metrics=self._scores.values(),
            notes=tuple(dict.fromkeys([*self._scores.notes(), *self._notes])),
        )
        return Judged(result, self._executor, turn, checked, self.caller.restraint is not None, self._turns)


def badness(result: Result) -> tuple[int, float]:
    return _RANK[result.verdict], math.inf if math.isnan(result.relative_l2) else result.relative_l2


def _is_repeat(ran: Ran, first: Ran | Stopped) -> bool:
    return isinstance(first, Ran) and not ran.changed_inputs and same_outputs(ran.outputs, first.outputs)


def _is_beyond_the_dtype(expectation: Expectation) -> bool:
    """Whether inputs that we made up overflow even in sound arithmetic, which is no fault of a backend's."""
    pairs = ((value, expectation.truth.outputs[name].value) for name, value in expectation.baseline().items())
    return any(
        ours.shape != truth.shape or measure(ours, truth).nonfinite_mismatches for ours, truth in pairs
    )


def _pairs(outputs: dict[str, dict[str, Any]]) -> tuple[Pair, ...]:
    pairs = []
    for (first, ours), (second, theirs) in itertools.combinations(outputs.items(), 2):
        found = [
            (name, measure(theirs[name], value))
            for name, value in ours.items()
            if isinstance(value, Tensor)
            and isinstance(theirs.get(name), Tensor)
            and theirs[name].shape == value.shape
        ]
        if found:
            name, worst = max(found, key=lambda each: each[1].relative_l2)
            pairs.append(Pair(first, second, name, worst.cosine, worst.relative_l2, worst.max_abs_error))
    return tuple(pairs)
