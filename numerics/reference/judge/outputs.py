"""The verdict on one output, from three checks. The first that fails takes the blame."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from numerics._support.formats.floats import name_of
from numerics.model.program.outputs import is_gradient
from numerics.model.quantised.records import Audit
from numerics.reference.expectation import Expectation
from numerics.reference.judge.checks import OutputChecks, malformed
from numerics.reference.judge.faithfulness import faithfulness, flips_a_decision, other_form, own_checks
from numerics.reference.judge.gradients import GradientChecks
from numerics.reference.judge.quantised import QuantisedChecks, quantised_checks
from numerics.reference.judge.records import (
    EXPORT,
    FAIL,
    INCONCLUSIVE,
    PASS,
    PRECISION,
    RUNTIME,
    OutputResult,
)

_FLIPPED = "since rounding flips a close decision"


def checks_for(name: str, expectation: Expectation) -> OutputChecks:
    kind = GradientChecks if is_gradient(name) else QuantisedChecks if expectation.quantised else OutputChecks
    return kind(name, expectation)


def judge_output(
    name: str, expectation: Expectation, actual: Any, audit: Audit | None = None, gated: bool = True
) -> OutputResult:
    """Is it faithful, conformant and adequate? They blame the export, the runtime and the precision."""
    checks, graph = checks_for(name, expectation), expectation.graph
    own = own_checks(name, expectation) if graph else checks
    own.spares_draws = not gated  # No report gives the resolution of a made-up call.
    if graph and (problem := other_form(checks, own)):
        if not flips_a_decision(checks, graph, expectation):
            return OutputResult(
                name, FAIL, f"the {graph.step} is wrong: {problem}", blame=EXPORT, faithful=False
            )
        if isinstance(actual, Tensor) and actual.shape == own.expected.value.shape:
            return OutputResult(name, FAIL, f"{problem}, {_FLIPPED}", blame=PRECISION, faithful=True)
        own, graph = checks, None
    if problem := malformed(actual, checks.expected.value.shape, checks.lineage.dtype):
        is_sound = own.has_a_sound_shape(actual)
        return OutputResult(
            name,
            FAIL,
            f"{problem}, {_FLIPPED}" if is_sound else problem,
            blame=PRECISION if is_sound else RUNTIME,
        )

    found = checks.measured(actual)
    adequate = checks.adequacy(actual, found)
    faithful, noise = None, None
    if audit:
        faithful, conformant = quantised_checks(
            checks, expectation if graph else replace(expectation, graph=None), actual, audit, adequate.holds
        )
    else:
        faithful = faithfulness(checks, own, expectation, adequate.holds) if graph else None
        conformant, noise = own.conformance(actual, None if graph else found, adequate.holds or not gated)

    faults = {}
    if graph and faithful and not faithful.holds:
        faults[EXPORT] = f"the {graph.step} is wrong: {faithful.text}"
    if not conformant.holds:
        against = "the runtime is wrong: against the file's own graph, it is "
        faults[RUNTIME] = against + (conformant.text or "NaN or inf differs") if graph else conformant.text
    if not adequate.holds:
        faults[PRECISION] = adequate.text
        if checks.is_out_of_range():
            faults[PRECISION] += f"; no {name_of(actual.dtype)} result can meet the gate"
    doubt = checks.lack_of_truth() or own.lack_of_truth() or conformant.doubt or adequate.doubt
    baseline = None if audit else checks.baseline()
    return OutputResult(
        name=name,
        verdict=FAIL if faults else INCONCLUSIVE if doubt else PASS,
        reason="; ".join(filter(None, faults.values())) or doubt,
        measurement=checks.reported(actual, found),
        conformant=False if EXPORT in faults else None if conformant.doubt else conformant.holds,
        adequate=adequate.holds,
        tolerance_used=max(adequate.used, conformant.used, faithful.used if faithful else 0.0),
        baseline_relative_l2=None if baseline is None else checks.measured(baseline).relative_l2,
        resolution=None if faults or doubt else (checks if audit else own).resolution(noise),
        blame=next(iter(faults), None),
        faithful=faithful.holds if faithful else None,
    )
