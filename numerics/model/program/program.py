"""A captured program: a pure ATen graph with flat inputs and outputs."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn

from numerics._support.tensors import copy_of
from numerics._support.torch_internals import OpOverload, named_arguments
from numerics._support.torch_internals.graph_edits import graph_modules
from numerics.model.program.draws import Draws
from numerics.model.program.files import OnnxFile
from numerics.model.program.nodes import INFO, info, is_op, move_graph, op_of, reshape_for_view
from numerics.model.program.outputs import is_returned, is_state, label_of
from numerics.model.program.sample import Sample
from numerics.model.program.weights import Weights
from numerics.policy.ops import op_class

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Program:
    """A graph and its weights. It holds no inputs.

    Mutated buffers and inputs are extra outputs, so running a program changes nothing.
    """

    graph: fx.Graph
    weights: Weights
    output_names: tuple[str, ...]
    dtype: str
    """The floating dtype that the model is in."""
    default_dtype: torch.dtype = torch.float32
    has_open_sizes: bool = False
    """Whether it serves a range of shapes, so that its pieces must work out their own sizes."""
    file: OnnxFile | None = None
    """The ONNX graph that it was read from, which runtimes are given in place of an export."""
    stored_dtype: str | None = None
    """Where `dtype` is that of an autocast, the dtype of the weights and of the ops that it leaves alone."""
    draws: Draws = ()
    """The random draws that it holds as constants."""

    @cached_property
    def nodes(self) -> list[fx.Node]:
        return list(self.graph.nodes)

    @cached_property
    def outputs(self) -> tuple[fx.Node, ...]:
        return tuple(self.nodes[-1].args[0])  # type: ignore[arg-type]

    @cached_property
    def placeholders(self) -> list[fx.Node]:
        return [node for node in self.nodes if node.op == "placeholder"]

    @cached_property
    def _derived(self) -> dict[tuple[Any, ...], tuple[Any, Any]]:
        return {}

    def derived(self, function: Callable[..., T], *args: Any) -> T:
        """`function(self, *args)`, worked out once for all samples. Objects in `args` go by their id."""
        key = (
            function,
            *(argument if isinstance(argument, str | frozenset) else id(argument) for argument in args),
        )
        if key not in self._derived:
            self._derived[key] = function(self, *args), args
        return self._derived[key][0]

    def feed(self, sample: Sample) -> Sample:
        """Copies of the sample's tensors, flat, and in the dtypes that the program takes."""
        pairs = zip(sample.tensors, self.placeholders, strict=True)
        return Sample(tuple(copy_of(tensor, info(node).dtypes[0]) for tensor, node in pairs))

    def leaves(self, sample: Sample) -> dict[fx.Node, Any]:
        """The value of each input and each weight."""
        weights = {node: self.weights[str(node.target)] for node in self.nodes if node.op == "get_attr"}
        return dict(zip(self.placeholders, sample.tensors, strict=True)) | weights

    def ops(self) -> Iterator[fx.Node]:
        """Every op, those in branches and loop bodies included."""
        yield from filter(is_op, self.nodes)
        for attribute in self.weights.values():
            if isinstance(attribute, Program):
                yield from attribute.ops()

    def module(self, weight: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> fx.GraphModule:
        """A new graph module, which a compiler is free to change."""
        root = nn.Module()
        for name, value in self.weights.items():
            _attach(root, name, value.module(weight) if isinstance(value, Program) else _like(value, weight))
        return fx.GraphModule(root, self.copy()[0].graph).eval()

    def module_on(self, device: torch.device) -> fx.GraphModule:
        """The same, with its weights and the tensors that it makes on `device`."""
        module = self.module(lambda weight: weight.to(device))
        for other in graph_modules(module).values() if device.type != "cpu" else ():
            move_graph(other.graph, device)
            other.recompile()
        return module

    def copy(self) -> tuple["Program", dict[fx.Node, fx.Node]]:
        """The program with a graph of its own to edit, and the copy of each node."""
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        graph.output(graph.graph_copy(self.graph, copies))
        return replace(self, graph=graph), copies

    def with_eager(self, nodes: Collection[fx.Node]) -> "Program":
        """A copy in which `nodes`, and no others, are marked to run in eager PyTorch."""
        program, copies = self.copy()
        for node, copy in copies.items():
            copy.meta[INFO] = replace(info(node), eager=node in nodes)
        return program

    @cached_property
    def has_eager_ops(self) -> bool:
        return any(info(node).eager for node in filter(is_op, self.nodes))

    def piece(
        self, nodes: Iterable[fx.Node], outputs: Sequence[fx.Node], values: Mapping[fx.Node, Any]
    ) -> tuple["Program", Sample]:
        """The program that computes `outputs` with just `nodes`, and its inputs from among `values`."""
        graph = fx.Graph()
        nodes = _with_sizes(nodes) if self.has_open_sizes else list(nodes)
        inside = set(nodes)
        needed = dict.fromkeys([*(source for node in nodes for source in node.all_input_nodes), *outputs])
        outer = [node for node in needed if node not in inside]
        fed = [node for node in outer if isinstance(values.get(node), Tensor) and node.op != "get_attr"]
        copies: dict[fx.Node, Any] = {node: values.get(node) for node in outer}
        for node in fed:
            copies[node] = graph.placeholder(node.name)
            copies[node].meta[INFO] = info(node)
        for node in (*(other for other in outer if other.op == "get_attr"), *nodes):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in outputs))
        if any(node.op != "placeholder" for node in fed):
            reshape_for_view(graph)
        names = tuple(node.name for node in outputs)
        piece = replace(self, graph=graph, weights=self.weights.read_by(graph), output_names=names)
        return piece, Sample(tuple(values[node] for node in fed))


