"""`judge`: the one definition of a pass. It runs no backend."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from numerics.model.runs import Ran, Stopped
from numerics.reference.expectation import Expectation
from numerics.reference.judge.file_outputs import output_judge
from numerics.reference.judge.gradients import unseen_gradients
from numerics.reference.judge.measure import measure
from numerics.reference.judge.outputs import malformed
from numerics.reference.judge.quantised_outputs import QuantisedJudge
from numerics.reference.judge.records import (
    FAIL,
    INCONCLUSIVE,
    PASS,
    PRECISION,
    OpResult,
    OutputResult,
    Result,
    worst_verdict,
)
from numerics.reference.judge.wider_runs import discount_wider_run
from numerics.runners.sessions.observations import ObservationError

NAN_TRUTH = "the truth is NaN throughout. Check the inputs and weights"
UNNAMED = Result("", "", "", None, INCONCLUSIVE, "capture", "")


def judge(
    expectation: Expectation, ran: Ran | Stopped, blank: Result = UNNAMED, gated: bool = True
) -> Result:
    """Hold one call against its expectation. `blank` names the case and the backend.

    Unless `gated`, it need only be conformant. An output that is None is one that a candidate does not show.
    """
    audit = ran.audit if isinstance(ran, Ran) else None
    blank = replace(blank, dtype=audit.format if audit else expectation.program.dtype)
    if isinstance(ran, Stopped):
        return replace(blank, stage=ran.stage, reason=ran.reason)
    result = replace(
        blank,
        stage="compare",
        ran_dtype=blank.dtype if audit else ran.ran_dtype or blank.dtype,
        details=ran.reported(),
        seconds=ran.seconds,
    )
    judges = [
        QuantisedJudge(name, expectation, audit) if audit else output_judge(name, expectation)
        for name in expectation.program.output_names
    ]
    if len(ran.outputs) != len(judges):
        reason = f"it gave {len(ran.outputs)} outputs, and the graph has {len(judges)}"
        return replace(result, verdict=FAIL, reason=reason)
    shown = {each: actual for each, actual in zip(judges, ran.outputs, strict=True) if actual is not None}
    judges, outputs = list(shown), tuple(each.judge(actual) for each, actual in shown.items())
    outputs = outputs if gated else tuple(map(_conformance_only, outputs))
    result = replace(result, outputs=outputs, verdict=worst_verdict(each.verdict for each in outputs))
    worst = max(outputs, key=lambda each: (each.verdict == FAIL, each.tolerance_used))
    result = replace(result, tolerance_used=worst.tolerance_used, **_figures(outputs))
    result = replace(
        result, resolution=max((each.resolution for each in outputs if each.resolution), default=None)
    )
    if result.verdict == FAIL:
        return replace(result, reason=f"{worst.name}: {worst.reason}", blame=worst.blame)
    if ran.changed_inputs:
        reason = f"it wrote to input {ran.changed_inputs[0]}, which the graph only reads"
        return replace(result, verdict=FAIL, reason=reason)
    if ran.side_effects:
        return replace(result, verdict=FAIL, reason=ran.side_effects[0])
    if unjudged := next((each for each in outputs if each.verdict == INCONCLUSIVE), None):
        return replace(result, reason=f"{unjudged.name}: {unjudged.reason}")
    if unseen := unseen_gradients(expectation.program.output_names, ran.outputs):
        return replace(result, verdict=INCONCLUSIVE, reason=unseen)
    truths = [each.expected.value for each in judges]
    if any(each.numel() for each in truths) and all(bool(each.isnan().all()) for each in truths):
        return replace(result, verdict=INCONCLUSIVE, reason=NAN_TRUTH)
    if ran.unmodelled:
        reason = f"the policy does not model {', '.join(ran.unmodelled)}, which ran in eager PyTorch"
        return replace(result, verdict=INCONCLUSIVE, reason=reason)
    if not any(each.measurement and each.measurement.elements for each in outputs):
        return replace(result, reason="every output is empty, so only shapes and dtypes were checked")
    return discount_wider_run(result, judges) if gated and not (ran.is_deployed or audit) else result


def _conformance_only(output: OutputResult) -> OutputResult:
    return (
        replace(output, verdict=PASS, reason=None, blame=None)
        if output.verdict == FAIL
        and (output.conformant or (output.conformant is None and output.blame == PRECISION))
        else output
    )


def with_ops(result: Result, ops: Sequence[OpResult], unexposed: ObservationError | None) -> Result:
    """Add the verdicts on single ops. `unexposed` is why the rest of them could not be judged."""
    if unexposed and result.verdict != FAIL:
        result = replace(result, verdict=INCONCLUSIVE, stage=unexposed.stage, reason=str(unexposed))
    verdict = worst_verdict([result.verdict, *(each.verdict for each in ops)])
    if verdict != result.verdict and verdict != PASS:
        first = next(each for each in ops if each.verdict == verdict)
        result = replace(result, reason=f"{first.op} in {first.module or 'the model'}: {first.reason}")
    used = max([result.tolerance_used, *(each.tolerance_used for each in ops if each.verdict == FAIL)])
    return replace(result, verdict=verdict, ops=tuple(ops), tolerance_used=used)


def gate_error(expectation: Expectation, outputs: Sequence[Any]) -> tuple[float, bool]:
    """The worst relative L2, and whether all outputs are adequate. A pass needs that, and it is cheap."""
    names, error, adequate = expectation.program.output_names, 0.0, True
    if len(outputs) != len(names):
        return math.inf, False
    for name, output in zip(names, outputs, strict=True):
        each = output_judge(name, expectation)
        if malformed(output, each.expected.value.shape, each.lineage.dtype):
            return math.inf, False
        found = measure(output, each.truth_for(output))
        error, adequate = (
            max(error, each.reported(output, found).relative_l2),
            adequate and each.adequacy(output, found).holds,
        )
    return error, adequate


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
