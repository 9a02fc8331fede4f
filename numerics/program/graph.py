"""A captured program: a pure ATen graph with flat inputs and outputs."""

import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx, nn

from numerics._formats import FLOATS, format_of, name_of
from numerics._tensors import copy_of
from numerics._torch import HigherOrderOperator, OpOverload
from numerics.policy.rules import Site

INFO = "numerics"


@dataclass(frozen=True)
class NodeInfo:
    """What we know about a node, kept in its `meta`."""

    dtypes: tuple[torch.dtype | None, ...]
    """One for each result; None for a result that is not a tensor."""
    several: bool = False
    """Whether the node gives a list or tuple."""
    module: str = ""
    occurrence: int = 0
    file: str | None = None
    line: int | None = None
    size: int = 0
    """The bytes of its results, where their shapes are known."""
    eager: bool = False
    """Whether a policy sends it to eager PyTorch, whatever the backend."""
    label: str | None = None
    """The user's name for an input or a weight."""


def info(node: fx.Node) -> NodeInfo:
    result: NodeInfo = node.meta[INFO]
    return result


def is_op(node: fx.Node) -> bool:
    """Whether the node computes something, as inputs, weights and tuple indexing do not."""
    return node.op == "call_function" and isinstance(node.target, OpOverload | HigherOrderOperator)


def is_control_flow(node: fx.Node) -> bool:
    return isinstance(node.target, HigherOrderOperator)


def op_of(node: fx.Node) -> str:
    if isinstance(node.target, HigherOrderOperator):
        return f"higher_order.{node.target.name()}"
    return str(node.target) if is_op(node) else getattr(node.target, "__name__", node.op)


def float_dtypes(node: fx.Node) -> list[str]:
    """The formats of a node's floating results."""
    return [form.name for dtype in info(node).dtypes if (form := format_of(dtype))]


def site_of(node: fx.Node, backend: str | None = None) -> Site:
    """The node as a policy sees it. Its dtype is its result's, or else its first floating input's."""
    details = info(node)
    floats = [name for each in (node, *node.all_input_nodes) for name in float_dtypes(each) if name in FLOATS]
    dtype = floats[0] if floats else name_of(next(iter(details.dtypes), None))
    return Site(op_of(node), dtype, backend, details.module, details.occurrence)


def source_of(node: fx.Node) -> fx.Node:
    """The op behind a node that only picks one of its results."""
    while node.target is operator.getitem:
        node = node.all_input_nodes[0]
    return node