def _with_sizes(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """The nodes in order, with those that compute the numbers that they read."""
    found, pending = set(nodes := list(nodes)), nodes
    while pending:
        sizes = {source for source in pending.pop().all_input_nodes if is_number(source)} - found
        found |= sizes
        pending += sizes
    return sorted(found)


def fed_by_inputs(program: Program) -> set[fx.Node]:
    """The nodes whose values depend on an input."""
    fed = set(program.placeholders)
    for node in program.nodes:
        fed.update(node.users if node in fed else ())
    return fed


def state_that_shows(program: Program) -> set[str]:
    """The outputs that are new values of weights on which the returned ones depend."""
    behind = {
        node for name, node in zip(program.output_names, program.outputs, strict=True) if is_returned(name)
    }
    for node in reversed(program.nodes):
        behind.update(node.all_input_nodes if node in behind else ())
    labels = {info(node).label for node in behind if node.op == "get_attr"}
    return {name for name in program.output_names if is_state(name) and label_of(name) in labels}


def is_number(node: fx.Node) -> bool:
    return node.op == "call_function" and not any(info(node).dtypes) and not info(node).several


def dynamic_shapes(varying: Sequence[Sequence[int]]) -> tuple[dict[int, Any] | None, ...]:
    """What tells torch.export to leave these dimensions open, as far as the model allows."""
    return tuple(dict.fromkeys(dims, torch.export.Dim.AUTO) or None for dims in varying)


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


def with_state(program: Program, outputs: Mapping[str, Tensor], cast: bool) -> Program:
    """The program for the next call, with the weights that `outputs` say were written to."""
    state = {label_of(name): output for name, output in outputs.items() if is_state(name)}
    weights = Weights(program.weights)
    for node in program.nodes if state else ():
        if node.op == "get_attr" and (value := state.get(info(node).label or "")) is not None:
            weights[str(node.target)] = value.to(info(node).dtypes[0]) if cast else value
    return replace(program, weights=weights) if state else program


def is_random(op: OpOverload, arguments: dict[str, object]) -> bool:
    """Whether this call draws numbers. Dropout does not in eval mode, nor with a probability of 0."""
    if op_class(str(op)) != "random" and torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    if arguments.get("train") is False or arguments.get("training") is False:
        return False
    rates = ("dropout", "dropout_p", "p") if "dropout" in str(op) else ("dropout", "dropout_p")
    return not any(isinstance(rate := arguments.get(name), int | float) and rate == 0 for name in rates)


def random_ops(program: Program) -> list[str]:
    return sorted({op_of(node) for node in program.ops() if _draws(node)})


def _draws(node: fx.Node) -> bool:
    op = node.target
    return isinstance(op, OpOverload) and is_random(op, named_arguments(op, node.args, node.kwargs))
