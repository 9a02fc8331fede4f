"""Exported PyTorch programs, and any other graph module of ATen ops."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from numerics._support.formats.floats import name_of
from numerics._support.tensors import results_of
from numerics._support.torch_internals import OpOverload, annotate_values, named_arguments, tree_flatten
from numerics._support.torch_internals.shapes import largest_size
from numerics.linting.readers.aten import add_op, add_result
from numerics.linting.readers.builder import GraphBuilder, nodes_in
from numerics.linting.readers.tensors import span_of_example, span_of_tensor
from numerics.linting.spans import span_of_number
from numerics.linting.view import Graph, Node, Place, Shape
from numerics.model.program.locations import module_stack, source_line
from numerics.model.program.nodes import INFO, is_control_flow, op_of
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.policy.ops import family
from numerics.runners.simulation.conditions import call_traits

_LOOPS = ("while_loop", "scan")
_REGIONS = (*_LOOPS, "cond", "map_impl", "associative_scan", "invoke_subgraph", "wrap", "tag_activation")
_NUMBERS = {int: "int64", torch.SymInt: "int64", bool: "bool", torch.SymBool: "bool"}
_NO_ARITHMETIC = ("aten._assert", "aten.sym_constrain")


def read_program(program: Program, sample: Sample, original: Program | None = None) -> Graph:
    """`original` is the model before a cast, whose weights are the ones that were meant."""
    module = program.module()
    annotate_values(module, sample.tensors)
    before = original.weights if original and original is not program else {}

    def meant(name: str, weight: Tensor) -> Tensor:
        wide = before.get(name)
        if not isinstance(wide, Tensor) or wide.dtype == weight.dtype or wide.shape != weight.shape:
            return weight
        # A cast may change which constants a capture makes, and so what each name stands for.
        return wide if torch.equal(wide.to(weight.dtype), weight) else weight

    return _Reader(meant).read(module, {}, sample.tensors)


def read_exported(exported: ExportedProgram, inputs: Any = None, weights: bool = True) -> Graph:
    """Without `weights`, only the constants that have no name in the model are looked at."""
    state = {**exported.constants, **exported.state_dict}
    held = {
        spec.arg.name: (str(spec.target), state.get(str(spec.target)))
        for spec in exported.graph_signature.input_specs
        if spec.kind != InputKind.USER_INPUT
    }
    examples = tree_flatten(inputs or exported.example_inputs or ())[0]
    return _Reader(weights=weights).read(exported.graph_module, held, examples)


def read_module(module: fx.GraphModule) -> Graph:
    """Its nodes need `meta["val"]`."""
    return _Reader().read(module, {}, ())


def body_prefix(name: str, index: int) -> str:
    """What sets the names in a branch or a loop's body apart from those around it."""
    return f"{name}.{index}."


def _type_of(node: fx.Node, index: int = 0) -> tuple[str | None, Shape | None, bool]:
    """The dtype and shape of one result, and whether it is a plain number."""
    value = next(iter(results_of(node.meta.get("val"))[index:]), None)
    if isinstance(value, Tensor):
        return name_of(value.dtype), tuple(map(largest_size, value.shape)), False
    dtype = next(iter(node.meta[INFO].dtypes[index:]), None) if node.meta.get(INFO) else None
    return (name_of(dtype), None, False) if dtype else (_NUMBERS.get(type(value)), (), True)


def _place_of(node: fx.Node) -> Place:
    if details := node.meta.get(INFO):
        return Place(details.module, details.file, details.line, None, details.occurrence)
    module = next((path for path, _ in reversed(module_stack(node, None).values())), "")
    return Place(module, *source_line(node))


