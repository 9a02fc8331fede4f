"""Passes that are owed to wider arithmetic than was declared."""

from collections.abc import Sequence
from typing import NamedTuple

from numerics._support.formats.floats import HALVES, is_wider
from numerics.model.runs import Run
from numerics.reference.expectation import Expectation
from numerics.reference.judge.outputs import checks_for
from numerics.reference.judge.records import OutputResult


class WiderRun(NamedTuple):
    """The dtype that a run really kept to, and what the declared one would have done."""

    dtype: str
    reason: str


def wider_run(expectation: Expectation, run: Run, outputs: Sequence[OutputResult]) -> WiderRun | None:
    """Whether we know that it ran wider, where the declared dtype would have failed.

    We know if it says so. We also know if we gave it a narrow graph and it is far better than a baseline
    that fails, unless that baseline only lost a few close decisions. A black box is right as it ran.
    """
    admitted = run.ran_dtype if run.ran_dtype and is_wider(run.ran_dtype, expectation.program.dtype) else None
    for output in outputs if admitted or not run.is_deployed else ():
        checks = checks_for(output.name, expectation)
        narrow, gate = checks.baseline_adequacy(), checks.lineage.gate
        if narrow.holds:
            continue
        would = f"in {gate}, {output.name} would be {narrow.text}"
        if admitted:
            return WiderRun(admitted, f"it ran in {admitted}; {would}")
        error = output.measurement.relative_l2 if output.measurement else 0
        far_better = narrow.used > checks.factor or (output.baseline_relative_l2 or 0) > checks.factor * error
        if far_better and not checks.baseline_is_unlucky():
            return WiderRun(
                "float32" if gate in HALVES else "float64", f"it kept values wider than {gate}; {would}"
            )
    return None
