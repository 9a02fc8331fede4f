"""Running a program node by node."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from numerics._torch import Args, Kwargs, OpOverload
from numerics.program.graph import Program
from numerics.program.state import default_dtype


class Runner:
    """Runs a program in eager PyTorch. Subclasses change how ops are computed."""

    def leaf(self, node: fx.Node, value: Any) -> Any:
        """The value of an input or a weight."""
        return value

    def op(self, node: fx.Node, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        return op(*args, **kwargs)

    def seen(self, node: fx.Node, value: Any) -> Any:
        """Called with each node's value, and gives the value to go on with."""
        return value

    def run(self, program: Program, inputs: Sequence[Any] | None = None) -> Any:
        """The outputs. Each value is dropped after its last use."""
        feed = iter(program.inputs if inputs is None else inputs)
        uses = {node: len(node.users) for node in program.nodes}
        values: dict[fx.Node, Any] = {}
        with default_dtype(program.default_dtype):
            for node in program.nodes[:-1]:
                if node.op == "placeholder":
                    value = self.leaf(node, next(feed))
                elif node.op == "get_attr":
                    value = self.attribute(node, program.attributes[str(node.target)])
                else:
                    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                    value = self.call(node, args, kwargs)
                values[node] = self.seen(node, value)
                for used in node.all_input_nodes:
                    uses[used] -= 1
                    if not uses[used]:
                        del values[used]
        return fx.node.map_arg(program.nodes[-1].args[0], values.__getitem__)

    def call(self, node: fx.Node, args: Args, kwargs: Kwargs) -> Any:
        target: Callable[..., Any] = node.target  # type: ignore[assignment]
        return (
            self.op(node, target, args, kwargs) if isinstance(target, OpOverload) else target(*args, **kwargs)
        )

    def attribute(self, node: fx.Node, value: Any) -> Any:
        if not isinstance(value, Program):
            return self.leaf(node, value)
        return lambda *inputs: self.run(value, inputs)
