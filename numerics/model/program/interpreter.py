"""Running a program node by node."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import fx

from numerics._support.errors import OpError, call_op
from numerics._support.tensors import map_tensors
from numerics._support.time_limits import stage
from numerics._support.torch_internals import Args, Kwargs, OpOverload
from numerics._support.torch_internals.deferred import realized
from numerics.model.program.program import Program
from numerics.model.program.state import default_dtype


class Interpreter:
    """Runs a program in eager PyTorch. Subclasses change how ops are computed."""

    def op(self, node: fx.Node, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        return call_op(op, args, kwargs)

    def seen(self, node: fx.Node, value: Any) -> Any:
        """Called with each node's value, and gives the value to go on with."""
        return value

    def run(self, program: Program, inputs: Sequence[Any]) -> Any:
        """The program's outputs."""
        with stage("running the graph", OpError), default_dtype(program.default_dtype):
            *_, (last, values) = self.steps(program, inputs)
        return fx.node.map_arg(last.args[0], values.__getitem__)

    def steps(self, program: Program, inputs: Sequence[Any]) -> Iterator[tuple[fx.Node, dict[fx.Node, Any]]]:
        """Compute each node in turn, and yield it with the values that it or a later node needs."""
        feed = iter(inputs)
        uses = {node: len(node.users) for node in program.nodes}
        values: dict[fx.Node, Any] = {}
        for node in program.nodes[:-1]:
            if node.op == "placeholder":
                value = next(feed)
            elif node.op == "get_attr":
                value = program.weights[str(node.target)]
                value = self._body(value) if isinstance(value, Program) else value
            else:
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                with stage("running the graph", OpError):  # A loop is one node.
                    value = self.call(node, args, kwargs)
            values[node] = self.seen(node, value)
            yield node, values
            for used in node.all_input_nodes:
                uses[used] -= 1
                if not uses[used]:
                    del values[used]
        yield program.nodes[-1], values

    def call(self, node: fx.Node, args: Args, kwargs: Kwargs) -> Any:
        target: Callable[..., Any] = node.target  # type: ignore[assignment]
        args, kwargs = map_tensors(realized, (args, kwargs))
        return (
            self.op(node, target, args, kwargs)
            if isinstance(target, OpOverload)
            else call_op(target, args, kwargs)
        )

    def _body(self, program: Program) -> Callable[..., Any]:
        return lambda *inputs: self.run(program, inputs)
