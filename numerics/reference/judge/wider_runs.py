"""Passes that are owed to wider arithmetic than was asked for."""

from collections.abc import Sequence
from dataclasses import replace

from numerics._support.formats.floats import HALVES, is_wider
from numerics.reference.judge.outputs import OutputJudge
from numerics.reference.judge.records import INCONCLUSIVE, Result


def discount_wider_run(result: Result, judges: Sequence[OutputJudge]) -> Result:
    """Make a pass inconclusive if it is owed to wider arithmetic than was asked for.

    A backend need not admit to that. Being far better than a baseline that fails is proof enough,
    unless that baseline only lost a few close decisions.
    """
    admitted = result.ran_dtype is not None and is_wider(result.ran_dtype, result.dtype)
    for each, output in zip(judges, result.outputs, strict=True):
        narrow = each.baseline_adequacy()
        error, sound = (
            output.measurement.relative_l2 if output.measurement else 0,
            output.baseline_relative_l2,
        )
        far_better = narrow.used > each.factor or (sound or 0) > each.factor * error
        if not narrow.holds and (admitted or (far_better and not each.baseline_is_unlucky())):
            gate = each.lineage.gate
            ran = result.ran_dtype if admitted else "float32" if gate in HALVES else "float64"
            how = f"it ran in {ran}" if admitted else f"it kept values wider than {gate}"
            reason = f"{how}; in {gate}, {output.name} would be {narrow.text}"
            return replace(result, verdict=INCONCLUSIVE, ran_dtype=ran, reason=reason)
    return result
