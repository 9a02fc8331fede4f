"""Normalisations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from numerics.onnx.ops.dtypes import as_dtype, torch_dtype
from numerics.onnx.ops.refusals import Unsupported
from numerics.onnx.ops.registry import NodeCall, op


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    """torch's norms take their statistics in float32 or wider, which is what ONNX asks for by default."""
    return x if stash_type == 1 else as_dtype(x, torch_dtype(stash_type))


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 2))


@op("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    at: NodeCall,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    shape, data = x.shape[axis:], _stashed(x, stash_type)
    if all(
        tensor is None or (tensor.shape == shape and tensor.dtype == data.dtype) for tensor in (scale, bias)
    ):
        y = functional.layer_norm(data, shape, scale, bias, epsilon)
    else:
        y = as_dtype(functional.layer_norm(data, shape, eps=epsilon), scale.dtype) * scale
        y = y if bias is None else y + bias
    if at.node.op_type != "LayerNormalization" or not (at.wants(1) or at.wants(2)):
        return y
    axes = list(range(-len(shape), 0))
    variance, mean = torch.var_mean(as_dtype(x, torch_dtype(stash_type)), axes, correction=0, keepdim=True)
    return y, mean, torch.rsqrt(variance + epsilon)


@op("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    shape, data = x.shape[axis:], _stashed(x, stash_type)
    if scale.shape == shape and scale.dtype == data.dtype:
        return torch.rms_norm(data, shape, scale, epsilon)
    return as_dtype(torch.rms_norm(data, shape, None, epsilon), scale.dtype) * scale


@op("BatchNormalization")
def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Any:
    if not spatial:
        raise Unsupported("spatial = 0")
    if x.ndim == 1:
        return _batch_norm(x[:, None], scale, bias, mean, variance, epsilon=epsilon)[:, 0]
    if len({scale.dtype, mean.dtype} | ({x.dtype} if x.itemsize > 2 else set())) > 1:
        scale, bias, mean, variance = (as_dtype(tensor, x.dtype) for tensor in (scale, bias, mean, variance))
    if not training_mode:
        return torch.batch_norm(x, scale, bias, mean, variance, False, 0.0, epsilon, False)
    seen_variance, seen_mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
    return (
        torch.batch_norm(x, scale, bias, None, None, True, 0.0, epsilon, False),
        mean * momentum + seen_mean * (1 - momentum),
        variance * momentum + seen_variance * (1 - momentum),
    )


@op("InstanceNormalization")
def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return torch.instance_norm(x, scale, bias, None, None, True, 0.0, epsilon, False)


@op("GroupNormalization")
def _group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    if len(scale) != x.shape[1]:  # Before opset 21 there is one for each group.
        scale, bias = (tensor.repeat_interleave(x.shape[1] // num_groups) for tensor in (scale, bias))
    if (data := _stashed(x, stash_type)) is x:
        return torch.group_norm(x, num_groups, scale, bias, epsilon)
    y = torch.group_norm(data, num_groups, eps=epsilon).to(x.dtype)
    return y * per_channel(scale, x) + per_channel(bias, x)


@op("LpNormalization")
def _lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = torch.linalg.vector_norm(x, p, axis, True)
    return x / norm.masked_fill(norm == 0, 1)


@op("MeanVarianceNormalization")
def _mean_variance_norm(
    x: Tensor, *, at: NodeCall, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    data = x.float() if x.itemsize < 4 and at.opset >= 29 else x
    deviation, mean = torch.std_mean(data, list(axes or range(x.ndim)), correction=0, keepdim=True)
    return as_dtype((data - mean) / (deviation + epsilon), x.dtype)


@op("LRN")
def _local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    data = x.float() if x.itemsize < 4 else x
    squares = functional.pad((data * data).movedim(1, -1), [(size - 1) // 2, size // 2])
    sums = squares.unfold(-1, size, 1).sum(-1).movedim(-1, 1)
    return as_dtype(data / (sums * (alpha / size) + bias) ** beta, x.dtype)
