"""The verdict on a call that exploration made. What it may fail depends on how far from the samples it is."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from numerics._support.tensors import identical, is_inexact
from numerics.model.runs import Run
from numerics.reference.expectation import Expectation
from numerics.reference.judge.checks import malformed
from numerics.reference.judge.claims import EXPLORE_CLAIM, concluded
from numerics.reference.judge.judge import judge
from numerics.reference.judge.records import FAIL, PASS, Found, OutputResult, Result, Unchecked
from numerics.reference.spreads.spread import rms

_SURE = 4
"""A limit is set for one call. Of hundreds that are chosen for their error, a sound one may come near it."""
_AS_BAD = 8
"""An error within this factor of the target's own in eager PyTorch is the target's."""
_USUAL = 0.75
"""The share of its limits up to which a call is cleared by the sample's, with no sound run of its own."""


class Scope(enum.Enum):
    """Where a call lies: inside the user's ranges, inside the samples' own, or beyond both."""

    RANGE, SAMPLES, BEYOND = range(3)


@dataclass(frozen=True)
class Usual:
    """How one output of the sample fared."""

    errors: tuple[float, float]
    used: float
    median: float
    size: float


@dataclass(frozen=True)
class Finding:
    """What one explored call came to."""

    used: float
    is_adequate: bool = True
    failure: Result | None = None


def usual_outputs(expectation: Expectation, run: Run, result: Result) -> dict[str, Usual]:
    """Of the sample's floating outputs that passed."""
    found, values = {}, dict(zip(expectation.program.output_names, run.outputs, strict=False))
    for output in result.outputs:
        truth = expectation.truth.outputs[output.name].value
        if output.verdict == PASS and truth.is_floating_point() and truth.numel():
            median = float(truth.abs().median())
            errors = _errors(values[output.name], truth, median)
            found[output.name] = Usual(errors, output.tolerance_used, median, rms(truth))
    return found


def judge_explored(
    expectation: Expectation,
    run: Run,
    blank: Result,
    scope: Scope,
    usual: Mapping[str, Usual],
    keeps_values: bool,
) -> Finding | None:
    """None where the truth shows nothing. With `keeps_values`, only sizes and layouts were changed."""
    if (used := _as_usual(expectation, run, usual)) is not None:
        return Finding(used)
    result = judge(replace(expectation, leeway=_SURE), run, blank, gated=False)
    if result.verdict != FAIL and not any(output.verdict == PASS for output in result.outputs):
        return None
    missed = [output for output in result.outputs if output.adequate is False]
    wrong = [output for output in result.outputs if output.verdict == FAIL]
    used = max(
        (output.tolerance_used for output in result.outputs if output not in missed or output in wrong),
        default=1.0,
    )
    finding = Finding(
        used, not missed and (result.verdict != FAIL or all(output.adequate for output in wrong))
    )
    # A calibrated quantiser clips other values by design, and one that shows no graph does not say where.
    may_clip = bool(run.audit and not expectation.graph and not keeps_values)
    is_wrong = any(_is_sure(output) and not (may_clip and output.measurement) for output in wrong)
    if run.changed_inputs or run.side_effects:
        return replace(finding, failure=result)
    if is_wrong and scope == Scope.BEYOND and expectation.overflows():  # It has left the dtype's range.
        return Finding(0, is_adequate=False)
    if is_wrong or (result.verdict == FAIL and not wrong):
        return replace(finding, failure=result)
    if any(_must_be_adequate(output, scope, expectation, usual) for output in missed):
        gated = judge(expectation, run, blank)
        return replace(finding, failure=gated if gated.verdict == FAIL else None)
    return finding


def _is_sure(output: OutputResult) -> bool:
    return not output.tolerance_used < _SURE


def _must_be_adequate(
    output: OutputResult, scope: Scope, expectation: Expectation, usual: Mapping[str, Usual]
) -> bool:
    if not (found := output.measurement) or scope == Scope.BEYOND:
        return False
    if found.nonfinite_mismatches or scope == Scope.SAMPLES:
        return bool(found.nonfinite_mismatches)
    # Inputs near zero give outputs near zero, whose error is nothing beside those of the sample.
    gate = expectation.policy.tables[
        f"gate.{expectation.quantised or expectation.lineage[output.name].gate}.relative_l2"
    ]
    return output.name not in usual or found.max_abs_error > gate.value * usual[output.name].size


def _errors(actual: Tensor, truth: Tensor, median: float) -> tuple[float, float]:
    """The relative L2, and the largest error of an element against its own size and its row's."""
    error, sizes = (actual.double() - truth).abs_(), torch.atleast_1d(truth.abs())
    floor = sizes.mean(-1, keepdim=True).clamp_(max=min(median, float(sizes.median())))
    peak = float(torch.where(error == 0, 0, error / (sizes + floor)).max())
    return (float(error.norm() / truth.norm()) if peak else 0.0), peak


def _as_usual(expectation: Expectation, run: Run, usual: Mapping[str, Usual]) -> float | None:
    """The share of its limits that a call would use on the sample's noise, if that is well inside them."""
    names, used = expectation.program.output_names, 0.0
    if run.changed_inputs or run.side_effects or run.audit or len(run.outputs) != len(names):
        return None
    for name, actual in zip(names, run.outputs, strict=True):
        truth, lineage = expectation.truth.outputs[name].value, expectation.lineage[name]
        if actual is None or malformed(actual, truth.shape, lineage.dtype) or not truth.numel():
            return None
        if identical(actual.to(truth.dtype), truth) and not (is_inexact(truth) and truth.isnan().any()):
            continue
        if name not in usual or lineage.is_nonnegative or not all((known := usual[name]).errors):
            return None
        for error, limit in zip(_errors(actual, truth, known.median), known.errors, strict=True):
            if not (share := error / limit) <= 2 or share * known.used > _USUAL:
                return None
            used = max(used, share * known.used)
    return used


def is_the_targets_own(failure: Result, own: Expectation, run: Run) -> bool:
    """Whether the uncast model errs as much on the call in eager PyTorch."""
    result = judge(own, run, gated=False)
    wrong = [output for output in result.outputs if output.verdict == FAIL]
    if any(output.adequate is False for output in result.outputs if output.measurement and output in wrong):
        return True
    return any(_AS_BAD * output.tolerance_used >= failure.tolerance_used for output in wrong)


def with_exploration(
    result: Result,
    failures: Sequence[tuple[Found, Result]],
    doubt: str | None,
    waivers: Sequence[str],
) -> Result:
    """The samples' result, or that of the first call that failed. `doubt` is why calls were not made."""
    if not failures:
        return concluded(result, [Unchecked(EXPLORE_CLAIM, doubt)] if doubt else [], waivers)
    (first, failure), *_ = failures
    kept = (
        "samples",
        "made_up",
        "metrics",
        "notes",
        "unchecked",
        "explored",
        "skipped",
        "margin",
        "module",
        "decoding",
    )
    return replace(
        failure,
        reason=first.reason,
        found=tuple(found for found, _ in failures),
        **{name: getattr(result, name) for name in kept},
    )
