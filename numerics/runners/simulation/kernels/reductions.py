"""Sums, products, variances, norms of vectors and scans."""

import math
from typing import Any

import torch
from torch import Tensor

from numerics._support.formats.rounding import narrow
from numerics.runners.simulation.kernels.call import OpCall, as_rows
from numerics.runners.simulation.moments import moments
from numerics.runners.simulation.summation import divided, reduce, scan

_PARTS = 2
_IN_CACHE = 1 << 18
"""A larger softmax is computed a few rows at a time."""


def _rows(call: OpCall) -> Tensor:
    return as_rows(call.first.to(call.given.get("dtype") or call.first.dtype), call.given.get("dim"))


def total(call: OpCall) -> Tensor:
    rows = _rows(call)
    if call.name == "nansum":
        rows = rows.masked_fill(rows.isnan(), 0)
    if "partials" in call.how.rounds:
        parts = rows.chunk(max(torch.get_num_threads(), _PARTS), -1)
        rows = call.rounded("partials", torch.stack([reduce(part, call.how) for part in parts], -1))
    result = reduce(rows, call.how, call.generator, product=call.name == "prod")
    return divided(result, rows.shape[-1], call.how) if call.name == "mean" else result


def variance(call: OpCall) -> Any:
    rows, given = _rows(call), call.given
    mean, squares = moments(rows, call.how)
    correction = (
        int(given["unbiased"])
        if "unbiased" in given
        else 1
        if given["correction"] is None
        else given["correction"]
    )
    result = squares / max(rows.shape[-1] - correction, 0)
    result = result.sqrt() if call.name.startswith("std") else result
    return (result, mean) if call.name.endswith("mean") else result


def vector_norm(call: OpCall) -> Tensor | None:
    order = call.given.get("ord", call.given.get("p"))
    order = 2 if order is None else order
    if order == 0 or math.isinf(order):
        return None
    sums = reduce(_rows(call).to(call.working).abs() ** order, call.how, call.generator)
    return sums.double() ** (1 / order)


def logsumexp(call: OpCall) -> Tensor:
    rows = _rows(call).to(call.working)
    top = rows.amax(-1, keepdim=True)
    top = top.masked_fill(top.isinf(), 0)
    weights = call.rounded("steps", call.rounded("steps", rows - top).exp())
    sums = call.rounded("steps", reduce(weights, call.how, call.generator).to(call.working))
    return call.rounded("steps", sums.log()) + top[..., 0]


def running(call: OpCall) -> Tensor | None:
    values, dim = call.first.to(call.given.get("dtype") or call.first.dtype), call.given["dim"]
    if not values.ndim:
        return None
    return scan(values.movedim(dim, -1), call.how, call.name).movedim(-1, dim)


def softmax(call: OpCall) -> Tensor | None:
    values, dim = call.first, call.given["dim"]
    if not values.ndim:
        return None
    rows = values.movedim(dim, -1)
    if rows.numel() <= _IN_CACHE:
        return _softmax_of(call, rows).movedim(-1, dim)
    result, length = rows.new_empty(rows.shape, dtype=call.dtype), rows.shape[-1]
    parts = (tensor.reshape(-1, length).split(max(_IN_CACHE // length, 1)) for tensor in (rows, result))
    for part, place in zip(*parts, strict=True):
        place.copy_(narrow(_softmax_of(call, part), result.dtype))
    return result.movedim(-1, dim)


def _softmax_of(call: OpCall, rows: Tensor) -> Tensor:
    rows = rows.to(call.working)
    shifted = rows - (top := rows.amax(-1, keepdim=True))
    weights = shifted.exp()
    sums = call.rounded("log_sum", reduce(weights, call.how, call.generator).to(call.working))[..., None]
    result = weights / sums if call.name == "softmax" else shifted - call.rounded("log_sum", sums.log())
    if "_safe_softmax" in str(call.op):
        result = result.masked_fill(top == -math.inf, 0)
    return result
