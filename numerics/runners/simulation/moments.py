"""The mean and the summed squared deviations, by each of the usual algorithms."""

import functools
import math

import torch
from torch import Tensor

from numerics._support.formats.rounding import narrow
from numerics.policy.arithmetic import Arithmetic
from numerics.runners.simulation.summation import accumulator, lanes_for, padded, power_of_two, reduce

_LONGEST_LOOP = 8192
"""Welford's steps cannot be vectorised. A longer run of them is modelled as two passes."""


def moments(values: Tensor, how: Arithmetic) -> tuple[Tensor, Tensor]:
    """Over the last dim, in at least float32."""
    count, dtype = values.shape[-1], accumulator(how)
    working = dtype if dtype.itemsize > 2 else torch.float32
    lanes = {"blocked": lanes_for(count, how), "pairwise": power_of_two(count), "sequential": 1}.get(
        how.order or ""
    )
    if how.variance == "welford" and lanes and count / lanes <= _LONGEST_LOOP:
        mean, squares = _welford(narrow(values, dtype), lanes, how.order == "pairwise")
        return mean.to(working), squares.to(working)
    values = narrow(values, working)
    mean = reduce(values, how).to(working) / count
    if how.variance == "mean_of_squares":
        return mean, ((reduce(values * values, how).to(working) / count - mean * mean) * count).clamp(min=0)
    return mean, reduce((values - mean[..., None]).square(), how).to(working)


def _welford(values: Tensor, lanes: int, neighbours: bool) -> tuple[Tensor, Tensor]:
    """Each lane updates its own state, and a tree merges the states."""
    count, dtype = values.shape[-1], values.dtype
    mean = padded(values[..., :lanes], lanes).clone()
    squares = torch.zeros_like(mean)
    for step in range(1, math.ceil(count / lanes)):
        row = values[..., step * lanes : (step + 1) * lanes]
        means, sums = mean[..., : row.shape[-1]], squares[..., : row.shape[-1]]
        delta = row - means
        means += delta / (step + 1)
        sums += delta * (row - means)
    mean, squares = padded(mean, power_of_two(lanes)), padded(squares, power_of_two(lanes))
    for left, right, share, weight in _merges(count, lanes, neighbours, dtype):
        delta = mean[..., right] - mean[..., left]
        squares = squares[..., left] + squares[..., right] + delta * weight * delta
        mean = mean[..., left] + delta * share
    return mean[..., 0], torch.where(mean[..., 0].isfinite(), squares[..., 0], math.nan)


@functools.lru_cache(maxsize=16)
def _merges(
    count: int, lanes: int, neighbours: bool, dtype: torch.dtype
) -> list[tuple[slice, slice, Tensor, Tensor]]:
    """For each level of the tree: the two sides, and the weights that their counts give."""
    counts = ((count - torch.arange(lanes, dtype=torch.float64)) / lanes).ceil().clamp(min=0)
    counts, levels = padded(counts, power_of_two(lanes)), []
    while (half := len(counts) // 2) > 0:
        left, right = (
            (slice(0, None, 2), slice(1, None, 2)) if neighbours else (slice(half), slice(half, None))
        )
        total = counts[left] + counts[right]
        share = counts[right] / total.clamp(min=1)
        levels.append((left, right, share.to(dtype), (counts[left] * share).to(dtype)))
        counts = total
    return levels
