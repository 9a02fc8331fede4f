"""The graph that the backend runs, in float64 and on the uncast weights, one step at a time.

No fault of the backend reaches it, so a hazard found here is no bystander of one.
"""

from typing import Any

from torch import Tensor, fx

from numerics.program.graph import Program
from numerics.reference.truth import Truth
from numerics.rewriting.casts import uncast_weight


def uncast_leaves(program: Program, original: Program) -> dict[fx.Node, Any]:
    """Each input and weight as it was before the cast."""
    placeholders = (node for node in program.nodes if node.op == "placeholder")
    leaves: dict[fx.Node, Any] = dict(zip(placeholders, original.inputs, strict=True))
    for node in program.nodes:
        if node.op == "get_attr":
            whole = uncast_weight(str(node.target), program, original)
            leaves[node] = program.attributes[str(node.target)] if whole is None else whole
    return leaves


class Shadow:
    """Holds only the values that a later op still needs."""

    def __init__(self, program: Program, original: Program) -> None:
        self._truth = Truth(program)
        leaves = uncast_leaves(program, original)
        self.values = {
            node: value if isinstance(value, Tensor) else self._truth.attribute(node, value)
            for node, value in leaves.items()
        }
        self._pending = (node for node in program.nodes if node.op == "call_function")
        self._uses = {node: len(node.users) for node in program.nodes}
        self._last: fx.Node | None = None

    def advance(self, target: fx.Node) -> Any:
        """Compute up to `target`, and give its result. Its inputs are still in `values`."""
        for node in self._pending:
            for used in self._last.all_input_nodes if self._last else ():
                self._uses[used] -= 1
                if not self._uses[used]:
                    del self.values[used]
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)
            self.values[node], self._last = self._truth.call(node, args, kwargs), node
            if node is target:
                break
        return self.values[target]
