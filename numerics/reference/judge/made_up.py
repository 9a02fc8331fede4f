"""The verdict on a call that we made up. Its inputs may be atypical, so it need not be adequate."""

from collections.abc import Sequence

from torch import Tensor

from numerics._support.formats.rounding import roundoff
from numerics._support.tensors import identical, is_inexact
from numerics.model.runs import Run, Stopped
from numerics.reference.expectation import Expectation
from numerics.reference.judge.claims import LATER_CALLS_CLAIM, failing, input_claim
from numerics.reference.judge.judge import judge
from numerics.reference.judge.measure import measure
from numerics.reference.judge.records import EXPORT, FAIL, RUNTIME, Result, Unchecked

_ROUNDOFFS = 8
_FLIPS = 8
"""So many integers may change in the truth by close decisions alone."""
_QUANTISED_MOVE = 0.25
"""As a share of the gate."""


def judge_made_up(
    expectation: Expectation,
    run: Run,
    blank: Result,
    inputs: Sequence[str],
    before: tuple[Expectation, Run | Stopped],
) -> Result:
    """`inputs` are those that were changed since the given call `before`."""
    result = judge(expectation, run, blank, gated=False)
    earlier, first = before
    if result.verdict == FAIL or not isinstance(first, Run):
        return result
    if run.audit and (reason := _worse_repeat(expectation, run, earlier, first)):
        return failing(result, reason, RUNTIME)
    if not inputs or not all(map(identical, run.outputs, first.outputs)):
        return result
    # A small move may be inside the tolerance, but no sound run would give the very same numbers.
    gate = expectation.policy.tables[f"gate.{result.dtype}.relative_l2"].value
    values = dict(zip(expectation.program.output_names, run.outputs, strict=True))
    for output in (output for output in result.outputs if output.name in earlier.truth.outputs):
        new, old = (known.truth.outputs[output.name].value for known in (expectation, earlier))
        if not new.shape == old.shape == values[output.name].shape:
            continue
        move = measure(new, old).finite_relative_l2
        if is_inexact(new):
            rounding = _ROUNDOFFS * roundoff(expectation.lineage[output.name].gate)
            is_plain = move > max(
                rounding, 2 * (output.baseline_relative_l2 or 0), _QUANTISED_MOVE * gate if run.audit else 0
            )
        else:
            is_plain = int((new != old).sum()) > int((values[output.name] != old).sum()) + _FLIPS
        if is_plain:
            reason = f"{output.name} does not depend on {inputs[0]}, which moves the truth by {move:.3g}"
            return failing(result, reason, EXPORT if expectation.graph else RUNTIME)
    return result


def _worse_repeat(expectation: Expectation, run: Run, earlier: Expectation, first: Run) -> str | None:
    """A quantiser may flip many decisions, but not far more of them when the same call is made again."""
    if not all(map(identical, expectation.sample.tensors, earlier.sample.tensors)):
        return None
    for name, *values in zip(expectation.program.output_names, first.outputs, run.outputs, strict=False):
        truth = expectation.truth.outputs[name].value
        if is_inexact(truth) or not identical(truth, earlier.truth.outputs[name].value):
            continue
        if all(isinstance(value, Tensor) and value.shape == truth.shape for value in values):
            was, now = (int((value != truth).sum()) for value in values)
            if now > 2 * was + _FLIPS:
                return f"{now:,} elements of {name} are wrong, and {was:,} were on the first call"
    return None


def unshown_influence(inputs: Sequence[str], name: str, reason: str | None) -> list[Unchecked]:
    """The claims that a made-up call was to check, and could not."""
    if not inputs:
        return [Unchecked(LATER_CALLS_CLAIM, f"on {name}, {reason}")]
    return [
        Unchecked(input_claim(inputs[0]), f"nothing shows that it reads {inputs[0]}: on {name}, {reason}")
    ]
