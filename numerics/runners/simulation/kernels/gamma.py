"""The polygamma functions and Hurwitz's zeta, as CUDA's kernels sum them.

The CPU sums zeta in float64. These stay in float32, where a negative argument's terms cancel or overflow.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from numerics.runners.simulation.kernels.call import OpCall

_BERNOULLI = (
    *(1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510),
    *(43867 / 798, -174611 / 330, 854513 / 138, -236364091 / 2730),
)
"""The even ones, from the second on."""
_NEGLIGIBLE = 2.0**-53
_MOST_TERMS = 1000


def _nearest(function: Callable[..., Tensor], *values: Tensor) -> Tensor:
    return function(*(value.double() for value in values)).float()


def _digamma(x: Tensor) -> Tensor:
    total = torch.where(x < 0, -math.pi / torch.tan(math.pi * x.double().frac()), 0).float()
    raised = torch.where(x < 0, 1 - x, x)
    while (low := raised < 10).any():
        total, raised = torch.where(low, total - 1 / raised, total), raised + low
    inverse_square, series = 1 / (raised * raised), torch.zeros_like(x)
    for k in range(7, 0, -1):
        series = series * inverse_square + _BERNOULLI[k - 1] / (2 * k)
    tail = _nearest(torch.log, raised) - 0.5 / raised - inverse_square * series
    tail = torch.where(raised == 10, _nearest(torch.digamma, raised), tail)
    return torch.where((x <= 0) & (x == x.trunc()), x.digamma(), tail + total)


def _zeta(power: Tensor, start: Tensor) -> Tensor:
    """The first terms one by one, and the rest by the Euler-Maclaurin formula."""
    power, start = torch.broadcast_tensors(power, start)
    special = (power <= 1) | ((start <= 0) & ((start == start.floor()) | (power != power.floor())))
    if (start[~special] < -_MOST_TERMS).any():
        raise NotImplementedError
    base, done, count = start, special, 0
    total = term = _nearest(torch.pow, base, -power)
    while (going := ~done & ((base <= 9) | (count < 9))).any():
        base, count = base + going, count + 1
        term = torch.where(going, _nearest(torch.pow, base, -power), term)
        total = torch.where(going, total + term, total)
        done = done | (term.abs() < _NEGLIGIBLE * total)
    total = torch.where(done, total, total + term * base / (power - 1) - 0.5 * term)
    rising = torch.ones_like(total)
    for k, number in enumerate(_BERNOULLI):
        rising, term = rising * (power + 2 * k), term / base
        step = rising * term / (math.factorial(2 * k + 2) / number)
        total = torch.where(done, total, total + step)
        done = done | ((step / total).abs() < _NEGLIGIBLE)
        rising, term = rising * (power + (2 * k + 1)), term / base
    return torch.where(special, torch.special.zeta(power, start.masked_fill(~special, 1)), total)


def summed(call: OpCall) -> Tensor:
    """digamma, polygamma and zeta. The functions inside them are correctly rounded."""
    x, order = torch.as_tensor(call.given["self"], dtype=torch.float32), call.given.get("n", 0)
    if call.name == "special_zeta":
        return _zeta(x, torch.as_tensor(call.given["other"], dtype=torch.float32))
    if order < 2:
        return x.polygamma(1) if order else _digamma(x)
    power = torch.tensor(order + 1, dtype=torch.float32)
    return (-1) ** (order + 1) * _nearest(torch.exp, _nearest(torch.lgamma, power)) * _zeta(power, x)
