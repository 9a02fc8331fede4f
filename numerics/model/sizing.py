"""The decisions on which a length depends, such as a rounded duration or a detector's threshold."""

import re
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, fx

from numerics.model.capture.trace import READ
from numerics.model.program.nodes import (
    INFO,
    NodeInfo,
    OnnxOrigin,
    float_dtypes,
    info,
    is_op,
    op_of,
    origin_of,
)
from numerics.model.program.outputs import ValueKind, output_name
from numerics.model.program.program import Program
from numerics.model.program.weights import Weights
from numerics.policy.ops import families, family, op_class

COMPARING = families(
    "eq ne lt le gt ge less less_equal greater greater_equal not_equal isclose signbit bucketize searchsorted"
)
STAIRS = families("floor ceil round trunc fix sign sgn heaviside floor_divide")
QUANTISING = re.compile("[Qq]uantize|Integer|NBits|Bnb4|^Q(Linear|Gemm|Attention)")
"""Matches the types of the ONNX nodes that quantise, or compute on quantised values."""
FACTOR_BYTES = 16
"""A weight of this size or less is a number in a formula, and no data."""
_DATA_SIZED = families("nonzero masked_select argwhere repeat_interleave bincount item _local_scalar_dense")


def sizes_by_data(node: fx.Node) -> bool:
    """Whether the shape of the op's result, or a later one, depends on the values that it is given."""
    name = family(op_of(node))
    has_mask = any(info(source).dtypes == (torch.bool,) for source in node.all_input_nodes)
    return name in _DATA_SIZED or "unique" in name or (name == "index" and has_mask)


def can_be_held(node: fx.Node) -> bool:
    """Whether it makes one tensor of discrete outcomes from floats."""
    if not is_op(node) or info(node).several or not any(map(float_dtypes, node.all_input_nodes)):
        return False
    return (decides(op_of(node), bool(float_dtypes(node))) and not _quantises(node)) or suppresses(node)


def _quantises(node: fx.Node) -> bool:
    """Whether it is a step of a file's quantiser, whose rounding is noise and no decision."""
    return bool(QUANTISING.search(origin_of(node).op_type))


def decides(op: str, gives_floats: bool) -> bool:
    """Whether an op that is given floats makes a discrete outcome of each."""
    return family(op) in COMPARING or family(op) in STAIRS or (op_class(op) == "cast" and not gives_floats)


def suppresses(node: fx.Node) -> bool:
    """Whether it is a detector's non-maximum suppression."""
    return origin_of(node).op_type == "NonMaxSuppression" or op_of(node).startswith("torchvision.nms")


def sizing_decisions(program: Program) -> dict[fx.Node, list[fx.Node]]:
    """In order, each with the data that it weighs. One that only weighs others' outcomes is left out.

    A file's masks count only where it computes no size from data, since `x[m] = y` is exported with one.
    """
    reads = [node for node in program.nodes if READ in node.meta]
    sizers = [node for node in program.nodes if is_op(node) and sizes_by_data(node)]
    counts = [node for node in reads if not node.meta[READ].shape_only] if program.file else []
    return _behind(program, counts) or _behind(program, reads + sizers)


def _behind(program: Program, pending: list[fx.Node]) -> dict[fx.Node, list[fx.Node]]:
    smooth, seen, found = _smooth(program) if pending else set(), set(pending), {}
    while pending:
        node = pending.pop()
        weighed = [source for source in node.all_input_nodes if source in smooth]
        if weighed and can_be_held(node):
            found[node] = weighed
        else:
            sources = set(node.all_input_nodes) - smooth - seen
            seen |= sources
            pending += sources
    # A runtime can only be asked for values that the file has names for.
    named = (n for n in found if not program.file or all(origin_of(e).value for e in (n, *found[n])))
    return {node: found[node] for node in sorted(named)}


def _smooth(program: Program) -> set[fx.Node]:
    """The floating or quantised nodes that data reaches with no decision on the way."""
    found: set[fx.Node] = set()
    for node in program.nodes[:-1]:
        is_data = node.op == "placeholder" or (node.op == "get_attr" and not _is_factor(program, node))
        follows = not found.isdisjoint(node.all_input_nodes) and not can_be_held(node)
        is_quantised = info(node).dtypes != (torch.int64,) and any(
            source in found and not float_dtypes(source) for source in node.all_input_nodes
        )
        if (is_data or follows) and (float_dtypes(node) or is_quantised or _quantises(node)):
            found.add(node)
    return found


def _is_factor(program: Program, node: fx.Node) -> bool:
    weight = program.weights[str(node.target)]
    return not isinstance(weight, Tensor) or weight.numel() * weight.itemsize <= FACTOR_BYTES


def describe(decision: fx.Node) -> str:
    """Such as `Ceil /dp/Ceil`, or `aten.gt.Scalar in head`."""
    at = info(decision).onnx
    return f"{at.op_type} {at.name}" if at else f"{op_of(decision)} in {info(decision).module or 'the model'}"


def holding(program: Program, outcomes: Sequence[Tensor], names: Sequence[str], shows: bool) -> Program:
    """The program with these outcomes for its sizing decisions. What they weigh is returned too, by `names`.

    With `shows`, so are the outcomes that it would have come to itself.
    """
    decisions = program.derived(sizing_decisions)
    held, copies = program.copy()
    graph, weights, values = held.graph, Weights(program.weights), dict[str, Tensor]()
    for place, (node, outcome) in enumerate(zip(decisions, outcomes, strict=True)):
        name, outcome = f"held_outcome_{place}", outcome.to(info(node).dtypes[0])
        with graph.inserting_before(copies[node]):
            constant = graph.get_attr(name)
        origin = OnnxOrigin() if program.file else None
        constant.meta[INFO] = NodeInfo(info(node).dtypes, size=outcome.nbytes, label=name, onnx=origin)
        weights[name] = values[str(origin_of(node).value)] = outcome
        copies[node].replace_all_uses_with(constant)
    further = [source for weighed in decisions.values() for source in weighed] + [*decisions] * shows
    output = graph.output_node()
    output.args = ((*output.args[0], *(copies[node] for node in further)),)  # type: ignore[misc]
    own = (output_name(ValueKind.OUTCOME, describe(node)) for node in decisions if shows)
    file = program.file and program.file.holding(graph, values, [str(origin_of(n).value) for n in further])
    return replace(held, weights=weights, output_names=(*program.output_names, *names, *own), file=file)
