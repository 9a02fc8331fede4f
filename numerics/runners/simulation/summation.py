"""Adding and multiplying in a given format and order, with every step rounded."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from numerics._support.formats.rounding import narrow
from numerics.policy.arithmetic import Arithmetic

Combine = Callable[[Tensor, Tensor], Tensor]
_NUMPY: dict[Combine, np.ufunc] = {torch.add: np.add, torch.mul: np.multiply, torch.logaddexp: np.logaddexp}
_SCANS: dict[str, tuple[Combine, float]] = {
    "cumsum": (torch.add, 0.0),
    "cumprod": (torch.mul, 1.0),
    "logcumsumexp": (torch.logaddexp, -math.inf),
}
"""Each scan's step, and the value that changes nothing."""
_WARP = 32


def _array(tensor: Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        import ml_dtypes  # It takes half a second, which every diagnosis would pay.

        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def accumulator(how: Arithmetic) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, how.accumulate or "float64")
    return dtype


def _running(values: Tensor, dim: int, combine: Combine) -> Tensor:
    """One after another along `dim`. NumPy's accumulate is a plain loop in the array's own dtype."""
    result = torch.empty_like(values, memory_format=torch.contiguous_format)
    with np.errstate(all="ignore"):
        _NUMPY[combine].accumulate(_array(values), axis=dim, out=_array(result))
    return result


def padded(values: Tensor, length: int, fill: float = 0.0) -> Tensor:
    missing = length - values.shape[-1]
    return torch.nn.functional.pad(values, (0, missing), value=fill) if missing else values


def power_of_two(count: float) -> int:
    """The smallest power of two that is at least `count`."""
    return 1 << max(math.ceil(count) - 1, 0).bit_length()


def lanes_for(count: int, how: Arithmetic) -> int:
    """How many interleaved partial sums a blocked reduction keeps: more, until none is longer than `run`."""
    return min(how.block * power_of_two(count / (how.block * how.run)), power_of_two(count))


def shuffled(values: Tensor, generator: torch.Generator | None) -> Tensor:
    return values[
        ..., torch.randperm(values.shape[-1], generator=generator or torch.Generator().manual_seed(0))
    ]


