"""Integer arithmetic on 0-D tensors, resolved to arithmetic on ints."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.torch_internals import OpOverload, is_mutating
from numerics.linting.passes.nodes import arguments_of, aten, dtype_of, may_be_written, users_of, value_of
from numerics.linting.passes.rewrites import Context, Emit, Graphs, Rewrite, Step, rewritten
from numerics.model.program.nodes import op_of
from numerics.policy.load import PolicyLike
from numerics.policy.ops import family

_READS = (aten.item.default, aten._local_scalar_dense.default)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_KEEPING = ("alias", "clone", "contiguous", "detach", "lift_fresh", "to")
_FILLS = {"scalar_tensor": "s", "full": "fill_value", "new_full": "fill_value"}
_ARITHMETIC = {
    **dict.fromkeys(("mul", "multiply"), operator.mul),
    **dict.fromkeys(("sub", "subtract", "rsub"), operator.sub),
    **dict.fromkeys(("floor_divide", "div"), operator.floordiv),
    "add": operator.add,
}

Formula = tuple[Callable[..., Any], tuple[Any, ...]]
"""A function of an `Emit` and of ints, with the nodes and numbers that it is called on."""


def resolve_zero_dim(program: Graphs, policy: PolicyLike = None, *, backend: str | None = None) -> Graphs:
    """Replace each `item` of mul, floor_divide, add and sub on constants, sizes and ints with ops on ints."""
    return rewritten(program, find_chains, policy, backend)


def find_chains(graph: fx.Graph, context: Context) -> Iterator[Rewrite]:
    formulas: dict[fx.Node, Formula] = {}
    numbers: dict[fx.Node, int | None] = {}  # None for a value that is only known as the graph runs.
    for node in graph.nodes:
        if node.target in _READS and node.args[0] in formulas:
            formulas[node], numbers[node] = (_same, node.args[:1]), numbers[node.args[0]]
            yield Rewrite("resolved to arithmetic on ints", node, _steps(node, formulas), [node], exact=True)
        elif _is_integer_scalar(node) and (formula := _formula(node, context)) and not may_be_written(node):
            function, operands = formula
            if not all(
                _is_int(operand) or (isinstance(operand, fx.Node) and operand in formulas)
                for operand in operands
            ):
                continue
            known = [
                numbers.get(operand) if isinstance(operand, fx.Node) else operand for operand in operands
            ]
            if function is _divide and known[1] == 0:
                continue
            number = None if None in known else function(operator.call, *known)
            # A tensor wraps around where an int does not. No size comes near the end of int64.
            limits = torch.iinfo(value_of(node).dtype)
            if limits.bits == 64 if number is None else limits.min <= number <= limits.max:
                formulas[node], numbers[node] = formula, number
            # Export reads a chain of constants itself, and leaves its ops behind.
            if node in formulas and family(op_of(node)) in _ARITHMETIC and not users_of(node):
                steps = _steps(node, formulas)
                steps[node] = functools.partial(_as_tensor, steps[node], value_of(node).dtype)
                yield Rewrite("removed, since export has resolved it", node, steps, [node], exact=True)


def _as_tensor(step: Step, dtype: torch.dtype, emit: Emit, new: Callable[[Any], Any]) -> Any:
    return emit(aten.scalar_tensor.default, step(emit, new), dtype=dtype)


def _is_integer_scalar(node: fx.Node) -> bool:
    return dtype_of(node) in _INTEGERS and value_of(node).dim() == 0


def _is_int(argument: Any) -> bool:
    return type(value_of(argument)) in (int, torch.SymInt)


def _formula(node: fx.Node, context: Context) -> Formula | None:
    if (constant := context.constant(node)) is not None:
        return _same, (int(constant),)
    if not isinstance(node.target, OpOverload) or (
        is_mutating(node.target) and node.target is not aten.detach_.default
    ):
        return None
    name, given = family(op_of(node)), arguments_of(node)
    if name in _KEEPING:
        return _same, node.args[:1]
    if name in _FILLS:
        return _same, (given[_FILLS[name]],)
    if name == "select" and isinstance(given["index"], int):
        return _element(given["self"], given["index"], context)
    if name not in _ARITHMETIC or (name == "div" and given.get("rounding_mode") != "floor"):
        return None
    first, second = (given["other"], given["self"]) if name == "rsub" else (given["self"], given["other"])
    if _ARITHMETIC[name] is operator.floordiv:
        return _divide, (first, second)
    return functools.partial(_combine, _ARITHMETIC[name]), (first, second, given.get("alpha", 1))


def _element(vector: fx.Node, index: int, context: Context) -> Formula | None:
    """One size out of `torch.tensor(x.shape)`."""
    dtype = dtype_of(vector)
    while dtype_of(vector) == dtype and not may_be_written(vector):
        if (constant := context.constant(vector)) is not None:
            return _same, (int(constant[index]),)
        if vector.target is aten.stack.default:
            return _same, (arguments_of(vector)["tensors"][index],)
        if family(op_of(vector)) not in _KEEPING:
            break
        vector = vector.all_input_nodes[0]
    return None


def _same(emit: Emit, value: Any) -> Any:
    return value


def _divide(emit: Emit, first: Any, second: Any) -> Any:
    """Python's `//` rounds down, as `floor_divide` does, also below zero."""
    return emit(operator.floordiv, first, second)


def _combine(op: Callable[..., Any], emit: Emit, first: Any, second: Any, alpha: Any) -> Any:
    return emit(op, first, second if alpha == 1 else emit(operator.mul, second, alpha))


def _steps(read: fx.Node, formulas: dict[fx.Node, Formula]) -> dict[fx.Node, Step]:
    steps: dict[fx.Node, Step] = {}
    waiting = [read]
    while waiting:
        if (node := waiting.pop()) in steps:
            continue
        if node not in formulas:  # The vector that a size is selected from.
            steps[node] = lambda emit, new: None
            waiting += [source for source in node.all_input_nodes if source.op == "call_function"]
            continue
        steps[node] = functools.partial(_step, formulas[node])
        is_select = family(op_of(node)) == "select"
        inputs = [
            other for other in (*formulas[node][1], *node.all_input_nodes) if isinstance(other, fx.Node)
        ]
        waiting += [
            other
            for other in inputs
            if isinstance(value_of(other), Tensor)
            and (other in formulas or (is_select and other.op == "call_function"))
        ]
    return steps


def _step(formula: Formula, emit: Emit, new: Callable[[Any], Any]) -> Any:
    return formula[0](emit, *new(formula[1]))
