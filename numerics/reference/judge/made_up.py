"""The verdict on a call that we made up. Its inputs may be atypical, so it need not be adequate."""

from collections.abc import Sequence

from numerics._support.formats.rounding import roundoff
from numerics._support.tensors import identical, is_inexact
from numerics.model.runs import Run, Stopped
from numerics.reference.expectation import Expectation
from numerics.reference.judge.claims import LATER_CALLS_CLAIM, failing, input_claim
from numerics.reference.judge.judge import judge
from numerics.reference.judge.measure import measure
from numerics.reference.judge.records import EXPORT, FAIL, RUNTIME, Result, Unchecked

_ROUNDOFFS = 8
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
    if result.verdict == FAIL or not inputs or not isinstance(first, Run):
        return result
    if not all(map(identical, run.outputs, first.outputs)):
        return result
    # A small move may be inside the tolerance, but no sound run would give the very same numbers.
    least = _QUANTISED_MOVE * (
        expectation.policy.tables[f"gate.{result.dtype}.relative_l2"].value if run.audit else 0
    )
    for output in result.outputs:
        new, old = (known.truth.outputs[output.name].value for known in (expectation, earlier))
        noise = max(
            least,
            _ROUNDOFFS * roundoff(expectation.lineage[output.name].gate),
            2 * (output.baseline_relative_l2 or 0),
        )
        if (
            is_inexact(new)
            and new.shape == old.shape
            and (move := measure(new, old).finite_relative_l2) > noise
        ):
            reason = f"{output.name} does not depend on {inputs[0]}, which moves the truth by {move:.3g}"
            return failing(result, reason, EXPORT if expectation.graph else RUNTIME)
    return result


def unshown_influence(inputs: Sequence[str], name: str, reason: str | None) -> list[Unchecked]:
    """The claims that a made-up call was to check, and could not."""
    if not inputs:
        return [Unchecked(LATER_CALLS_CLAIM, f"on {name}, {reason}")]
    return [
        Unchecked(input_claim(inputs[0]), f"nothing shows that it reads {inputs[0]}: on {name}, {reason}")
    ]
