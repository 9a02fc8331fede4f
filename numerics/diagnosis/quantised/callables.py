"""Leaving ops of a quantised torch candidate in float."""

from dataclasses import replace

from numerics.comparison.alignment import aligned
from numerics.comparison.calls import Call
from numerics.comparison.checker import RunnerResult
from numerics.comparison.quantised_callables import LocalBuild
from numerics.comparison.reference import Reference
from numerics.diagnosis.quantised.knobs import Ops, Outputs, QuantiserKnobs
from numerics.diagnosis.records import Diagnosis, Fix
from numerics.diagnosis.search.fixes import Verifier
from numerics.diagnosis.search.limits import Budget
from numerics.model.quantised.records import Operand, QuantisedOp
from numerics.model.runs import Run
from numerics.reference.judge.records import PASS
from numerics.runners.candidates.builder import GivenCallable


class CallableKnobs(QuantiserKnobs):
    """Trials, and the check of the fix, call the candidate itself with some of its quantisers bypassed."""

    def __init__(self, judged: RunnerResult, verify: Verifier, budget: Budget, local: LocalBuild) -> None:
        super().__init__(judged, verify, budget)
        self._local, self._trials = local, local.trials
        self.ops = list(dict.fromkeys(op for call in self.cached for op in local.ops(call)))

    def run(self, call: Call, kept: Ops, coarse: Ops = ()) -> Outputs:
        assert isinstance(call.reference, Reference)
        variant = self._trials.variant(set(kept).__contains__, coarse)
        program = call.reference.prepared_for(self.judged.runner).expectation.program
        return aligned(
            self._local.call(variant, call), call.reference, program, GivenCallable(variant)
        ).outputs

    def operands(self, call: Call) -> dict[QuantisedOp, list[Operand]]:
        return self._local.ops(call, in_float=True)

    def verified(self, diagnosis: Diagnosis, fix: Fix, kept: Ops) -> tuple[Diagnosis, Ops]:
        mended = GivenCallable(self._trials.variant(set(kept).__contains__))
        mended.name = self.judged.runner.backend.name
        runner = replace(self.judged.runner, backend=mended)
        after = self.verify.check(runner)
        fix = replace(
            fix,
            after=after.result,
            verified=after.result.verdict == PASS,
            skip=self._trials.modules_of(kept),
        )
        audit = after.checked.run.audit if isinstance(after.checked.run, Run) else None
        return replace(diagnosis, fix=fix), [fault.op for fault in audit.kernel_faults] if audit else []

    def left_quantised(self) -> tuple[list[str], list[str]]:
        return sorted(op.node for op in self._trials.lost), sorted(self._trials.unknown)
