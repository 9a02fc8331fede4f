"""The ops that TensorRT's ONNX parser lacks, as onnx-tensorrt's docs/operators.md lists them."""

from collections.abc import Iterator

import torch
from torch import fx

from numerics._support.torch_internals import OpOverload, named_arguments
from numerics.model.program.nodes import info, op_of, parts_of
from numerics.model.program.program import Program
from numerics.policy.ops import family, op_class

_REDUCING = "ScatterND with a reduction"
_ALWAYS = {
    name: lacked
    for lacked, names in {
        _REDUCING: "index_add",
        "SoftmaxCrossEntropyLoss": "cross_entropy_loss",
        "NegativeLogLikelihoodLoss": "nll_loss nll_loss_nd nll_loss2d nll_loss_forward nll_loss2d_forward",
        "Col2Im": "col2im",
        "BitShift": "bitwise_left_shift bitwise_right_shift __lshift__ __rshift__",
        "Resize with antialias": "_upsample_bilinear2d_aa _upsample_bicubic2d_aa",
        "Unique": "_unique _unique2 unique_dim",
        "Det": "det linalg_det _linalg_det logdet",
        "Multinomial": "multinomial",
    }.items()
    for name in names.split()
}
_ON_INTEGERS = {
    **{
        name: f"Bitwise{op.title()}" for op in ("and", "or", "xor") for name in (f"bitwise_{op}", f"__{op}__")
    },
    "bitwise_not": "BitwiseNot",
}
_WHOLLY = frozenset(name for name in (*_ALWAYS.values(), *_ON_INTEGERS.values(), "DFT") if " " not in name)


def lacked_ops(program: Program) -> dict[str, fx.Node]:
    """Each ONNX op that the program needs and the parser lacks, with the first node that needs it."""
    found: dict[str, fx.Node] = {}
    for node in _left_after_folding(program):
        if lacked := _lacked_in_file(node, at.op_type) if (at := info(node).onnx) else _lacked(node):
            found.setdefault(lacked, node)
    return found


def _left_after_folding(program: Program) -> Iterator[fx.Node]:
    """The exporter makes a constant of whatever does not depend on an input."""
    varying = set(program.placeholders)
    for node in program.nodes[:-1]:
        if info(node).onnx is not None or not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
            yield node
    for body in program.weights.values():
        if isinstance(body, Program):
            yield from _left_after_folding(body)


def _lacked_in_file(node: fx.Node, op_type: str) -> str | None:
    """The node's type decides. The ops that it was read as only show its attributes."""
    if op_type in _WHOLLY:
        return op_type
    if "Sequence" in op_type and op_type != "ReverseSequence":
        return "sequences"
    shown = {("ScatterND", "scatter_reduce"): _REDUCING, ("MaxPool", "gather"): "MaxPool with indices"}
    lacked = shown.get((op_type, family(op_of(node)))) or _lacked(node)
    return lacked if lacked and lacked.startswith(f"{op_type} with") else None


def _lacked(node: fx.Node) -> str | None:
    if not isinstance(node.target, OpOverload):
        return None
    name, given = family(op_of(node)), named_arguments(node.target, node.args, node.kwargs)
    if name in _ON_INTEGERS:
        return _ON_INTEGERS[name] if info(node).dtypes[0] != torch.bool else None
    if name == "index_put":
        return _REDUCING if given["accumulate"] else None
    if op_class(op_of(node)) == "spectral":
        return "DFT" if name != "stft" else None
    if name.startswith(("max_pool", "adaptive_max_pool")) and "backward" not in name:
        if any(part.args[1] == 1 for part in parts_of(node)):
            return "MaxPool with indices"
        return "MaxPool with a dilation" if max(_listed(given.get("dilation"))) > 1 else None
    is_sequence = name == "embedding_bag" or (name.startswith("atleast_") and info(node).several)
    return "sequences" if is_sequence else _ALWAYS.get(name)


def _listed(sizes: int | list[int] | None) -> list[int]:
    return [sizes] if isinstance(sizes, int) else sizes or [1]
