"""Matmul, convolution and attention."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from numerics._support.formats.floats import name_of
from numerics._support.formats.rounding import round_to
from numerics._support.products import blocked_matmul, convolve
from numerics.runners.simulation.kernels.call import OpCall
from numerics.runners.simulation.summation import accumulator, reduce
from numerics.runners.simulation.tensor_cores import accumulate_blocks, has_cores_for

_TILE = 16
"""A narrow accumulator is rounded after this many products, as by one tensor-core instruction."""
_SPLIT_LENGTH, _MOST_SPLITS, _SPLIT_BELOW = 512, 16, 1 << 16
"""Libraries split a long K to occupy the GPU when there are few results."""
_PRODUCTS_AT_ONCE = 1 << 22


def _factor_format(call: OpCall) -> str:
    tf32 = call.how.tf32 and call.dtype == torch.float32 and has_cores_for(call.gpu, "tf32")
    return "tf32" if tf32 else name_of(call.dtype)


def factor(call: OpCall, values: Tensor) -> Tensor:
    """`values` as the multiplier reads them."""
    if _factor_format(call) == "tf32" and call.how.tf32_rounding == "nearest_away":
        # Half a step is added to the size, and 13 bits are dropped. This is far faster than `round_to`.
        cut = (values.float().view(torch.int32) + (1 << 12)).bitwise_and_(-1 << 13).view(torch.float32)
        values = torch.where(values.isnan(), values, cut)
    elif _factor_format(call) == "tf32":
        values = round_to(values.double(), "tf32", call.how.tf32_rounding)
    return values.to(call.working)


def _on_cores(call: OpCall) -> bool:
    narrow_result = call.how.accumulate == "float16" == name_of(call.dtype)
    fits = narrow_result or call.how.accumulate in (None, "float32")
    return call.how.tensor_cores and fits and has_cores_for(call.gpu, _factor_format(call))


def uses_blas(call: OpCall) -> bool:
    return call.how.order is None and accumulator(call.how).itemsize > 2 and not _on_cores(call)


def multiply(call: OpCall, left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for batches of matrices."""
    left, right = factor(call, left), factor(call, right)
    splits = min(left.shape[-1] // _SPLIT_LENGTH, _MOST_SPLITS)
    if (
        "partials" in call.how.rounds
        and splits > 1
        and left[..., 0].numel() * right.shape[-1] <= _SPLIT_BELOW
    ):
        parts = zip(left.chunk(splits, -1), right.chunk(splits, -2), strict=True)
        return torch.stack([call.rounded("partials", _multiply(call, *part)) for part in parts]).sum(0)
    return _multiply(call, left, right)


def _multiply(call: OpCall, left: Tensor, right: Tensor) -> Tensor:
    if uses_blas(call):
        return left @ right
    if call.how.order is None and not _on_cores(call):
        return blocked_matmul(left, right, accumulator(call.how), _TILE)
    columns = right.mT.unsqueeze(-3)
    step = max(_PRODUCTS_AT_ONCE // columns.numel(), 1)
    return torch.cat([_dots(call, rows.unsqueeze(-2), columns) for rows in left.split(step, -2)], -2)


def _dots(call: OpCall, rows: Tensor, columns: Tensor) -> Tensor:
    if not _on_cores(call):
        return reduce(rows * columns, call.how, call.generator).to(call.working)
    start = torch.zeros(torch.broadcast_shapes(rows.shape, columns.shape)[:-1], dtype=torch.float64)
    result = call.how.accumulate or "float32"
    return accumulate_blocks(
        rows.double(), columns.double(), start, call.gpu, _factor_format(call), result
    ).float()


def matmul(call: OpCall) -> Tensor:
    """mm, bmm, mv, dot, and their forms that add to `self`."""
    *addend, left, right = (argument for argument in call.args if isinstance(argument, Tensor))
    if uses_blas(call) and not call.how.rounds and _factor_format(call) != "tf32":
        return call.run_in(call.working)
    product = multiply(
        call, left if left.ndim > 1 else left[None], right if right.ndim > 1 else right[:, None]
    )
    if call.name == "addbmm":  # With `steps`, each batch adds to the stored result.
        total = name_of(call.dtype if "steps" in call.how.rounds else call.working)
        stepwise = replace(call.how, accumulate=total, order="sequential")
        product = reduce(product.movedim(0, -1), stepwise).to(product.dtype)
    if not addend:
        return product
    alpha, beta = call.given["alpha"], call.given["beta"]
    product = call.rounded("bias", product if right.ndim > 1 else product[:, 0])
    product = product if alpha == 1 else product * alpha
    return product + addend[0].to(product.dtype) * beta if beta else product


def convolution(call: OpCall) -> Tensor:
    given = call.given
    values, weight, bias = factor(call, given["input"]), factor(call, given["weight"]), given["bias"]
    if uses_blas(call) and "bias" not in call.how.rounds and "steps" not in call.how.rounds:
        return call.run_in(call.working, input=values, weight=weight)
    if "steps" in call.how.rounds:  # Each tap of the kernel is added to the stored result.
        taps = torch.eye(weight[0, 0].numel(), dtype=weight.dtype).reshape(-1, *weight.shape[2:])
        result = torch.zeros(())
        for tap in taps:
            part = call.run_in(call.working, input=values, weight=weight * tap, bias=None)
            result = call.rounded("steps", result + call.rounded("steps", part))
    elif uses_blas(call):
        result = call.run_in(call.working, input=values, weight=weight, bias=None)
    else:
        result = convolve(values, weight, given, partial(_multiply, call))
    if bias is None:
        return result
    return call.rounded("bias", result) + bias.to(result.dtype).reshape(-1, *[1] * (result.ndim - 2))


def keys_and_values(call: OpCall) -> list[Tensor]:
    """With a head for each head of the query."""
    heads = call.given["query"].shape[1]
    return [
        call.given[name].repeat_interleave(heads // call.given[name].shape[1], 1) for name in ("key", "value")
    ]


def attention_scores(call: OpCall, key: Tensor) -> tuple[Tensor, float]:
    """The masked scores, and the scale that is in them."""
    given, query = call.given, call.given["query"]
    scale = query.shape[-1] ** -0.5 if given["scale"] is None else given["scale"]
    scores = call.rounded("steps", multiply(call, query, key.mT) * scale)
    if given["is_causal"]:
        scores = scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    if (mask := given["attn_mask"]) is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return scores, scale


def attention(call: OpCall) -> Any:
    """The fused kernel. The math form reaches us as the matmuls and the softmax that it is made of."""
    key, value = keys_and_values(call)
    scores, _ = attention_scores(call, key)
    top = scores.amax(-1, keepdim=True)
    weights = (scores - top.masked_fill(top == -math.inf, 0)).exp()
    sums = weights.sum(-1, keepdim=True)
    return (multiply(call, call.rounded("probabilities", weights), value) / sums.masked_fill(sums == 0, 1),)
