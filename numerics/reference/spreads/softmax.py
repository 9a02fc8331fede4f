"""Softmax, its logarithms, and attention."""

import math
from dataclasses import fields

import torch
from torch import Tensor

from numerics.reference.spreads.spread import Spread, WideCall, rounded, size_of, summed

_LARGEST_BIAS = 128
_IN_CACHE, _FEWEST_ROWS = 1 << 17, 16
"""Where attention has more scores than this, its queries are taken a few at a time."""
_NO_WEIGHT = 2.0**-40


def _of_log_weights(shifted: Tensor, terms: int) -> Spread:
    """The error of log(softmax): the rounding of x - max, and the relative error of the sum."""
    return rounded(shifted + 3) + summed(terms, 1.0, 1.0)


def softmax(call: WideCall) -> list[Spread]:
    values, dim, result = call.first.double(), call.given["dim"], call.results[0]
    if not values.numel():
        return [Spread()]
    terms = values.shape[dim] if values.ndim else 1
    if call.name == "softmax":
        return [_of_log_weights(size_of(result.log()), terms) * size_of(result)]
    # Kernels may form x - (max + log(sum)), and hold log(sum) in the output's dtype.
    top = values.amax(dim, keepdim=True)
    log_sum = size_of(values.logsumexp(dim, keepdim=True) - top)
    return [_of_log_weights(size_of(result), terms) + rounded(size_of(top)) + Spread(inner=1 + log_sum)]


def logsumexp(call: WideCall) -> list[Spread]:
    size = size_of(call.results[0])
    scans = call.name == "logcumsumexp" and call.first.ndim
    terms = call.first.shape[call.given["dim"]] if scans else call.terms_per_result()
    reach = size + 1 + math.log(max(terms, 1))
    steps = summed(terms, reach, reach) if scans else summed(terms, 1.0, 1.0) + rounded(reach)
    return [steps + Spread(inner=1 + math.log(max(terms, 1)))]


def attention(call: WideCall) -> list[Spread]:
    """An error in a score is a relative error in its weight, which moves the result towards that value."""
    given = call.given
    query, key, value = (given[name].nan_to_num(0, 0, 0) for name in ("query", "key", "value"))
    if key.ndim > 2 and query.ndim > 2 and key.shape[-3] not in (0, 1, query.shape[-3]):
        key, value = (item.repeat_interleave(query.shape[-3] // item.shape[-3], -3) for item in (key, value))
    scale = given["scale"] if given["scale"] is not None else 1 / math.sqrt(max(query.shape[-1], 1))
    mask, size = given.get("attn_mask", given.get("attn_bias")), size_of(call.results[0])
    queries, keys = query.shape[-2], key.shape[-2]
    if given["is_causal"]:
        seen = torch.ones(queries, keys, dtype=torch.bool).tril()
        mask = (
            seen if mask is None else mask & seen if mask.dtype == torch.bool else mask.where(seen, -math.inf)
        )
    scores_per_query = max(math.prod(size.shape[:-2]) * keys, 1)
    rows = max(_IN_CACHE // scores_per_query, _FEWEST_ROWS)
    if queries <= rows:
        return [_attended(query, key, value, mask, size, scale, call.block)]
    if call.dtype == torch.float16:  # Float32 then has the range for every square below.
        query, key, value, size = (item.float() for item in (query, key, value, size))
        mask = mask if mask is None or mask.dtype == torch.bool else mask.float()
    masks = [
        None if mask is None else mask.expand(*mask.shape[:-2], queries, keys)[..., start : start + rows, :]
        for start in range(0, queries, rows)
    ]
    parts = [
        _attended(some, key, value, own, sizes, scale, call.block)
        for some, own, sizes in zip(query.split(rows, -2), masks, size.split(rows, -2), strict=True)
    ]
    amounts = ([getattr(part, field.name) for part in parts] for field in fields(Spread))
    return [Spread(*(torch.cat(amount, -2).double() for amount in amounts))]


def _attended(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, size: Tensor, scale: float, block: int
) -> Spread:
    """For some of the queries, whose results have this `size`."""
    scores, reach = query @ key.mT * scale, query.abs() @ key.abs().mT * abs(scale)
    masked, sizes = masked_scores(scores, mask, causal=False), value.abs()
    weights = masked.softmax(-1).nan_to_num_(0)
    if weights.dtype == torch.float32:  # Their squares would be subnormal, which is slow.
        torch.threshold_(weights, _NO_WEIGHT, 0)

    def bounded(error: Tensor | float) -> Tensor:
        errors = weights * error
        return errors @ sizes + errors.sum(-1, keepdim=True) * size

    def independent(error: Tensor | float) -> Tensor:
        squares = (weights * error).square_()
        return (squares @ sizes.square() + squares.sum(-1, keepdim=True) * size.square()).sqrt()

    # A mask of finfo.min over a whole row absorbs the scores exactly, in float64 as well.
    biased = masked.abs()
    biased = torch.where(biased < 2.0**60, biased, 0)
    of_score = summed(query.shape[-1], reach, scores, block=block) + rounded(biased + 3)
    magnitude = weights @ sizes
    # The query may be scaled first, and then held in the output's dtype. A power of two scales it exactly.
    scaled = 0.0 if math.frexp(scale)[0] == 0.5 else (query.square() @ key.square().mT).sqrt() * abs(scale)
    # A score may be held in it before a bias is added, and again afterwards. A mask earns no such room.
    is_biased = mask is not None and mask.dtype != torch.bool
    held = (
        scores.hypot(biased * ((masked != scores) & (biased < _LARGEST_BIAS))) if is_biased else scores.abs()
    )
    of_weights = Spread(
        worst=bounded(of_score.worst),
        typical=independent(of_score.typical),
        inner=independent(1 + held + scaled),  # Scores and weights may be held in it too.
        products=bounded(reach) + magnitude,
    )
    return of_weights + summed(key.shape[-2], magnitude + size, size, block=block)


def masked_scores(scores: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    if causal:
        scores = scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    if mask is None:
        return scores
    return torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