@dataclass(frozen=True, eq=False)
class Program:
    """A graph, its weights, and the inputs to run it on.

    Mutated buffers and inputs are extra outputs, so running a program changes nothing.
    """

    graph: fx.Graph
    attributes: Mapping[str, Any]
    """What each `get_attr` reads: a tensor, or the `Program` of a branch or loop body."""
    inputs: tuple[Any, ...]
    output_names: tuple[str, ...]
    dtype: str
    """The floating dtype that the model is in."""
    default_dtype: torch.dtype = torch.float32
    served: tuple[tuple[Tensor, ...], ...] = ()
    """Inputs of other shapes, which one compiled form of it must take too."""

    @cached_property
    def nodes(self) -> list[fx.Node]:
        return list(self.graph.nodes)

    @cached_property
    def outputs(self) -> tuple[fx.Node, ...]:
        return tuple(self.nodes[-1].args[0])  # type: ignore[arg-type]

    def ranges(self) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
        """The smallest and the largest shape of each input."""
        inputs = zip(self.inputs, *self.served, strict=True)
        sizes = [list(zip(*(each.shape for each in tensors), strict=True)) for tensors in inputs]
        return [(tuple(map(min, each)), tuple(map(max, each))) for each in sizes]

    def varying(self) -> tuple[tuple[int, ...], ...]:
        """For each input, the dimensions whose size differs between the inputs that it serves."""
        return tuple(
            tuple(dim for dim, size in enumerate(low) if size != high[dim]) for low, high in self.ranges()
        )

    def ops(self) -> Iterator[fx.Node]:
        """Every op, those in branches and loop bodies included."""
        yield from filter(is_op, self.nodes)
        for attribute in self.attributes.values():
            if isinstance(attribute, Program):
                yield from attribute.ops()

    def module(self, weight: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> fx.GraphModule:
        """A new graph module, which a compiler is free to change."""
        graph = fx.Graph()
        graph.output(graph.graph_copy(self.graph, {}))
        root = nn.Module()
        for name, value in self.attributes.items():
            _attach(root, name, value.module(weight) if isinstance(value, Program) else _like(value, weight))
        return fx.GraphModule(root, graph).eval()

    def with_eager(self, nodes: Collection[fx.Node]) -> "Program":
        """A copy in which `nodes` are marked to run in eager PyTorch."""
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        graph.output(graph.graph_copy(self.graph, copies))
        for node in nodes:
            copies[node].meta[INFO] = replace(info(node), eager=True)
        return replace(self, graph=graph)

    def exported(self, dense: bool = True) -> torch.export.ExportedProgram:
        """The program as a compiler's front end takes it, on dense inputs or else with their own strides."""
        inputs = tuple(
            each.clone(memory_format=torch.contiguous_format) if dense else copy_of(each)
            for each in self.inputs
        )
        module = self.module()
        if any(not each.is_contiguous() for each in self.inputs):
            reshape_for_view(module.graph)
            module.recompile()
        open_sizes = dynamic_shapes(self.varying()) if self.served else None
        return torch.export.export(module, inputs, dynamic_shapes=open_sizes, strict=False)

    def piece(
        self, nodes: Iterable[fx.Node], outputs: Sequence[fx.Node], values: Mapping[fx.Node, Any]
    ) -> "Program":
        """The program that computes `outputs` with just `nodes`, and takes the rest from `values`."""
        graph = fx.Graph()
        nodes = list(nodes)
        inside = set(nodes)
        needed = dict.fromkeys([*(each for node in nodes for each in node.all_input_nodes), *outputs])
        outer = [node for node in needed if node not in inside]
        fed = [node for node in outer if isinstance(values.get(node), Tensor) and node.op != "get_attr"]
        copies: dict[fx.Node, Any] = {node: values.get(node) for node in outer}
        for node in fed:
            copies[node] = graph.placeholder(node.name)
            copies[node].meta[INFO] = info(node)
        for node in (*(each for each in outer if each.op == "get_attr"), *nodes):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in outputs))
        if any(node.op != "placeholder" for node in fed):
            reshape_for_view(graph)
        used = {str(node.target) for node in graph.nodes if node.op == "get_attr"}
        return replace(
            self,
            graph=graph,
            attributes={name: value for name, value in self.attributes.items() if name in used},
            inputs=tuple(values[node] for node in fed),
            output_names=tuple(node.name for node in outputs),
            served=(),
        )


def dynamic_shapes(varying: Sequence[Sequence[int]]) -> tuple[dict[int, Any] | None, ...]:
    """What tells torch.export to leave these dimensions open, as far as the model allows."""
    return tuple(dict.fromkeys(dims, torch.export.Dim.AUTO) or None for dims in varying)


def reshape_for_view(graph: fx.Graph) -> None:
    """A view is only valid for the strides that it was captured with."""
    for node in graph.nodes:
        if node.target is torch.ops.aten.view.default:
            node.target = torch.ops.aten.reshape.default


def _like(tensor: Tensor, weight: Callable[[Tensor], Tensor]) -> Tensor:
    value = weight(tensor.detach())
    return nn.Parameter(value, requires_grad=False) if isinstance(tensor, nn.Parameter) else value


def _attach(root: nn.Module, name: str, value: Tensor | nn.Module) -> None:
    *path, leaf = name.split(".")
    for part in path:
        if not hasattr(root, part):
            root.add_module(part, nn.Module())
        root = getattr(root, part)
    if isinstance(value, nn.Module | nn.Parameter):
        setattr(root, leaf, value)
    else:
        root.register_buffer(leaf, value)
