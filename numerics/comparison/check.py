"""`check`: all the runs that a backend's verdict needs, each handed to the judge."""

from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from numerics.model.program.nodes import is_op, site_of
from numerics.model.program.program import Program
from numerics.model.quantised.records import Audit
from numerics.model.runs import Ran, Stopped
from numerics.policy.lookup import Policy, Tolerance
from numerics.reference.expectation import Expectation
from numerics.reference.judge.judge import UNNAMED, judge, with_ops
from numerics.reference.judge.ops import has_defined_values, judge_op
from numerics.reference.judge.reads import other_path
from numerics.reference.judge.records import FAIL, INCONCLUSIVE, PASS, OpResult, Result
from numerics.runners.runner import Executor
from numerics.runners.sessions.observations import ObservationError, observe


@dataclass(frozen=True)
class Checked:
    result: Result
    ran: Ran | Stopped
    executor: Executor
    """Of the backend's ways to run the program, the one that decided the result."""

    def outputs(self) -> dict[str, Any]:
        values = [each for each in self.ran.outputs if each is not None] if isinstance(self.ran, Ran) else ()
        return {output.name: value for output, value in zip(self.result.outputs, values, strict=False)}


def check(
    expectation: Expectation,
    executor: Executor,
    blank: Result = UNNAMED,
    ran: Ran | Stopped | None = None,
    every_op: bool = False,
) -> Checked:
    """Run the program, unless `ran` has its outputs already, and then whatever else a pass depends on."""
    checked = _every_way(expectation, executor, blank, ran)
    if isinstance(ran, Ran) and ran.repeated and checked.result.verdict == PASS:
        again = judge(expectation, replace(ran, outputs=ran.repeated), blank)
        if again.verdict == FAIL:
            return replace(checked, result=replace(again, reason=f"on a later call, {again.reason}"))
    result = _with_judged_ops(checked.result, expectation, checked.executor, every_op)
    is_own_code = isinstance(ran, Ran) and ran.effects is not None  # Then no traced path stood in for it.
    is_own_code |= expectation.program.file is not None and executor.backend.facts.reads_onnx
    if result.verdict == PASS and not is_own_code and (reason := other_path(expectation, checked.executor)):
        result = replace(result, verdict=INCONCLUSIVE, reason=reason)
    return replace(checked, result=result)


def _every_way(
    expectation: Expectation, executor: Executor, blank: Result, ran: Ran | Stopped | None
) -> Checked:
    """Judge each way in which the backend may run the program. It passes only if none of them fails."""
    audit = ran.audit if isinstance(ran, Ran) else None

    def attempt(each: Executor, ran: Ran | Stopped | None = None) -> Checked:
        ran = ran or each.run(expectation.program, expectation.sample)
        if isinstance(ran, Ran) and audit and not ran.audit:  # Another way to run it has the same gate.
            ran = replace(ran, audit=Audit(audit.format))
        each.progress(f"{each.backend.name}: compare")
        return Checked(judge(expectation, ran, blank), ran, each)

    first = attempt(executor, ran)
    ways = executor.backend.alternatives(expectation.program) if first.result.verdict == PASS else {}
    if not ways:
        return first
    others = {name: attempt(replace(executor, backend=backend)) for name, backend in ways.items()}
    choices = {name: each.result.verdict for name, each in others.items()}
    broken = next((name for name, verdict in choices.items() if verdict == FAIL), None)
    checked = others[broken] if broken else first
    reason = f"if the device chooses {broken}, {checked.result.reason}" if broken else checked.result.reason
    details = {**checked.result.details, "choices": choices}
    return replace(checked, result=replace(checked.result, reason=reason, details=details))


def _with_judged_ops(result: Result, expectation: Expectation, executor: Executor, every_op: bool) -> Result:
    """Judge every op, or else those that the policy gives a tolerance of their own."""
    program, backend = expectation.program, executor.backend
    tolerances = program.derived(_tolerances, executor.policy, backend.name)
    chosen = {node for node, tolerance in tolerances.items() if every_op or tolerance.kind == "override"}
    if not chosen or result.stage != "compare":
        return result
    ops: list[OpResult] = []
    try:
        for seen in observe(program, expectation.sample, executor, only=chosen):
            executor.progress(f"{backend.name}: op {len(ops) + 1} of {len(chosen)}")
            ops += [] if seen.inferred else [judge_op(seen, tolerances[seen.node], backend.facts.fuses)]
    except ObservationError as error:
        return with_ops(result, ops, error)
    return with_ops(result, ops, None)


def _tolerances(program: Program, policy: Policy, backend: str) -> dict[fx.Node, Tolerance]:
    ops = (node for node in program.nodes if is_op(node) and has_defined_values(node))
    return {node: policy.tolerance_at(site_of(node, backend)) for node in ops}
