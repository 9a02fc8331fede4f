"""The norms, activations and products that ONNX Runtime's optimizers fuse."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from numerics.onnx.ops.dtypes import as_dtype
from numerics.onnx.ops.pointwise import activated
from numerics.onnx.ops.products import conv, gemm, plus
from numerics.onnx.ops.refusals import Unsupported, choose
from numerics.onnx.ops.registry import NodeCall, op, ops


def _with_sum(y: Tensor, total: Tensor, at: NodeCall) -> tuple[Any, ...]:
    if at.wants(1) or at.wants(2):
        raise Unsupported("its statistics as outputs")
    return y, None, None, total


def _skipped(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    return plus(x + skip, bias)


@op("com.microsoft::SkipLayerNormalization")
def _skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    at: NodeCall,
    epsilon: float = 1e-12,
) -> Any:
    total = _skipped(x, skip, bias)
    return _with_sum(functional.layer_norm(total, x.shape[-1:], scale, shift, epsilon), total, at)


@op("com.microsoft::SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    at: NodeCall,
    epsilon: float = 1e-12,
) -> Any:
    total = _skipped(x, skip, bias)
    return _with_sum(torch.rms_norm(total, x.shape[-1:], scale, epsilon), total, at)


@op("com.microsoft::EmbedLayerNormalization")
def _embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Any:
    places = torch.arange(ids.shape[1]) if position_ids is None else position_ids
    total = functional.embedding(ids, words) + functional.embedding(places, positions)
    if segment_ids is not None and segments is not None:
        total = total + functional.embedding(segment_ids, segments)
    lengths = torch.zeros(len(ids), dtype=torch.int32) if mask is None else (mask == 1).sum(1).int()
    return functional.layer_norm(total, total.shape[-1:], scale, shift, epsilon), lengths, total


@op("com.microsoft::GroupNorm")
def _group_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    wide = as_dtype(x.movedim(-1, 1) if channels_last else x, scale.dtype)
    y = torch.group_norm(wide, groups, scale, shift, epsilon)
    y = as_dtype(functional.silu(y) if choose("activation", activation, {0: False, 1: True}) else y, x.dtype)
    return y.movedim(1, -1) if channels_last else y


@op("com.microsoft::SkipGroupNorm")
def _skip_group_norm(
    x: Tensor, scale: Tensor, shift: Tensor, skip: Tensor, bias: Tensor | None = None, **options: Any
) -> Any:
    if not options.get("channels_last", 1):
        raise Unsupported("channels_last = 0")
    total = _skipped(x, skip[:, None, None] if skip.ndim == 2 else skip, bias)
    return _group_norm(total, scale, shift, **options), total


@op("com.microsoft::FusedMatMul", "com.microsoft::TransposeMatMul")
def _fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def turned(x: Tensor, batch: int, last: int) -> Tensor:
        x = x.movedim(0, -2) if batch else x
        return x.mT if last and x.ndim > 1 else x

    a, b = turned(a, transBatchA, transA), turned(b, transBatchB, transB)
    if alpha == 1 or min(a.ndim, b.ndim) < 2:
        return a @ b if alpha == 1 else a @ b * alpha
    # The kernel scales before it rounds, so a product that only overflows unscaled is still finite.
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (tensor.expand(*batch, -1, -1).reshape(batch.numel(), *tensor.shape[-2:]) for tensor in (a, b))
    return torch.baddbmm(a.new_zeros(()), a, b, beta=0, alpha=alpha).reshape(*batch, a.shape[1], b.shape[2])


@op("com.microsoft::FusedConv")
def _fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **options: Any,
) -> Tensor:
    y = plus(conv(x, weight, bias, **options), skip)
    return activated(activation, y, activation_params) if activation else y


@op("com.microsoft::FusedGemm")
def _fused_gemm(
    *inputs: Tensor,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **options: Any,
) -> Tensor:
    given = [number for number in (activation_alpha, activation_beta, activation_gamma) if number is not None]
    return activated(activation, gemm(*inputs, **options), given)


def _fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.gelu(plus(x, bias), approximate="tanh")


def _split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    values, gates = (x + bias).chunk(2, -1)
    return values * functional.gelu(gates)


def _quick_gelu(x: Tensor, *, alpha: float = 1.7020000219345093) -> Tensor:
    return functional.silu(x) if alpha == 1 else x * torch.sigmoid(x * alpha)


def _channels_last_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    return conv(x.movedim(-1, 1), weight.movedim(-1, 1), bias, **options).movedim(1, -1)


ops(
    {
        "com.microsoft::Gelu com.microsoft::BiasGelu": lambda x, bias=None: functional.gelu(plus(x, bias)),
        "com.microsoft::FastGelu": _fast_gelu,
        "com.microsoft::GemmFastGelu": lambda x, weight, bias=None: _fast_gelu(x @ weight, bias),
        "com.microsoft::QuickGelu": _quick_gelu,
        "com.microsoft::BiasSplitGelu": _split_gelu,
        "com.microsoft::BiasAdd": lambda x, bias, skip: x + bias + skip,
        "com.microsoft::NhwcConv": _channels_last_conv,
    }
)
