"""`judge`: the one definition of a pass. It runs no backend."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from numerics.model.program.outputs import is_gradient, is_returned
from numerics.model.program.program import state_that_shows
from numerics.model.runs import Run, Stopped
from numerics.reference.expectation import Expectation
from numerics.reference.judge.checks import malformed
from numerics.reference.judge.claims import (
    GRADIENTS_CLAIM,
    OPS_CLAIM,
    PRECISION_CLAIM,
    concluded,
    failing,
    output_claim,
)
from numerics.reference.judge.outputs import checks_for, judge_output
from numerics.reference.judge.records import (
    EXPORT,
    FAIL,
    INCONCLUSIVE,
    PASS,
    PRECISION,
    RUNTIME,
    OpResult,
    OutputResult,
    Result,
    Unchecked,
)
from numerics.reference.judge.sums import narrow_sums_note
from numerics.reference.judge.wider_runs import wider_run

UNNAMED = Result("", "", "", None, INCONCLUSIVE, "capture", "")
NO_BACKWARD = "it has no backward, so no gradient was checked"


def judge(
    expectation: Expectation, run: Run | Stopped, blank: Result = UNNAMED, gated: bool = True
) -> Result:
    """Hold one call against its expectation. `blank` names the case and the backend.

    Unless `gated`, it need not be adequate. An output that is None is one that the run does not show.
    """
    if isinstance(run, Stopped):
        return stopped(replace(blank, dtype=expectation.program.dtype), run)
    names, audit = expectation.program.output_names, run.audit
    dtype = audit.format if audit else expectation.program.dtype
    ran_dtype = dtype if audit else run.ran_dtype or dtype
    result = replace(
        blank, dtype=dtype, stage="compare", ran_dtype=ran_dtype, details=run.reported(), seconds=run.seconds
    )
    if len(run.outputs) != len(names):
        return failing(result, f"it gave {len(run.outputs)} outputs, and the graph has {len(names)}", RUNTIME)
    expectation = replace(expectation, quantised=audit.format) if audit else expectation
    expectation = replace(expectation, narrow_sums=False) if run.narrow_sums is False else expectation
    shown = {name: actual for name, actual in zip(names, run.outputs, strict=True) if actual is not None}
    outputs = [judge_output(name, expectation, actual, audit, gated) for name, actual in shown.items()]
    result = _with_outputs(result, outputs if gated else list(map(_ungated, outputs)))
    if not audit and (run.narrow_sums or result.verdict != FAIL):
        result = replace(result, notes=narrow_sums_note(expectation, run, outputs, shown))
    lineage = expectation.lineage  # The distance between generated token ids means nothing.
    scores = [one for one in outputs if not (lineage[one.name].chained and lineage[one.name].indices)]
    result = replace(result, **_figures(scores)) if 0 < len(scores) < len(outputs) else result
    if run.changed_inputs:
        result = failing(
            result, f"it wrote to input {run.changed_inputs[0]}, which the graph only reads", RUNTIME
        )
    if run.side_effects:
        result = failing(result, run.side_effects[0], RUNTIME)
    if result.verdict == FAIL:
        return result
    unchecked = list(_unchecked_outputs(expectation, result.outputs, run))
    unchecked += [Unchecked(output_claim(name), f"{name} {reason}") for name, reason in run.unjudged.items()]
    if run.unmodelled:
        reason = f"the policy does not model {', '.join(run.unmodelled)}, which ran in eager PyTorch"
        unchecked += [Unchecked(f"op:{op}", reason) for op in run.unmodelled]
    if gated and not audit and (wider := wider_run(expectation, run, result.outputs)):
        result = replace(result, ran_dtype=wider.dtype)
        unchecked.append(Unchecked(PRECISION_CLAIM, wider.reason))
    return concluded(result, unchecked)


def stopped(blank: Result, outcome: Stopped) -> Result:
    """The result of a call that gave no outputs."""
    result = replace(blank, stage=outcome.stage, reason=outcome.reason)
    if outcome.lacks_backward:
        return replace(result, unchecked=(Unchecked(GRADIENTS_CLAIM, outcome.reason),))
    return failing(result, outcome.reason, EXPORT) if outcome.is_unfaithful else result


def _with_outputs(result: Result, outputs: Sequence[OutputResult]) -> Result:
    if not outputs:
        return result
    worst = max(outputs, key=lambda output: (output.verdict == FAIL, output.tolerance_used))
    resolution = max((output.resolution for output in outputs if output.resolution), default=None)
    result = replace(
        result,
        outputs=tuple(outputs),
        tolerance_used=worst.tolerance_used,
        resolution=resolution,
        **_figures(outputs),
    )
    blames = {output.blame for output in outputs}
    blame = next((name for name in (EXPORT, RUNTIME, PRECISION) if name in blames), None)
    blamed = max(
        (output for output in outputs if output.blame == blame), key=lambda output: output.tolerance_used
    )
    return failing(result, f"{blamed.name}: {blamed.reason}", blame) if blame else result


def _unchecked_outputs(
    expectation: Expectation, outputs: Sequence[OutputResult], run: Run
) -> Iterator[Unchecked]:
    """Every output of the truth that has not been seen to pass."""
    judged, claimed = {output.name: output for output in outputs}, expectation.truth.outputs
    has_backward = any(map(is_gradient, judged))
    for name in claimed:
        if name in judged:
            if judged[name].verdict != PASS:
                yield Unchecked(output_claim(name), f"{name}: {judged[name].reason}")
        elif is_gradient(name) and not has_backward:
            yield Unchecked(GRADIENTS_CLAIM, NO_BACKWARD)
        elif is_gradient(name):
            remedy = (
                "Have the candidate use the model that it is given, or a module with the same parameter names"
            )
            yield Unchecked(output_claim(name), f"the {name} could not be found. {remedy}")
        elif not (
            run.effects and name in expectation.program.derived(state_that_shows)
        ):  # The next call shows it.
            what = "gives no" if is_returned(name) else "does not show what it does to the"
            yield Unchecked(output_claim(name), f"it {what} {name}")


def _ungated(output: OutputResult) -> OutputResult:
    return replace(output, verdict=PASS, reason=None, blame=None) if output.blame == PRECISION else output


def with_ops(result: Result, ops: Sequence[OpResult], unexposed: str | None) -> Result:
    """Add the verdicts on single ops. `unexposed` is why the rest of them could not be judged."""
    reasons = {op.verdict: f"{op.op} in {op.module or 'the model'}: {op.reason}" for op in reversed(ops)}
    used = max([result.tolerance_used, *(op.tolerance_used for op in ops if op.verdict == FAIL)])
    result = replace(result, ops=tuple(ops), tolerance_used=used)
    result = failing(result, reasons[FAIL], RUNTIME) if FAIL in reasons else result
    doubt = unexposed or reasons.get(INCONCLUSIVE)
    return concluded(result, [Unchecked(OPS_CLAIM, doubt)] if doubt else [])


def gate_error(expectation: Expectation, outputs: Sequence[Any], partly: bool = False) -> tuple[float, bool]:
    """The worst relative L2, and whether all outputs are adequate. A pass needs that, and it is cheap.

    With `partly`, outputs that are None are left out.
    """
    names, error, adequate = expectation.program.output_names, 0.0, True
    if len(outputs) != len(names):
        return math.inf, False
    for name, output in zip(names, outputs, strict=True):
        if partly and output is None:
            continue
        checks = checks_for(name, expectation)
        if malformed(output, checks.expected.value.shape, checks.lineage.dtype):
            return math.inf, False
        found = checks.measured(output)
        error = max(error, checks.reported(output, found).relative_l2)
        adequate = adequate and checks.adequacy(output, found).holds
    return error, adequate


def _figures(outputs: Sequence[OutputResult]) -> dict[str, Any]:
    """The worst of each figure. A malformed output has none, and must not hide behind a good one."""
    found = [output.measurement for output in outputs if output.measurement]
    if len(found) < len(outputs):
        return {}
    errors = {
        key: max(getattr(measurement, key) for measurement in found)
        for key in ("relative_l2", "max_abs_error", "max_ulp")
    }
    cosines = [measurement.cosine for measurement in found]
    return errors | {"cosine": math.nan if any(map(math.isnan, cosines)) else min(cosines)}
