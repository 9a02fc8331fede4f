"""The graph that the backend runs, in float64 and on the uncast weights, one step at a time.

No fault of the backend reaches it, so a hazard found here is no bystander of one.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import fx

from numerics.comparison.reference import Reference
from numerics.model.casts.kept_ops import uncast_weight
from numerics.model.program.program import Program
from numerics.model.program.weights import Weights
from numerics.reference.truth import WideInterpreter


def uncast(program: Program, original: Program) -> Program:
    """The program with each weight as it was before the cast."""
    wholes = {name: uncast_weight(name, program, original) for name in program.weights}
    weights = program.weights | {name: whole for name, whole in wholes.items() if whole is not None}
    return replace(program, weights=Weights(weights))


class Shadow:
    """Holds only the values that a later op still needs."""

    def __init__(self, program: Program, reference: Reference) -> None:
        whole = uncast(program, reference.source.original)
        self.leaves = whole.leaves(reference.sample)
        self.values: Mapping[fx.Node, Any] = {}
        self._steps = WideInterpreter(program).steps(whole, reference.sample.tensors)

    def advance(self, target: fx.Node) -> Any:
        """Compute up to `target`, and give its result. Its inputs are still in `values`."""
        self.values = next(values for node, values in self._steps if node is target)
        return self.values[target]
