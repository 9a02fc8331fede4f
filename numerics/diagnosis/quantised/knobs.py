"""The knobs of a quantised candidate: ops to leave in float."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from torch import Tensor

from numerics.comparison.calls import MAX_CACHED_CALLS, Call
from numerics.comparison.checker import RunnerResult
from numerics.comparison.reference import Reference
from numerics.diagnosis.records import Diagnosis, Fix
from numerics.diagnosis.search.fixes import Verifier
from numerics.diagnosis.search.limits import Budget
from numerics.diagnosis.search.minimise import Knobs, Outcome
from numerics.model.program.outputs import is_returned
from numerics.model.quantised.records import Operand, QuantisedOp
from numerics.reference.judge.judge import gate_error
from numerics.reference.judge.metrics import Scores
from numerics.reference.judge.records import FAIL

Ops = Collection[QuantisedOp]
Outputs = Sequence[Any]
"""In the order of the target's program. None for one that the candidate does not show."""


@dataclass(frozen=True)
class Score(Outcome):
    """An outcome on several calls."""

    errors: tuple[float, ...]
    """The relative L2 of each."""

    @property
    def overall(self) -> float:
        return math.hypot(*self.errors) / math.sqrt(len(self.errors))


class QuantiserKnobs(Knobs[QuantisedOp]):
    """A subclass makes the calls of one kind of candidate, with any of its ops in float."""

    ops: Sequence[QuantisedOp]
    """Along the graph."""

    def __init__(self, judged: RunnerResult, verify: Verifier, budget: Budget) -> None:
        """The trials make the worst calls, unless a metric needs them all."""
        super().__init__(budget, judged.runner.progress)
        calls, rows = judged.calls.taken_by(None), judged.result.samples
        self._metrics = calls.request.metrics
        ranked = sorted(range(len(rows)), key=lambda at: (rows[at].verdict != FAIL, -rows[at].relative_l2))
        chosen = calls.only(ranked if self._metrics else ranked[:MAX_CACHED_CALLS])
        self.judged, self.verify = (
            judged,
            replace(verify, calls=chosen if len(chosen) == len(calls) else calls),
        )
        self.cached = [call for call in chosen.given() if isinstance(call.reference, Reference)]

    def trial(self, chosen: frozenset[QuantisedOp]) -> Score:
        return self.score(chosen)

    def __call__(self, chosen: Iterable[QuantisedOp]) -> Score:
        return cast(Score, super().__call__(chosen))

    def run(self, call: Call, kept: Ops, coarse: Ops = ()) -> Outputs:
        """With `kept` in float. Of those, the `coarse` ones keep their quantised weights."""
        raise NotImplementedError

    def operands(self, call: Call) -> dict[QuantisedOp, list[Operand]]:
        """What each op's quantisers take and give, while all the ops are in float."""
        raise NotImplementedError

    def passes_on_the_runtime(self, kept: Ops) -> bool:
        """Whether the real kernels meet the gate too, where a trial stands in for them."""
        return True

    def verified(self, diagnosis: Diagnosis, fix: Fix, kept: Ops) -> tuple[Diagnosis, Ops]:
        """The diagnosis with the fix, checked on all calls, and the ops that are still computed wrongly."""
        raise NotImplementedError

    def left_quantised(self) -> tuple[list[str], list[str]]:
        """The ops whose float weights were not found, and the kernels that have no float form."""
        raise NotImplementedError

    def notes(self) -> Iterator[str]:
        lost, closed = (", ".join(names[:5]) for names in self.left_quantised())
        if lost:
            yield f"the float model has no weight like that of {lost}, so it stays quantised."
        if closed:
            yield f"{closed} cannot be left in float here, and is not ranked."

    def score(self, kept: Ops, coarse: Ops = (), calls: Sequence[Call] = ()) -> Score:
        return self.scored([(call, self.run(call, kept, coarse)) for call in calls or self.cached])

    def scored(self, runs: Sequence[tuple[Call, Outputs]]) -> Score:
        """By the gate and the metrics, which is all that a choice of ops changes."""
        errors, scores, passed = [], Scores(self._metrics), True
        for call, outputs in runs:
            expectation = call.checked_reference().prepared_for(self.judged.runner).expectation
            expectation = replace(expectation, quantised=self.judged.result.dtype)
            error, adequate = gate_error(expectation, outputs, partly=True)
            errors.append(error)
            passed = passed and adequate
            if self._metrics:
                truths = expectation.truth.outputs.items()
                named = zip(expectation.program.output_names, outputs, strict=True)
                shown = {name: value for name, value in named if isinstance(value, Tensor)}
                scores.add(
                    call.index or 0, shown, {name: truth.value for name, truth in truths if is_returned(name)}
                )
        return Score(passed and not scores.failures(), max(errors), tuple(errors))
