"""Trying plans on the real backend."""

import math
from collections.abc import Container
from dataclasses import dataclass, replace

from numerics._support.formats.floats import FLOATS, HALVES
from numerics.comparison.check import check
from numerics.comparison.reference import NoReferenceError, Subject
from numerics.diagnosis.search.limits import TrialAllowance
from numerics.diagnosis.search.plans import EAGER, Plan, with_plan
from numerics.diagnosis.search.reruns import SharedRuns
from numerics.diagnosis.search.resuming import PieceResults, run_resuming
from numerics.model.capture.capture import CaptureError
from numerics.model.casts.kept_ops import keep_ops
from numerics.model.program.nodes import info, is_op, origin_of, site_of
from numerics.model.program.program import Program
from numerics.model.program.weights import Weights
from numerics.model.runs import Ran, Stopped
from numerics.reference.expectation import Expectation
from numerics.reference.judge.judge import gate_error
from numerics.reference.judge.records import PASS
from numerics.reference.memo import Memo
from numerics.runners.backends.base import Backend
from numerics.runners.backends.cpu import Cpu
from numerics.runners.runner import Executor

_KEPT_RESULTS = 1 << 27


@dataclass(frozen=True)
class Outcome:
    passed: bool
    error: float
    """The worst relative L2 over the outputs. NaN if the plan did not run."""


class Trials:
    """Runs plans on one sample, and then on those of the `earlier` trials. Remembers how each went."""

    def __init__(
        self, subject: Subject, executor: Executor, allowance: TrialAllowance, earlier: "Trials | None" = None
    ) -> None:
        self.subject, self.executor, self.allowance, self._earlier = subject, executor, allowance, earlier
        self.unmended = subject.prepared_for(executor)[1]
        self.gate: float = max(
            executor.policy.tables[f"gate.{each.gate}.relative_l2"].value
            for each in self.unmended.lineage.values()
        )
        self._memos = {Plan(): self.unmended.memo}
        self._outcomes: dict[Plan, Outcome] = {}
        self._reruns: SharedRuns | None = None
        self._failing_way: Executor | None = None
        self._pieces: PieceResults | None = None
        self.sketches = False
        """Whether a plan changes the graph that was traced from an ONNX file, and not the file."""

    def hasten(self, memory: int, has_wrong_ops: bool, failing: Backend) -> None:
        """Take the short cuts that apply. The check of the fix takes none.

        `failing` is the one of a device's choices that shows the fault, and is tried first.
        Where eager PyTorch has no wrong op, the gate alone tells plans apart, and work can be shared.
        """
        program, backend = self.unmended.program, self.executor.backend
        self._failing_way = None if failing is backend else replace(self.executor, backend=failing)
        is_plain = type(self.executor) is Executor
        self.sketches = is_plain and program.file is not None and not backend.facts.reads_onnx
        if is_plain and backend.facts.compiles and (self.sketches or program.file is None):
            self._pieces = PieceResults(min(memory, _KEPT_RESULTS))
        is_plain = is_plain and type(backend) is Cpu and not self.subject.source.rejection
        if is_plain and program.dtype in HALVES and not has_wrong_ops:
            self._reruns = SharedRuns(self.unmended.sample, min(memory, _KEPT_RESULTS))
        if self._reruns and self(Plan()).passed:
            self._reruns, self._outcomes = None, {}

    def may_try(self, plan: Plan) -> bool:
        """Whether a trial that only refines the answer may still be made."""
        return plan in self._outcomes or self.allowance.take()

    def program(self, plan: Plan) -> Program:
        if self.sketches:
            return _sketched(self.unmended.program, plan, self.subject.source.original)
        policy = with_plan(self.executor.policy, plan)
        return self.subject.source.rewritten(policy, self.executor.backend.name).program

    def __call__(self, plan: Plan) -> Outcome:
        if plan not in self._outcomes:
            self.executor.progress(str(self.allowance))
            try:
                outcome = self._screened(plan, self._reruns) if self._reruns else self._checked(plan)
            except (CaptureError, NoReferenceError, RuntimeError):  # Its code cannot mix these dtypes.
                outcome = Outcome(False, math.nan)
            if outcome.passed and self._earlier and plan:
                outcome = max(outcome, self._earlier(plan), key=lambda each: (not each.passed, each.error))
            self._outcomes[plan] = outcome
        return self._outcomes[plan]

    def _screened(self, plan: Plan, reruns: SharedRuns) -> Outcome:
        program = self.program(plan)
        if _signature(program) != _signature(self.unmended.program):
            return self._checked(plan)
        if isinstance(ran := reruns(program), Stopped):
            return Outcome(False, math.nan)
        error, adequate = gate_error(self.unmended, ran.outputs)
        return Outcome(adequate, error)

    def _checked(self, plan: Plan) -> Outcome:
        # Sound arithmetic is the same wherever an op runs, so plans that differ only there share its runs.
        memo = self._memos.setdefault(Plan(each for each in plan if each.action != EAGER), Memo())
        expectation = self.subject.expectation(
            self.program(plan), self.executor.policy, self.unmended.backend
        )
        expectation = replace(expectation, memo=memo)
        for way in filter(None, (self._failing_way, self.executor)):
            if isinstance(ran := self._run(way, expectation), Stopped):
                return Outcome(False, math.nan)
            error, adequate = gate_error(expectation, ran.outputs)
            if not adequate:
                return Outcome(False, error)
        assert isinstance(ran, Ran)
        # No plan gives a simulation a model that it lacks. The fix's own check then says so.
        result = check(expectation, self.executor, ran=replace(ran, unmodelled=())).result
        return Outcome(result.verdict == PASS, result.relative_l2)

    def _run(self, way: Executor, expectation: Expectation) -> Ran | Stopped:
        if self._pieces and way is self.executor:
            return run_resuming(way, expectation.program, expectation.sample, self._pieces)
        return way.run(expectation.program, expectation.sample)


def _sketched(program: Program, plan: Plan, original: Program) -> Program:
    """Nearly what converting the file with this plan and tracing it would give."""
    eager = {each.node for each in plan if each.action == EAGER}
    if outer := {origin_of(op).outer for op in program.ops() if origin_of(op).name in eager}:
        program = program.with_eager({op for op in program.ops() if origin_of(op).outer in outer})
    dtypes = {each.node: each.action for each in sorted(plan) if each.node and each.action != EAGER}
    ops = (op for op in filter(is_op, program.nodes) if site_of(op).dtype in FLOATS)
    kept = {op: dtypes[name] for op in ops if (name := origin_of(op).name) in dtypes}
    return keep_ops(program, kept, _without_large_tables(original, dtypes))


def _without_large_tables(original: Program, kept: Container[str]) -> Program:
    from numerics.onnx.ports import LARGE_TABLE

    lookups = (op for op in original.ops() if origin_of(op).op_type == "Gather")
    tables = {each.target for op in lookups if origin_of(op).name not in kept for each in op.all_input_nodes}
    weights = original.weights.items()
    left = {name: each for name, each in weights if name not in tables or each.numel() <= LARGE_TABLE}
    return replace(original, weights=Weights(left))


def _signature(program: Program) -> list[object]:
    return [program.output_names, *(info(node).dtypes for node in (*program.placeholders, *program.outputs))]