class _Reader(GraphBuilder):
    def __init__(self, meant: Callable[[str, Tensor], Tensor] = lambda _, w: w, weights: bool = True) -> None:
        super().__init__()
        self._meant, self._weights = meant, weights

    def read(
        self, module: fx.GraphModule, held: Mapping[str, tuple[str, Any]], examples: Iterable[Any]
    ) -> Graph:
        feed, leaves = iter(examples), []
        for node in module.graph.find_nodes(op="placeholder"):
            if node.name in held:
                leaves.append(self._constant(node, *held[node.name]))
            else:
                leaves.append(self._input(node, next(feed, None)))
        return self.finish("exported", self._inline(module, leaves, ""))

    def _input(self, node: fx.Node, example: Any = None) -> Any:
        if isinstance(value := node.meta.get("val"), bool | int | float | str):
            return value
        dtype, shape, scalar = _type_of(node)
        label = getattr(node.meta.get(INFO), "label", None) or node.name
        span = span_of_example(example)
        return self.add(
            Node(node.name, "input", "input", [], dtype, shape, span=span, scalar=scalar, label=label)
        )

    def _constant(self, node: fx.Node, name: str, value: Any) -> Node:
        label = getattr(node.meta.get(INFO), "label", None) or name
        constant = Node(node.name, "constant", "constant", [], None)
        if isinstance(value, Tensor):
            constant.dtype, constant.shape = name_of(value.dtype), tuple(value.shape)
            constant.label = None if "lifted_tensor" in label or "_tensor_constant" in label else label
            if self._weights or not isinstance(value, torch.nn.Parameter):
                constant.span = span_of_tensor(self._meant(name, value))
            if value.is_meta and self._weights:
                constant.unknown = "the weights are on the meta device, so their values were not checked"
        return self.add(constant)

    def _inline(self, module: fx.GraphModule, arguments: Sequence[Any], prefix: str) -> Any:
        values: dict[fx.Node, Any] = {}
        feed = iter(arguments)
        for node in module.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "placeholder":
                values[node] = next(feed) if arguments else self._input(node)
            elif node.op == "get_attr":
                value = operator.attrgetter(node.target)(module)
                is_graph = isinstance(value, fx.GraphModule)
                values[node] = value if is_graph else self._constant(node, node.target, value)
            elif node.target is operator.getitem and not isinstance(args[0], Node):
                values[node] = args[0][args[1]] if args[0] is not None else None
            elif node.target is operator.getitem:
                values[node] = add_result(self, args[0], args[1], *_type_of(node)[:2])
            elif op_of(node).startswith(_NO_ARITHMETIC):
                values[node] = None
            else:
                values[node] = self._call(node, args, kwargs, prefix)

    def _call(self, old: fx.Node, args: Any, kwargs: Any, prefix: str) -> Any:
        dtype, shape, scalar = _type_of(old)
        op = op_of(old)
        node = Node(prefix + old.name, op, op, [], dtype, shape, _place_of(old), op, scalar=scalar)
        if is_control_flow(old) and op.partition(".")[2].startswith(_REGIONS):
            return self._region(node, args)
        if not isinstance(old.target, OpOverload):
            node.inputs, node.aten = list(nodes_in([args, list(kwargs.values())])), ""
            if not (scalar and old.op == "call_function" and all(other.scalar for other in node.inputs)):
                node.unknown = f"{op} is not an ATen op"
            elif isinstance(value := old.meta.get("val"), int | torch.SymInt):
                node.span = None if (size := largest_size(value)) is None else span_of_number(size)
            return self.add(node)
        if old.target.namespace not in ("aten", "prims"):
            node.unknown = f"{op} is a custom op"
        elif "val" not in old.meta and INFO not in old.meta and old.users:
            node.unknown = "the graph does not give the dtype of this op's result"
        with contextlib.suppress(AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
            fakes = fx.node.map_arg((old.args, old.kwargs), lambda other: other.meta["val"])
            if all(isinstance(size, int) for size in old.all_input_nodes[0].meta["val"].shape):
                node.options = {
                    "traits": frozenset(call_traits(family(op), named_arguments(old.target, *fakes)))
                }
        given = named_arguments(old.target, args, kwargs)
        if isinstance(given.get("dtype"), torch.dtype):
            given["dtype"] = name_of(given["dtype"])
        return add_op(self, node, given)

    def _region(self, node: Node, args: Sequence[Any]) -> Any:
        bodies = [argument for argument in args if isinstance(argument, fx.GraphModule)]
        rest = args[max(map(args.index, bodies)) + 1 :]
        operands = [one for group in rest for one in (group if isinstance(group, list | tuple) else [group])]
        operands = [operand for operand in operands if not isinstance(operand, str)]
        count = len(rest[0]) if node.op.partition(".")[2].startswith(_LOOPS) else 0
        operands[:count] = [self.carried(node.op, operand) for operand in operands[:count]]
        results = []
        for index, body in enumerate(bodies):
            start = len(self.nodes)
            fits = len(body.graph.find_nodes(op="placeholder")) == len(operands)
            results.append(self._inline(body, operands if fits else (), body_prefix(node.name, index)))
        if count:
            self.close_loop(start, operands[:count], results[-1], None)
            return results[-1]
        return self.either(node.op, results, node.place)
