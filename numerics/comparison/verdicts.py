"""From what one backend did to its verdict."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from numerics._formats import HALVES, is_wider
from numerics.backends.execution import Executor
from numerics.backends.stages import Ran, Stopped
from numerics.comparison.observing import ObservationError, observe
from numerics.comparison.ops import has_defined_values, judge_op
from numerics.comparison.outputs import OutputJudge
from numerics.comparison.records import (
    FAIL,
    INCONCLUSIVE,
    PASS,
    OpResult,
    OutputResult,
    Result,
    worst_verdict,
)
from numerics.comparison.subject import Prepared, Subject
from numerics.program.graph import Program, is_op, site_of


def judges_of(subject: Subject, prepared: Prepared) -> list[OutputJudge]:
    return [
        OutputJudge(name, subject.truths.outputs[name], prepared.sound)
        for name in prepared.program.output_names
    ]


def run_and_judge(
    blank: Result, program: Program, executor: Executor, judges: Sequence[OutputJudge]
) -> tuple[Result, Ran | Stopped, Executor]:
    """The result, with the run and the executor behind it.

    A backend that may run the program in several ways passes only if each of them does.
    """

    def attempt(each: Executor) -> tuple[Result, Ran | Stopped, Executor]:
        ran = each.run(program)
        each.progress(f"{each.backend.name}: compare")
        return judge_run(blank, ran, judges), ran, each

    first = attempt(executor)
    if first[0].verdict != PASS:
        return first
    ways = executor.backend.alternatives(program)
    others = {name: attempt(replace(executor, backend=backend)) for name, backend in ways.items()}
    broken = [name for name, (result, _, _) in others.items() if result.verdict == FAIL]
    result, ran, executor = others[broken[0]] if broken else first
    if others:
        choices = {name: each.verdict for name, (each, _, _) in others.items()}
        result = replace(result, details={**result.details, "choices": choices})
    if broken:
        result = replace(result, reason=f"if the device chooses {broken[0]}, {result.reason}")
    return result, ran, executor


def judge_run(blank: Result, ran: Ran | Stopped, judges: Sequence[OutputJudge]) -> Result:
    """`blank` is an inconclusive result that names the case, the backend and the dtype."""
    if isinstance(ran, Stopped):
        return replace(blank, stage=ran.stage, reason=ran.reason)
    result = replace(
        blank,
        stage="compare",
        ran_dtype=ran.ran_dtype or blank.dtype,
        details=ran.details,
        seconds=ran.seconds,
    )
    if len(ran.outputs) != len(judges):
        return replace(
            result,
            verdict=FAIL,
            reason=f"it gave {len(ran.outputs)} outputs, and the graph has {len(judges)}",
        )
    outputs = tuple(judge.judge(actual) for judge, actual in zip(judges, ran.outputs, strict=True))
    result = replace(result, outputs=outputs, verdict=worst_verdict(each.verdict for each in outputs))
    worst = max(outputs, key=lambda each: (each.verdict == FAIL, each.tolerance_used))
    result = replace(result, tolerance_used=worst.tolerance_used, **_figures(outputs))
    if result.verdict == FAIL:
        return replace(result, reason=f"{worst.name}: {worst.reason}")
    if changed := ran.details.get("changed_inputs"):
        return replace(
            result, verdict=FAIL, reason=f"it wrote to input {changed[0]}, which the graph only reads"
        )
    truths = [judge.expected.value for judge in judges]
    if any(each.numel() for each in truths) and all(bool(each.isnan().all()) for each in truths):
        return replace(
            result, verdict=INCONCLUSIVE, reason="the truth is NaN throughout. Check the inputs and weights"
        )
    if unmodelled := ran.details.get("unmodelled"):
        reason = f"the policy does not model {', '.join(unmodelled)}, which ran in eager PyTorch"
        return replace(result, verdict=INCONCLUSIVE, reason=reason)
    if not any(each.measurement and each.measurement.elements for each in outputs):
        return replace(result, reason="every output is empty, so only shapes and dtypes were checked")
    return _discount_wider_run(result, judges)


def _figures(outputs: Sequence[OutputResult]) -> dict[str, Any]:
    """The worst of each figure. A malformed output has none, and must not hide behind a good one."""
    found = [each.measurement for each in outputs if each.measurement]
    if len(found) < len(outputs):
        return {}
    errors = {
        key: max(getattr(each, key) for each in found) for key in ("relative_l2", "max_abs_error", "max_ulp")
    }
    cosines = [each.cosine for each in found]
    return errors | {"cosine": math.nan if any(map(math.isnan, cosines)) else min(cosines)}


def _discount_wider_run(result: Result, judges: Sequence[OutputJudge]) -> Result:
    """A pass that is owed to wider arithmetic says nothing about the precision that was asked for.

    A backend need not admit to it. Being far better than a baseline that fails is proof enough.
    """
    admitted = result.ran_dtype is not None and is_wider(result.ran_dtype, result.dtype)
    for judge, output in zip(judges, result.outputs, strict=True):
        narrow = judge.baseline_adequacy()
        error, sound = (
            output.measurement.relative_l2 if output.measurement else 0,
            output.baseline_relative_l2,
        )
        if not narrow.holds and (
            admitted or narrow.used > judge.factor or (sound or 0) > judge.factor * error
        ):
            gate = judge.lineage.gate
            ran = result.ran_dtype if admitted else "float32" if gate in HALVES else "float64"
            how = f"it ran in {ran}" if admitted else f"it kept values wider than {gate}"
            reason = f"{how}; in {gate}, {output.name} would be {narrow.text}"
            return replace(result, verdict=INCONCLUSIVE, ran_dtype=ran, reason=reason)
    return result


def failing_overrides(program: Program, executor: Executor) -> bool:
    """Whether an op misses a tolerance that the policy gives it."""
    blank = Result("", "", "", None, PASS, "compare", "")
    return add_op_results(blank, program, executor, every_op=False).verdict != PASS


def add_op_results(result: Result, program: Program, executor: Executor, every_op: bool) -> Result:
    """Judge every op, or else those that the policy gives a tolerance of their own."""
    backend = executor.backend
    tolerances = {
        node: executor.policy.tolerance_at(site_of(node, backend.name))
        for node in program.nodes
        if is_op(node) and has_defined_values(node)
    }
    chosen = {node for node, tolerance in tolerances.items() if every_op or tolerance.kind == "override"}
    if not chosen or result.stage != "compare":
        return result
    ops: list[OpResult] = []
    try:
        for seen in observe(program, executor, only=chosen):
            executor.progress(f"{backend.name}: op {len(ops) + 1} of {len(chosen)}")
            ops.append(judge_op(seen, tolerances[seen.node], backend.fuses))
    except ObservationError as error:
        if result.verdict != FAIL:
            result = replace(result, verdict=INCONCLUSIVE, stage=error.stage, reason=str(error))
    verdict = worst_verdict([result.verdict, *(each.verdict for each in ops)])
    if verdict != result.verdict and verdict != PASS:
        first = next(each for each in ops if each.verdict == verdict)
        result = replace(result, reason=f"{first.op} in {first.module or 'the model'}: {first.reason}")
    used = max([result.tolerance_used, *(each.tolerance_used for each in ops if each.verdict == FAIL)])
    return replace(result, verdict=verdict, ops=tuple(ops), tolerance_used=used)
