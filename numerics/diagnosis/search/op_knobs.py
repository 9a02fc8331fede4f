"""The knobs of a captured graph: ops and modules to keep wide, or to leave to eager PyTorch."""

import math
from collections.abc import Container
from dataclasses import replace

from numerics._support.errors import OpError
from numerics._support.formats.floats import FLOATS, HALVES
from numerics.comparison.check import check
from numerics.comparison.reference import NoReferenceError, Reference
from numerics.diagnosis.search.limits import Budget
from numerics.diagnosis.search.minimise import Knobs, Outcome
from numerics.diagnosis.search.plans import EAGER, FixRule, Plan, with_plan
from numerics.diagnosis.search.reruns import SharedRuns
from numerics.diagnosis.search.resuming import PieceResults, run_resuming
from numerics.model.capture.capture import CaptureError
from numerics.model.casts.kept_ops import keep_ops
from numerics.model.program.nodes import info, is_op, origin_of, site_of
from numerics.model.program.program import Program
from numerics.model.program.weights import Weights
from numerics.model.runs import Run, Stopped
from numerics.reference.expectation import Expectation
from numerics.reference.judge.judge import gate_error
from numerics.reference.memo import Memo
from numerics.runners.backends.base import Backend
from numerics.runners.backends.cpu import Cpu
from numerics.runners.runner import Runner

_KEPT_RESULTS = 1 << 27


class OpKnobs(Knobs[FixRule]):
    """Runs plans on one sample, and then on those of the `earlier` trials."""

    def __init__(
        self, reference: Reference, runner: Runner, budget: Budget, earlier: "OpKnobs | None" = None
    ) -> None:
        super().__init__(budget, runner.progress)
        self.reference, self.runner, self._earlier = reference, runner, earlier
        self.unmended = reference.prepared_for(runner).expectation
        self.gate: float = max(
            runner.policy.tables[f"gate.{lineage.gate}.relative_l2"].value
            for lineage in self.unmended.lineage.values()
        )
        self._memos = {Plan(): self.unmended.memo}
        self._reruns: SharedRuns | None = None
        self._failing_way: Runner | None = None
        self._pieces: PieceResults | None = None
        self.edits_traced_graph = False
        """Whether a plan changes the graph that was traced from an ONNX file, and not the file."""

    def enable_shortcuts(self, memory: int, has_wrong_ops: bool, failing: Backend) -> None:
        """Take the short cuts that apply. The check of the fix takes none.

        `failing` is the one of a device's choices that shows the fault, and is tried first.
        Where eager PyTorch has no wrong op, the gate alone tells plans apart, and work can be shared.
        """
        program, backend = self.unmended.program, self.runner.backend
        self._failing_way = None if failing is backend else replace(self.runner, backend=failing)
        is_plain = self.runner.warm_up is None and self.runner.recorder is None
        self.edits_traced_graph = is_plain and program.file is not None and not backend.facts.reads_onnx
        if is_plain and backend.facts.compiles and (self.edits_traced_graph or program.file is None):
            self._pieces = PieceResults(min(memory, _KEPT_RESULTS))
        is_plain = is_plain and type(backend) is Cpu and not self.reference.source.rejection
        if is_plain and program.dtype in HALVES and not has_wrong_ops:
            self._reruns = SharedRuns(self.unmended.sample, min(memory, _KEPT_RESULTS))
        if self._reruns and self(Plan()).passed:
            self._reruns, self._outcomes = None, {}

    def program(self, plan: Plan) -> Program:
        if self.edits_traced_graph:
            return _edited_trace(self.unmended.program, plan, self.reference.source.original)
        policy = with_plan(self.runner.policy, plan)
        return self.reference.source.rewritten(policy, self.runner.backend.name).program

    def trial(self, chosen: Plan) -> Outcome:
        try:
            outcome = self._screened(chosen, self._reruns) if self._reruns else self._checked(chosen)
        except (CaptureError, NoReferenceError, OpError):  # Its code cannot mix these dtypes.
            return Outcome(False, math.nan)
        if outcome.passed and self._earlier and chosen:
            return max(outcome, self._earlier(chosen), key=lambda found: (not found.passed, found.error))
        return outcome

    def _screened(self, plan: Plan, reruns: SharedRuns) -> Outcome:
        program = self.program(plan)
        if _signature(program) != _signature(self.unmended.program):
            return self._checked(plan)
        if isinstance(run := reruns(program), Stopped):
            return Outcome(False, math.nan)
        error, adequate = gate_error(self.unmended, run.outputs)
        return Outcome(adequate, error)

    def _checked(self, plan: Plan) -> Outcome:
        # Sound arithmetic is the same wherever an op runs, so plans that differ only there share its runs.
        memo = self._memos.setdefault(Plan(rule for rule in plan if rule.action != EAGER), Memo())
        expectation = self.reference.expectation(
            self.program(plan), self.runner.policy, self.unmended.backend
        )
        expectation = replace(expectation, memo=memo)
        for way in filter(None, (self._failing_way, self.runner)):
            if isinstance(run := self._run(way, expectation), Stopped):
                return Outcome(False, math.nan)
            error, adequate = gate_error(expectation, run.outputs)
            if not adequate:
                return Outcome(False, error)
        assert isinstance(run, Run)
        # No plan gives a simulation a model that it lacks. The fix's own check then says so.
        return Outcome.of(check(expectation, self.runner, run=replace(run, unmodelled=())).result)

    def _run(self, way: Runner, expectation: Expectation) -> Run | Stopped:
        if self._pieces and way is self.runner:
            return run_resuming(way, expectation.program, expectation.sample, self._pieces)
        return way.run(expectation.program, expectation.sample)


def _edited_trace(program: Program, plan: Plan, original: Program) -> Program:
    """Nearly what converting the file with this plan and tracing it would give."""
    eager = {rule.node for rule in plan if rule.action == EAGER}
    if outer := {origin_of(op).outer for op in program.ops() if origin_of(op).name in eager}:
        program = program.with_eager({op for op in program.ops() if origin_of(op).outer in outer})
    dtypes = {rule.node: rule.action for rule in sorted(plan) if rule.node and rule.action != EAGER}
    ops = (op for op in filter(is_op, program.nodes) if site_of(op).dtype in FLOATS)
    kept = {op: dtypes[name] for op in ops if (name := origin_of(op).name) in dtypes}
    return keep_ops(program, kept, _without_large_tables(original, dtypes))


def _without_large_tables(original: Program, kept: Container[str]) -> Program:
    from numerics.onnx.ports import LARGE_TABLE

    lookups = (op for op in original.ops() if origin_of(op).op_type == "Gather")
    tables = {
        source.target for op in lookups if origin_of(op).name not in kept for source in op.all_input_nodes
    }
    weights = original.weights.items()
    left = {name: value for name, value in weights if name not in tables or value.numel() <= LARGE_TABLE}
    return replace(original, weights=Weights(left))


def _signature(program: Program) -> list[object]:
    return [program.output_names, *(info(node).dtypes for node in (*program.placeholders, *program.outputs))]
