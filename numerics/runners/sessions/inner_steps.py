"""A runtime shows only what an ONNX node gives, and one node may be several ops of ours."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, fx

from numerics._support.formats.rounding import roundoff
from numerics._support.tensors import is_inexact, results_of
from numerics._support.torch_internals import OpOverload
from numerics.model.program.interpreter import Interpreter
from numerics.model.program.nodes import is_op, origin_of, parts_of
from numerics.reference.spreads.spread import rms, size_of
from numerics.reference.wide_nodes import run_node_wide

_ROOM = 8
"""A runtime's own steps may err this many times as much as ours."""


def has_name(node: fx.Node) -> bool:
    return origin_of(node).value is not None


def is_inner(node: fx.Node) -> bool:
    return not any(map(has_name, (node, *parts_of(node))))


def with_inner_inputs(nodes: Collection[fx.Node]) -> set[fx.Node]:
    """The nodes, and all that the inner steps among them are computed from."""
    found, pending = set(nodes), [node for node in nodes if not has_name(node)]
    while pending:
        new = set(pending.pop().all_input_nodes) - found
        found |= new
        pending += (node for node in new if not has_name(node))
    return found


def fill_inner_steps(nodes: Sequence[fx.Node], values: dict[fx.Node, Any]) -> dict[fx.Node, list[Any]]:
    """Compute the values that the runtime could not show, from those that it did.

    For each op that ends such steps, gives how far each of its results may be off because of them.
    """
    wide: dict[fx.Node, Any] = {}
    slack = {}
    for node in nodes:
        follows = any(source in wide for source in node.all_input_nodes)
        is_shown = node in values or not (is_inner(node) or set(parts_of(node)) - values.keys())
        if (is_shown and not follows) or not values.keys() >= set(node.all_input_nodes):
            continue
        own = Interpreter().call(node, *fx.node.map_arg((node.args, node.kwargs), values.__getitem__))
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda other: wide.get(other, values[other]))
        if isinstance(node.target, OpOverload):
            exact = run_node_wide(node, args, kwargs, set())
        else:
            exact = Interpreter().call(node, args, kwargs)
        if is_op(node) and follows and not is_inner(node):
            slack[node] = list(map(_slack, results_of(own), results_of(exact)))
        if node not in values:
            values[node], wide[node] = own, exact
    return slack


def _slack(own: Any, exact: Any) -> Tensor | float:
    if not (isinstance(own, Tensor) and is_inexact(own) and own.shape == exact.shape):
        return 0.0
    gap, size = (own - exact).abs().nan_to_num(math.inf, math.inf), size_of(exact)
    return _ROOM * (gap + rms(gap.nan_to_num(0, 0)) + roundoff(own.dtype) * size)