def reduce(
    values: Tensor, how: Arithmetic, generator: torch.Generator | None = None, product: bool = False
) -> Tensor:
    """The sum or product over the last dim, in the accumulator's dtype."""
    dtype, count = accumulator(how), values.shape[-1]
    combine, neutral = (torch.mul, 1.0) if product else (torch.add, 0.0)
    if how.order is None or count == 0:
        if dtype.itemsize > 2 or count == 0:
            return narrow(values.double().prod(-1) if product else values.sum(-1, dtype=torch.float64), dtype)
        order = "blocked"  # A narrow accumulator rounds in any order, so take the usual one.
    else:
        order = how.order
    values = narrow(values, dtype)
    if order in ("sequential", "shuffled"):
        return _running(shuffled(values, generator) if order == "shuffled" else values, -1, combine)[..., -1]
    if order == "pairwise":
        values = padded(values, power_of_two(count), neutral)
        while values.shape[-1] > 1:
            values = combine(values[..., 0::2], values[..., 1::2])
        return values[..., 0]
    lanes = lanes_for(count, how)
    rows = padded(values, lanes * math.ceil(count / lanes), neutral).unflatten(-1, (-1, lanes))
    if rows.shape[-2] > 64:
        values = _running(rows, -2, combine)[..., -1, :]
    else:
        values = rows[..., 0, :]
        for step in range(1, rows.shape[-2]):
            values = combine(values, rows[..., step, :])
    values = padded(values, power_of_two(lanes), neutral)
    while (half := values.shape[-1] // 2) > 0:
        values = combine(values[..., :half], values[..., half:])
    return values[..., 0]


def scan(values: Tensor, how: Arithmetic, name: str = "cumsum") -> Tensor:
    """The named scan over the last dim.

    `pairwise` is one Sklansky tree. `blocked` is such a tree for each block, plus a carry.
    """
    (combine, neutral), count = _SCANS[name], values.shape[-1]
    if how.order is None and accumulator(how).itemsize > 2:
        return narrow(getattr(torch, name)(values.double(), -1), accumulator(how))
    values = narrow(values, accumulator(how))
    if how.order == "tiled":
        return _tiled_scan(values, how, combine, neutral)
    if how.order not in ("pairwise", "blocked"):
        return _running(values, -1, combine)
    size = power_of_two(count if how.order == "pairwise" else min(count, how.block))
    blocks = padded(values, size * math.ceil(count / size), neutral).unflatten(-1, (-1, size)).clone()
    for level in range(size.bit_length() - 1):
        halves = blocks.unflatten(-1, (-1, 2, 1 << level))
        halves[..., 1, :] = combine(halves[..., 1, :], halves[..., 0, -1:])
    carries = _running(blocks[..., -1], -1, combine)
    blocks[..., 1:, :] = combine(blocks[..., 1:, :], carries[..., :-1, None])
    return blocks.flatten(-2)[..., :count]


def _later(values: Tensor, places: int, neutral: float) -> Tensor:
    """`values`, moved along the last dim."""
    return torch.nn.functional.pad(values, (places, 0), value=neutral)[..., : values.shape[-1]]


def _over_a_warp(values: Tensor, combine: Combine, neutral: float) -> Tensor:
    """Each value joined with the 31 before it, by doubling."""
    for level in range(_WARP.bit_length() - 1):
        values = combine(_later(values, 1 << level, neutral), values)
    return values


def _tiled_scan(values: Tensor, how: Arithmetic, combine: Combine, neutral: float) -> Tensor:
    """CUB's scan: `run` terms to a thread, 32 threads to a warp, and `block` threads to a tile.

    A tile looks back until it meets one that has finished. Here all start together, so that is the first.
    """
    count, warps = values.shape[-1], math.ceil(how.block / _WARP)
    tile = warps * _WARP * how.run
    terms = padded(values, tile * math.ceil(count / tile), neutral).unflatten(-1, (-1, warps, _WARP, how.run))
    threads = _over_a_warp(_running(terms, -1, combine)[..., -1], combine, neutral)
    in_tile = _running(threads[..., -1], -1, combine)
    before = windows = _over_a_warp(_later(in_tile[..., -1], 1, neutral), combine, neutral)
    for back in range(_WARP, windows.shape[-1], _WARP):
        before = combine(_later(windows, back, neutral), before)
    starts = combine(_later(in_tile, 1, neutral)[..., None], _later(threads, 1, neutral))
    starts = combine(before[..., None, None], starts)
    return _running(torch.cat([starts[..., None], terms], -1), -1, combine)[..., 1:].flatten(-4)[..., :count]


def scatter(
    totals: Tensor,
    places: Tensor,
    values: Tensor,
    how: Arithmetic,
    generator: torch.Generator,
    product: bool = False,
) -> Tensor:
    """Add or multiply flat `values` into a copy of flat `totals`, at `places`."""
    dtype, combine = accumulator(how), torch.mul if product else torch.add
    if how.order is None and dtype.itemsize > 2:
        exact = totals.double().scatter_reduce(0, places, values.double(), "prod" if product else "sum")
        return narrow(exact, dtype)
    totals, values = narrow(totals, dtype).clone(), narrow(values, dtype)
    if how.order in ("pairwise", "blocked", "tiled") and len(places):
        places, order = places.sort(stable=True)
        slots, slot, counts = places.unique_consecutive(return_inverse=True, return_counts=True)
        table = values.new_full((len(slots), int(counts.max())), int(product))
        table[slot, torch.arange(len(places)) - (counts.cumsum(0) - counts)[slot]] = values[order]
        return totals.index_put_((slots,), combine(totals[slots], reduce(table, how, product=product)))
    if how.order == "shuffled":
        order = torch.randperm(len(places), generator=generator)
        places, values = places[order], values[order]
    with np.errstate(all="ignore"):
        _NUMPY[combine].at(_array(totals), places.numpy(), _array(values))
    return totals


def divided(total: Tensor, count: float | Tensor, how: Arithmetic) -> Tensor:
    """`total / count` in at least float32, by a true division or by the reciprocal."""
    total = total if total.dtype.itemsize > 2 else total.float()
    count = torch.as_tensor(count, dtype=torch.float64)
    return (
        total * (1 / count).to(total.dtype) if how.divide == "reciprocal" else total / count.to(total.dtype)
    )
