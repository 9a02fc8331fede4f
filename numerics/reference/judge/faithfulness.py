"""Whether a candidate's own graph is the model's function, with no runtime and no rounding in the way."""

import math
from dataclasses import replace

from torch import Tensor

from numerics._support.tensors import is_inexact
from numerics.reference.expectation import CandidateGraph, Expectation
from numerics.reference.judge.checks import OutputChecks
from numerics.reference.judge.limits import Check
from numerics.reference.judge.measure import measure
from numerics.reference.truth import Truth

_GUESSES = 3
_APART = 100
"""A gap that is this many times what unknown roundings of weights make is not theirs."""


def own_checks(name: str, expectation: Expectation, truth: Truth | None = None) -> OutputChecks:
    """The limits around what the candidate's own graph gives in float64, or else around `truth`."""
    assert expectation.graph is not None
    own = expectation.graph.own()
    own = replace(own, outputs=truth.outputs) if truth else own
    return OutputChecks(name, replace(expectation, truth=own, graph=None))


def other_form(checks: OutputChecks, own: OutputChecks) -> str | None:
    """How the graph's output differs from the model's in kind or shape."""
    exact, truth = own.expected.value, checks.expected.value
    if exact.shape == truth.shape and is_inexact(exact) == is_inexact(truth):
        return None
    return f"the file gives {_form(exact)}, and the model {_form(truth)}"


def flips_a_decision(checks: OutputChecks, graph: CandidateGraph, expectation: Expectation) -> bool:
    """Whether the graph's output has another size only since its weights and inputs are rounded."""
    if not checks.lineage.sized_by_data:
        return False
    if expectation.quantised:
        value = (found := graph.unquantised()) and found.outputs[checks.name]
        return isinstance(value, Tensor) and value.shape == checks.expected.value.shape
    shapes = (graph.unrounded(draw).outputs[checks.name].value.shape for draw in range(_GUESSES))
    return checks.expected.value.shape in shapes


def _form(value: Tensor) -> str:
    return f"{'floats' if is_inexact(value) else 'integers'} of shape {list(value.shape)}"


def faithfulness(checks: OutputChecks, own: OutputChecks, expectation: Expectation, adequate: bool) -> Check:
    """Whether rounding explains the gap to the model: that of the graph's own ops, or of its weights."""
    assert expectation.graph is not None
    truth, graph = checks.expected.value, expectation.graph
    check, _ = own.conformance(truth)
    for draw in range(_GUESSES):
        if (
            not check.holds
            and (guess := graph.unrounded(draw)).outputs[checks.name].value.shape == truth.shape
        ):
            again, _ = own_checks(checks.name, expectation, guess).conformance(truth)
            check = min(check, again, key=lambda found: found.used)
    if check.holds and (adequate or not _misses_unrounded(checks, graph)):
        return Check(check.used, "")
    gap = checks.measured(own.expected.value).relative_l2
    text = f"even in float64, the file is off the model by {gap:.3g} in relative L2"
    return Check(math.inf if check.holds else check.used, text)


def _misses_unrounded(checks: OutputChecks, graph: CandidateGraph) -> bool:
    """Whether the graph misses the gate with no rounding at all, which wide noise would hide."""
    truth = checks.expected.value
    if not is_inexact(truth):
        return False
    first, second = (graph.unrounded(draw).outputs[checks.name].value for draw in range(2))
    if not first.shape == second.shape == truth.shape:
        return False
    found = checks.measured(first)
    is_steady = measure(second, first).relative_l2 * _APART < found.relative_l2
    return is_steady and not checks.adequacy(first, found).holds
