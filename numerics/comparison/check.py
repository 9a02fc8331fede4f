"""All the runs that the verdict on one call needs, each handed to the judge."""

from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from numerics._support.errors import OpError, summarize
from numerics.comparison.reads import other_path
from numerics.comparison.reference import NoReferenceError, Reference
from numerics.model.program.nodes import is_op, site_of
from numerics.model.program.program import Program
from numerics.model.quantised.records import Audit
from numerics.model.runs import Run, Stopped
from numerics.policy.lookup import Policy, Tolerance
from numerics.reference.expectation import Expectation
from numerics.reference.judge.claims import PATH_CLAIM, concluded
from numerics.reference.judge.judge import UNNAMED, judge, stopped, with_ops
from numerics.reference.judge.ops import has_defined_values, judge_op
from numerics.reference.judge.records import FAIL, INCONCLUSIVE, OpResult, Result, Unchecked
from numerics.runners.runner import Runner
from numerics.runners.sessions.observations import ObservationError, observe


@dataclass(frozen=True)
class CheckedCall:
    """The result of one call, with the run behind it."""

    result: Result
    run: Run | Stopped
    runner: Runner
    """Of the backend's ways to run the program, the one that decided the result."""

    def outputs(self) -> dict[str, Any]:
        values = (
            [value for value in self.run.outputs if value is not None] if isinstance(self.run, Run) else ()
        )
        return {output.name: value for output, value in zip(self.result.outputs, values, strict=False)}


def blank_result(case: str, runner: Runner, dtype: str) -> Result:
    """What a result says before anything has run."""
    backend = runner.backend
    blank = Result(case, backend.label, dtype, None, INCONCLUSIVE, "capture", backend.facts.basis)
    return replace(blank, versions=backend.versions(), candidate=runner.candidate_name)


def check_reference(
    reference: Reference, runner: Runner, case: str, per_op: bool = False, run: Run | Stopped | None = None
) -> CheckedCall:
    """Check one call on one runner. `run` is that call, if it has been made."""
    blank = blank_result(case, runner, reference.source.dtype)
    try:
        prepared = reference.prepared_for(runner)
        blank = replace(blank, applied=tuple(map(str, prepared.rewritten.applied)))
        return check(prepared.expectation, runner, blank, run, per_op)
    except NoReferenceError as error:
        outcome = error.stopped
    except OpError as error:
        outcome = Stopped("reference", f"the reference failed: {summarize(error)}")
    return CheckedCall(stopped(blank, outcome), outcome, runner)


def check(
    expectation: Expectation,
    runner: Runner,
    blank: Result = UNNAMED,
    run: Run | Stopped | None = None,
    every_op: bool = False,
) -> CheckedCall:
    """Run the program, unless `run` has its outputs already, and then whatever else a pass depends on."""
    checked = _every_way(expectation, runner, blank, run)
    result, unchecked = checked.result, []
    if isinstance(run, Run) and run.repeated and result.verdict != FAIL:
        again = judge(expectation, replace(run, outputs=run.repeated), blank)
        if again.verdict == FAIL:
            return replace(checked, result=replace(again, reason=f"on a later call, {again.reason}"))
    if result.stage == "compare":
        result = _with_judged_ops(result, expectation, checked.runner, every_op)
    is_own_code = isinstance(run, Run) and (run.effects is not None or runner.is_black_box)
    is_traced_path = not (is_own_code or runner.runs_the_file(expectation.program))
    if is_traced_path and _is_open(result) and (reason := other_path(expectation, checked.runner)):
        unchecked.append(Unchecked(PATH_CLAIM, reason))
    return replace(checked, result=concluded(result, unchecked, runner.waivers))


def _is_open(result: Result) -> bool:
    """Whether it gave outputs that may yet pass."""
    return result.stage == "compare" and result.verdict != FAIL


def _every_way(
    expectation: Expectation, runner: Runner, blank: Result, run: Run | Stopped | None
) -> CheckedCall:
    """Judge each way in which the backend may run the program. It passes only if none of them fails."""
    audit = run.audit if isinstance(run, Run) else None

    def attempt(way: Runner, run: Run | Stopped | None = None) -> CheckedCall:
        run = run or way.run(expectation.program, expectation.sample)
        if isinstance(run, Run) and audit and not run.audit:  # Another way to run it has the same gate.
            run = replace(run, audit=Audit(audit.format, is_whole=audit.is_whole))
        way.progress(f"{way.backend.name}: compare")
        return CheckedCall(judge(expectation, run, blank), run, way)

    first = attempt(runner, run)
    ways = runner.backend.alternatives(expectation.program) if _is_open(first.result) else {}
    if not ways:
        return first
    others = {name: attempt(replace(runner, backend=backend)) for name, backend in ways.items()}
    choices = {name: other.result.verdict for name, other in others.items()}
    broken = next((name for name, verdict in choices.items() if verdict == FAIL), None)
    worst = others[broken] if broken else max(first, *others.values(), key=lambda way: way.result.severity)
    checked = worst if broken else replace(worst, runner=runner)
    notes = dict.fromkeys(note for way in (first, *others.values()) for note in way.result.notes)
    reason = f"if the device chooses {broken}, {checked.result.reason}" if broken else checked.result.reason
    details = {**checked.result.details, "choices": choices}
    result = replace(checked.result, reason=reason, details=details, notes=tuple(notes))
    return replace(checked, result=result)


def _with_judged_ops(result: Result, expectation: Expectation, runner: Runner, every_op: bool) -> Result:
    """Judge every op, or else those that the policy gives a tolerance of their own."""
    program, backend = expectation.program, runner.backend
    tolerances = program.derived(_tolerances, runner.policy, runner.policy_name)
    chosen = {node for node, tolerance in tolerances.items() if every_op or tolerance.kind == "override"}
    if not chosen:
        return result
    if runner.is_black_box:
        asked = "each op was to be judged" if every_op else "the policy gives an op a tolerance of its own"
        return with_ops(result, [], f"{asked}, and {backend.name} can only be called as a whole")
    ops: list[OpResult] = []
    try:
        for seen in observe(program, expectation.sample, runner, only=chosen):
            runner.progress(f"{backend.name}: op {len(ops) + 1} of {len(chosen)}")
            ops += [] if seen.inferred else [judge_op(seen, tolerances[seen.node], backend.facts.fuses)]
    except ObservationError as error:
        return with_ops(result, ops, str(error))
    return with_ops(result, ops, None)


def _tolerances(program: Program, policy: Policy, backend: str) -> dict[fx.Node, Tolerance]:
    ops = (node for node in program.nodes if is_op(node) and has_defined_values(node))
    return {node: policy.tolerance_at(site_of(node, backend)) for node in ops}
