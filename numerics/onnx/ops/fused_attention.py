"""ONNX Runtime's attention ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from numerics.onnx.ops.attention import (
    attend,
    distances,
    join_heads,
    one_mask,
    rotary_embedding,
    rotated,
    split_heads,
)
from numerics.onnx.ops.refusals import Unsupported, choose, refuse
from numerics.onnx.ops.registry import NodeCall, op, single


def _masks(mask: Tensor | None, q: Tensor, keys: int, fill: float, causal: int) -> list[Tensor | None]:
    """Padding lowers a score by `fill`, and so a row that is all padding still has weights."""
    batch, _, queries, _ = q.shape
    order = distances(queries, keys, keys - queries) >= 0 if causal and queries > 1 else None
    if mask is None:
        return [order]
    if mask.ndim == 1 and len(mask) in (batch, 2 * batch):
        places, bounds = torch.arange(keys), mask.reshape(-1, batch, 1, 1, 1)
        kept = places < bounds[0] if len(bounds) == 1 else (places < bounds[0]) & (places >= bounds[1])
    elif mask.ndim in (2, 3):
        kept = mask.reshape(len(mask), 1, -1, mask.shape[-1]) > 0
    else:
        raise Unsupported(f"a mask of shape {list(mask.shape)}")
    return [order, torch.zeros_like(kept, dtype=q.dtype).masked_fill(~kept, fill)]


@op("com.microsoft::Attention")
def attention(
    x: Tensor,
    weights: Tensor | None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    *,
    at: NodeCall,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Any:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    packed = x if weights is None else functional.linear(x, weights.t(), bias)
    parts = packed.split(list(qkv_hidden_sizes) or packed.shape[-1] // 3, -1)
    q, k, v = (split_heads(part, num_heads) for part in parts)
    if past is not None:
        k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
    masks = _masks(mask, q, k.shape[2], mask_filter_value, unidirectional)
    y = join_heads(attend(q, k, v, one_mask([*masks, attention_bias]), scale or None)[0])
    return (y, torch.stack([k, v])) if at.wants(1) else y


@op("com.microsoft::MultiHeadAttention")
def _multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Any:
    refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if key is None:
        query, key, value = (tensor.flatten(2) for tensor in query.unbind(3))
    elif value is None:
        key, value = (tensor.flatten(2) for tensor in key.unbind(3))
    parts, width = [query, key, value], query.shape[-1]
    if bias is not None:  # Keys and values that come split into heads have had theirs.
        biases = bias.split([width, width, len(bias) - 2 * width])
        parts = [x + biase if x.ndim == 3 else x for x, biase in zip(parts, biases, strict=True)]
    q, k, v = (split_heads(part, num_heads) for part in parts)
    if past_key is not None and past_value is not None:
        k, v = torch.cat([past_key, k], 2), torch.cat([past_value, v], 2)
    if unidirectional and key.shape[-2] != q.shape[2] > 1:
        raise Unsupported("unidirectional = 1 across sequences of two lengths")
    masks = _masks(mask, q, k.shape[2], mask_filter_value, unidirectional)
    return join_heads(attend(q, k, v, one_mask([*masks, attention_bias]), scale or None)[0]), k, v


def _cached(past: Tensor | None, new: Tensor, start: Tensor, size: int) -> Tensor:
    """Each batch's past up to `start`, then `new`, then zeros."""
    known = new if past is None else torch.cat([past, new], 2)
    places, count = torch.arange(size)[:, None], new.shape[2]
    start = start.reshape(-1, 1, 1, 1)
    source = torch.where(places < start, places, places - start + known.shape[2] - count)
    picked = known.gather(2, source.clamp(max=known.shape[2] - 1).expand(*new.shape[:2], size, new.shape[3]))
    return torch.where(places < start + count, picked, 0)


@op("com.microsoft::GroupQueryAttention")
def _group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last: Tensor,
    total: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    *others: Tensor | None,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float = 0.0,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float = 0.0,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> Any:
    """The epsilons, the bit width and `qk_output` only bear on inputs and outputs that are refused."""
    refuse(
        k_quant_type=k_quant_type != "NONE",
        v_quant_type=v_quant_type != "NONE",
        sliding_window_cache=sliding_window_cache,
    )
    refuse(**{f"input {index}": other for index, other in enumerate(others, 12)})
    if key is None or value is None:
        q, k, v = split_heads(query, num_heads + 2 * kv_num_heads).split(
            [num_heads, kv_num_heads, kv_num_heads], 1
        )
    else:
        q, k, v = (
            split_heads(query, num_heads),
            split_heads(key, kv_num_heads),
            split_heads(value, kv_num_heads),
        )
    count, length, last = q.shape[2], single(total), last.long().reshape(-1)
    start = torch.zeros_like(last) if count == length else last + 1 - count
    if do_rotary and cos is not None and sin is not None:
        places = start[:, None] + torch.arange(count)
        if positions is not None:  # Every row of a first prompt counts on from the first entry.
            places = places + positions.flatten()[0] if count == length else positions
        tables = functional.embedding(places, cos), functional.embedding(places, sin)
        q, k = rotated(q, *tables, rotary_interleaved), rotated(k, *tables, rotary_interleaved)
    size = max(length, 0 if past_key is None else past_key.shape[2])
    k, v = _cached(past_key, k, start, size), _cached(past_value, v, start, size)
    behind = distances(count, length, start)
    masks = [
        behind >= 0 if causal else None,
        torch.arange(length) <= last.reshape(-1, 1, 1, 1),
        behind < local_window_size if local_window_size >= 0 else None,
        None if bias is None else bias[..., :length],
    ]
    if sinks is None and choose("smooth_softmax", smooth_softmax, {-1: False, 0: False, 1: True}):
        sinks = q.new_zeros(num_heads)
    y = attend(
        q, k[:, :, :length], v[:, :, :length], one_mask(masks), scale or None, softcap=softcap, sinks=sinks
    )
    return join_heads(y[0]), k, v


@op("com.microsoft::RotaryEmbedding")
def _rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    refuse(is_packed_batching=is_packed_batching, scale=scale - 1)
    if positions.numel() == 1:  # Only where the sequence starts.
        positions = positions.reshape(1, 1) + torch.arange(x.shape[-2])
    heads = num_heads if rotary_embedding_dim else x.shape[-1] // (2 * cos.shape[-1])
    return rotary_embedding(
        x,
        cos,
        sin,
        positions,
        interleaved=interleaved,
        num_heads=heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )
