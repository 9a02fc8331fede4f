"""Attention and rotary positions."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from numerics.onnx.ops.dtypes import as_dtype, torch_dtype
from numerics.onnx.ops.refusals import choose
from numerics.onnx.ops.registry import NodeCall, op


def split_heads(x: Tensor, count: int) -> Tensor:
    """As batch, head, position and feature, which a tensor of four axes already is."""
    return x if x.ndim == 4 else x.unflatten(2, (count, x.shape[2] // count)).transpose(1, 2)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def distances(queries: int, keys: int, offset: Tensor | int) -> Tensor:
    """How far each key lies behind each query. `offset` is the first query's place, or one for each batch."""
    start = offset.reshape(-1, 1, 1, 1) if isinstance(offset, Tensor) else offset
    return torch.arange(queries)[:, None] + start - torch.arange(keys)


def one_mask(masks: list[Tensor | None]) -> Tensor | None:
    """Masks that allow by True, and biases that are added, as one of either kind."""
    given = [mask for mask in masks if mask is not None]
    allowing = [tensor for tensor in given if tensor.dtype == torch.bool]
    biases = [tensor for tensor in given if tensor.dtype != torch.bool]
    allowed = functools.reduce(torch.logical_and, allowing) if allowing else None
    if not biases:
        return allowed
    bias = functools.reduce(torch.add, biases)
    return bias if allowed is None else torch.where(allowed, bias, -torch.inf)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    *,
    softcap: float = 0.0,
    stage: int | None = None,
    precision: torch.dtype | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The result, and the scores at `stage`: 0 raw, 1 capped, 2 masked, or 3 after the softmax."""
    if (share := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(share, 1), v.repeat_interleave(share, 1)
    if mask is not None and mask.ndim < 2:
        mask = mask.reshape(1, -1)
    usual = precision in (None, q.dtype) or (precision == torch.float32 and q.itemsize < 4)
    if usual and softcap <= 0 and stage is None and sinks is None and q.dtype == v.dtype:
        return (functional.scaled_dot_product_attention(q, k, v, mask, scale=scale),)
    root = (q.shape[-1] ** -0.5 if scale is None else scale) ** 0.5
    raw = (q * root) @ (k * root).mT
    masked = capped = torch.tanh(raw / softcap) * softcap if softcap > 0 else raw
    if mask is not None:
        masked = torch.where(mask, capped, -torch.inf) if mask.dtype == torch.bool else capped + mask
    scores = as_dtype(masked, precision or q.dtype)
    if sinks is not None:
        scores = torch.cat([scores, sinks.reshape(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    weights = as_dtype(scores.softmax(-1), q.dtype)
    weights = weights if sinks is None else weights[..., :-1]
    if mask is not None:
        weights = torch.where(
            (mask if mask.dtype == torch.bool else ~mask.isneginf()).any(-1, True), weights, 0
        )
    y = as_dtype(as_dtype(weights, v.dtype) @ v, q.dtype)
    return (y,) if stage is None else (y, (raw, capped, masked, weights)[stage])


@op("Attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    at: NodeCall,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> Any:
    q, k, v = (
        split_heads(query, q_num_heads),
        split_heads(key, kv_num_heads),
        split_heads(value, kv_num_heads),
    )
    offset: Tensor | int = 0 if lengths is None else lengths - q.shape[2]
    if past_key is not None and past_value is not None:
        k, v, offset = torch.cat([past_key, k], 2), torch.cat([past_value, v], 2), past_key.shape[2]
    if mask is not None:
        mask = mask if mask.dtype == torch.bool else as_dtype(mask, q.dtype)
        if missing := k.shape[2] - mask.shape[-1]:
            mask = functional.pad(mask, [0, missing], value=0 if mask.dtype == torch.bool else -torch.inf)
    behind, ahead = distances(q.shape[2], k.shape[2], offset), 0 if is_causal else right_window_size
    masks = [
        mask,
        behind >= -ahead if ahead >= 0 else None,
        behind <= left_window_size if left_window_size >= 0 else None,
        None if lengths is None else torch.arange(k.shape[2]) < lengths.reshape(-1, 1, 1, 1),
    ]
    stage = choose("qk_matmul_output_mode", qk_matmul_output_mode, dict(enumerate(range(4))))
    precision = torch_dtype(softmax_precision) if softmax_precision else None
    y, *scores = attend(
        q,
        k,
        v,
        one_mask(masks),
        scale,
        softcap=softcap,
        stage=stage if at.wants(3) else None,
        precision=precision,
    )
    return y if query.ndim == 4 else join_heads(y), k, v, *scores


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """`x` is split into heads. The tables are by batch and position, and their width says how much turns."""
    half, cos, sin = cos.shape[-1], cos.unsqueeze(1), sin.unsqueeze(1)
    turning, rest = x[..., : 2 * half], x[..., 2 * half :]
    a, b = (turning[..., ::2], turning[..., 1::2]) if interleaved else turning.chunk(2, -1)
    y = torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2).flatten(-2)
    return torch.cat([y, rest], -1) if rest.numel() else y


@op("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = split_heads(x, num_heads)
    half = (rotary_embedding_dim or heads.shape[-1]) // 2
    cos, sin = (
        tensor if positions is None else functional.embedding(positions, tensor) for tensor in (cos, sin)
    )
    y = rotated(heads, cos[..., :half], sin[..., :half], interleaved)
    return y if x.ndim == 4 else join_heads(y)
