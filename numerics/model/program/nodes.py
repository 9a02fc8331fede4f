"""What is known of each node of a program's graph."""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from numerics._support.formats.floats import FLOATS, format_of, name_of
from numerics._support.torch_internals import (
    Args,
    HigherOrderOperator,
    Kwargs,
    OpOverload,
    named_arguments,
    with_arguments,
)
from numerics.policy.rules import Site

INFO = "numerics"


@dataclass(frozen=True)
class OnnxOrigin:
    """The node of an ONNX file that an op is part of. Both names are empty for an input or a weight."""

    name: str = ""
    op_type: str = ""
    outer: str = ""
    """The node of the main graph that holds it: itself, or a branch or loop."""
    value: str | None = None
    """The main graph's name for the op's result. A step inside a node has none."""
    outer_type: str = ""
    place: int = 0
    """How many nodes ran before it."""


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
    onnx: OnnxOrigin | None = None
    """Set throughout a program that was read from an ONNX file."""
    backward: str | None = None
    """For an op of a backward, autograd's name for that. The module and line are the forward op's."""


def info(node: fx.Node) -> NodeInfo:
    result: NodeInfo = node.meta[INFO]
    return result


def is_op(node: fx.Node) -> bool:
    """Whether the node computes something, as inputs, weights and tuple indexing do not."""
    return node.op == "call_function" and isinstance(node.target, OpOverload | HigherOrderOperator)


def is_control_flow(node: fx.Node) -> bool:
    return isinstance(node.target, HigherOrderOperator)


def op_of(node: fx.Node) -> str:
    return _op_name(node.target) if is_op(node) else getattr(node.target, "__name__", node.op)


@functools.cache
def _op_name(op: Any) -> str:
    return f"higher_order.{op.name()}" if isinstance(op, HigherOrderOperator) else str(op)


def float_dtypes(node: fx.Node) -> list[str]:
    """The formats of a node's floating results."""
    return [form.name for dtype in info(node).dtypes if (form := format_of(dtype))]


def site_of(node: fx.Node, backend: str | None = None) -> Site:
    """The node as a policy sees it. Its dtype is its result's, or else its first floating input's."""
    details = info(node)
    floats = [
        name for other in (node, *node.all_input_nodes) for name in float_dtypes(other) if name in FLOATS
    ]
    dtype = floats[0] if floats else name_of(next(iter(details.dtypes), None))
    names: dict[str, Any] = {"node": at.name, "op_type": at.op_type} if (at := details.onnx) else {}
    return Site(op_of(node), dtype, backend, details.module, details.occurrence, **names)


def origin_of(node: fx.Node) -> OnnxOrigin:
    return info(node).onnx or OnnxOrigin()


def source_of(node: fx.Node) -> fx.Node:
    """The op behind a node that only picks one of its results."""
    while node.target is operator.getitem:
        node = node.all_input_nodes[0]
    return node


def reshape_for_view(graph: fx.Graph) -> None:
    """A view is only valid for the strides that it was captured with."""
    for node in graph.nodes:
        if node.target is torch.ops.aten.view.default:
            node.target = torch.ops.aten.reshape.default


def placed(op: object, args: Args, kwargs: Kwargs, device: torch.device) -> tuple[Args, Kwargs]:
    """The arguments of a call, with `device` in place of any other that it names."""
    if isinstance(op, OpOverload) and named_arguments(op, args, kwargs).get("device") is not None:
        return with_arguments(op, args, kwargs, device=device)
    return args, kwargs


def move_graph(graph: fx.Graph, device: torch.device) -> None:
    """Have it make its tensors on `device`, whose kernels may give other strides."""
    for node in graph.nodes:
        args, kwargs = placed(node.target, node.args, node.kwargs, device)
        node.args, node.kwargs = tuple(args), dict(kwargs)
    reshape_for_view(graph)


def is_work(node: fx.Node) -> bool:
    """Whether the node is a call, other than one that picks a result."""
    return node.op == "call_function" and node.target is not operator.getitem


def is_tensor(node: fx.Node) -> bool:
    return not info(node).several and any(info(node).dtypes)


def parts_of(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if user.target is operator.getitem] if info(node).several else []
