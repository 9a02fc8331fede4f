"""A quantised candidate on the bench: its calls, with any of its ops in float, scored as `compare` would."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from numerics.comparison.calls import HELD_CALLS, Turn, Turns
from numerics.comparison.reference import Subject
from numerics.comparison.tally import Judged
from numerics.diagnosis.records import Diagnosis, Fix
from numerics.diagnosis.search.fixes import Verifier
from numerics.model.quantised.records import Audit, Operand, QuantisedOp
from numerics.model.runs import Ran
from numerics.reference.judge.judge import judge
from numerics.reference.judge.metrics import Scores
from numerics.reference.judge.records import FAIL

Ops = Collection[QuantisedOp]
Outputs = Sequence[Any]
"""In the order of the target's program. None for one that the candidate does not show."""


@dataclass(frozen=True)
class Score:
    errors: tuple[float, ...]
    """The relative L2 of each call."""
    passed: bool

    @property
    def worst(self) -> float:
        return max(self.errors)

    @property
    def overall(self) -> float:
        return math.hypot(*self.errors) / math.sqrt(len(self.errors))


class Bench:
    ops: Sequence[QuantisedOp]
    """Along the graph."""

    def __init__(self, judged: Judged, verify: Verifier, turns: Turns) -> None:
        """`turns` are the target's. The trials make its worst calls, unless a metric needs them all."""
        self.judged, self.verify, self.turns = judged, verify, turns
        rows = judged.result.samples
        ranked = sorted(range(len(rows)), key=lambda at: (rows[at].verdict != FAIL, -rows[at].relative_l2))
        chosen = turns.only(ranked if verify.metrics else ranked[:HELD_CALLS])
        self.turns = chosen if len(chosen) == len(turns) else turns
        self.calls = [turn for turn in chosen.given() if isinstance(turn.subject, Subject)]

    def run(self, turn: Turn, kept: Ops, coarse: Ops = ()) -> Outputs:
        """With `kept` in float. Of those, the `coarse` ones keep their quantised weights."""
        raise NotImplementedError

    def operands(self, turn: Turn) -> dict[QuantisedOp, list[Operand]]:
        """What each op's quantisers take and give, while all the ops are in float."""
        raise NotImplementedError

    def passes_as_shipped(self, kept: Ops) -> bool:
        """Whether the real kernels meet the gate too, where a trial stands in for them."""
        return True

    def verified(self, diagnosis: Diagnosis, fix: Fix, kept: Ops) -> tuple[Diagnosis, Ops]:
        """The diagnosis with the fix, checked on all calls, and the ops that are still computed wrongly."""
        raise NotImplementedError

    def notes(self) -> list[str]:
        """What the trials could not put back in float."""
        raise NotImplementedError

    def score(self, kept: Ops, coarse: Ops = (), calls: Sequence[Turn] = ()) -> Score:
        return self.scored([(turn, self.run(turn, kept, coarse)) for turn in calls or self.calls])

    def scored(self, runs: Sequence[tuple[Turn, Outputs]]) -> Score:
        results, scores, audit = [], Scores(self.verify.metrics), Audit(self.judged.result.dtype)
        for turn, outputs in runs:
            assert isinstance(turn.subject, Subject)
            expectation = turn.subject.prepared_for(self.judged.executor)[1]
            results.append(judge(expectation, Ran(tuple(outputs), audit=audit)))
            if self.verify.metrics:
                truth = {
                    k: each.value for k, each in expectation.truth.outputs.items() if k.startswith("output")
                }
                named = zip(expectation.program.output_names, outputs, strict=True)
                scores.add(turn.index or 0, {k: each for k, each in named if isinstance(each, Tensor)}, truth)
        errors = tuple(math.inf if math.isnan(each.relative_l2) else each.relative_l2 for each in results)
        return Score(errors, all(each.verdict != FAIL for each in results) and not scores.failures())
