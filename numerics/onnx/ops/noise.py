"""Ops that draw random numbers. They take them from the streams that torch's current seed gives."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from numerics.model.program.draws import NORMAL, UNIFORM, Stream
from numerics.onnx.ops.dtypes import torch_dtype
from numerics.onnx.ops.refusals import Unsupported
from numerics.onnx.ops.registry import NodeCall, fixed_tensor, op, ops, single

STREAM = "numerics.stream"
"""In the `meta` of a node that draws."""
NOISE = {
    "RandomNormal": NORMAL,
    "RandomNormalLike": NORMAL,
    "RandomUniform": UNIFORM,
    "RandomUniformLike": UNIFORM,
}
"""The ops whose result is nothing but their draw."""
_FIRST_OPSET = 11
"""An older file has no ops with which to read a pool."""


def number_draws(model: ir.Model) -> list[ir.Node]:
    """Give a stream to each node whose draw can be shared, and return those. A copy keeps its original's."""
    nodes = [node for node in model.graph.all_nodes() if _can_share(node, model)]
    counts = Counter[str]()
    for node in nodes:
        kind = NOISE.get(node.op_type, UNIFORM)
        node.meta.setdefault(STREAM, Stream(kind, counts[kind]))
        counts[kind] += 1
    return nodes


def _can_share(node: ir.Node, model: ir.Model) -> bool:
    if node.op_type == "Dropout":
        training = node.inputs[2] if len(node.inputs) > 2 else None
        return training is not None and ((fixed := fixed_tensor(training)) is None or bool(fixed.numpy()))
    is_random = node.op_type in NOISE or node.op_type == "Bernoulli"
    return is_random and not node.domain and model.opset_imports.get("", 0) >= _FIRST_OPSET


def is_unshared(node: ir.Node) -> bool:
    """Whether it draws numbers that a runtime cannot be given."""
    return (node.op_type in NOISE or node.op_type == "Multinomial") and STREAM not in node.meta


def pool_of(node: ir.Node, seed: int) -> Tensor:
    """The numbers that the node reads in turn."""
    return _scaled(node, node.meta[STREAM].pool(seed, node.op_type == "Dropout"))


def _scaled(node: ir.Node, numbers: Tensor) -> Tensor:
    if node.op_type not in NOISE:
        return numbers
    number = node.attributes.get_float
    if NOISE[node.op_type] == NORMAL:
        return numbers * number("scale", 1.0) + number("mean", 0.0)
    return numbers * (number("high", 1.0) - number("low", 0.0)) + number("low", 0.0)


def _drawn(node: ir.Node, shape: Sequence[int]) -> Tensor:
    if stream := node.meta.get(STREAM):
        return _scaled(node, stream.drawn(torch.initial_seed(), shape, node.op_type == "Dropout"))
    draw = torch.randn if NOISE.get(node.op_type) == NORMAL else torch.rand
    return _scaled(node, draw(math.prod(shape)).reshape(tuple(shape)))


def _like(x: Tensor, dtype: int | None) -> torch.dtype:
    return x.dtype if dtype is None else torch_dtype(dtype)


@op("RandomNormal", "RandomUniform")
def _noise(*, at: NodeCall, shape: Sequence[int], dtype: int = 1, **_: float) -> Tensor:
    return _drawn(at.node, shape).to(torch_dtype(dtype))


@op("RandomNormalLike", "RandomUniformLike")
def _noise_like(x: Tensor, *, at: NodeCall, dtype: int | None = None, **_: float) -> Tensor:
    return _drawn(at.node, x.shape).to(_like(x, dtype))


@op("Bernoulli")
def _bernoulli(x: Tensor, *, at: NodeCall, dtype: int | None = None, seed: float = 0) -> Tensor:
    return (_drawn(at.node, x.shape) < x).to(_like(x, dtype))


@op("Dropout")
def _dropout(
    x: Tensor, ratio: Any = None, training: Tensor | None = None, *, at: NodeCall, seed: int = 0
) -> Any:
    if training is not None and single(training) and (share := 0.5 if ratio is None else single(ratio)):
        kept = _drawn(at.node, x.shape) < 1 - share
        return x * kept / (1 - share), kept
    if at.wants(1) and at.opset < 10:
        raise Unsupported("a mask before opset 10")
    return (x, torch.ones_like(x, dtype=torch.bool)) if at.wants(1) else x


ops(
    {
        "Multinomial": lambda x, dtype=6, sample_size=1, seed=0: torch.multinomial(
            x.softmax(-1), sample_size, replacement=True
        ).to(torch_dtype(dtype))
    }
)
