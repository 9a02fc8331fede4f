"""Errors with a shape that rounding does not give.

Rounding noise is spread evenly and has no direction. A wrong row, head or channel is concentrated, and a
wrong scale or a dropped bias is directed. Such an error may use only half of the factor and of the floor.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from numerics.reference.judge.limits import Check, share
from numerics.reference.judge.noise import Noise, typical
from numerics.reference.scales import STEP
from numerics.reference.spreads.spread import rms

_SHARE = 0.5
_SMALLEST_SLICE = 16
"""The root mean square of fewer elements varies too much to stand out."""
_ENOUGH_RUNS = 8
"""With this many sound runs, the others give a steady yardstick for each one."""
_MARGIN = 1.5
"""How far a slice may stand out beyond the most that any slice of any sound run does."""

Dims = tuple[int, ...]


def pattern_checks(error: Tensor, truth: Tensor, noise: Noise, factor: float, least: float) -> list[Check]:
    """`least` is the absolute error that is allowed to slices of small values."""
    ways = list(slicings(error.shape))
    squares = [tensor.square() for tensor in (error, noise.size, noise.floor, *noise.errors)]
    small = float(noise.size.max()) / STEP
    checks = [noise.overall(error, factor)]
    checks += [_concentration(squares, dims, factor, small, least) for dims in ways]
    # Narrow sums may scale a result as far as they do in sound runs. Their even noise buys no more.
    even = noise if noise.without_sums is None else replace(noise, errors=[noise.without_sums])
    along = partial(_along, truth.nan_to_num(0, 0, 0))
    checks.append(_direction("along the truth", along, error, noise, even, factor))
    for dims in ways:
        name = f"in the means over dimension{'s' * (len(dims) > 1)} {', '.join(map(str, dims))}"
        checks.append(_direction(name, partial(_of_means, dims), error, noise, noise, factor))
    return checks


def slicings(shape: torch.Size) -> Iterator[Dims]:
    """The dimensions that a slice spans: any one, all but any one, and an image's last two."""
    dims = tuple(dim for dim, size in enumerate(shape) if size > 1)
    ways = [
        *((dim,) for dim in dims),
        *(tuple(number for number in dims if number != dim) for dim in dims),
        dims[-2:],
    ]
    for way in dict.fromkeys(ways):
        if way != dims and math.prod(shape[dim] for dim in way) >= _SMALLEST_SLICE:
            yield way


def _concentration(squares: list[Tensor], dims: Dims, factor: float, small: float, least: float) -> Check:
    """The slice whose error stands out most from its own noise, and from that of the other slices."""
    own, size, floor, *runs = (square.mean(dims, keepdim=True).sqrt_() for square in squares)
    floor = torch.where(size <= small, floor.clamp(min=least), _SHARE * floor)
    variances = torch.stack(runs).square_()
    sound = variances.mean(0).sqrt_()
    ratios = (own / sound)[sound > 0]
    level = max(1.0, float(ratios.median())) if ratios.numel() else 1.0
    # Two estimates from n elements each differ by about 1 / sqrt(n).
    limit = min(factor, _SHARE * factor * level * (1 + 2 * math.sqrt(own.numel() / squares[0].numel())))
    if len(runs) >= _ENOUGH_RUNS:  # One shared rounding, as of a norm's scale, makes sound slices uneven too.
        others = (variances.sum(0) - variances).clamp_(min=0) / (len(runs) - 1)
        uneven = (variances / others)[(variances > (_SHARE * floor).square()) & (others > 0)]
        limit = max(limit, _MARGIN * math.sqrt(uneven.max()) if uneven.numel() else 0)
    allowed = floor.maximum(limit * sound)
    place = np.unravel_index(int((own / allowed).nan_to_num_(0, math.inf).argmax()), tuple(own.shape))
    where = ", ".join(":" if dim in dims else str(index) for dim, index in enumerate(place))
    seen, usual, most = (float(tensor[place]) for tensor in (own, sound, allowed))
    text = (
        f"the error is concentrated: it is {seen:.3g} in [{where}], where sound arithmetic gives {usual:.3g}"
    )
    return Check(share(seen, most), f"{text} and {most:.3g} is allowed")


def _direction(
    name: str, part: Callable[[Tensor], float], error: Tensor, noise: Noise, even: Noise, factor: float
) -> Check:
    """One directed part of the error. Rounded weights and constants give sound runs such a part too."""
    own, sound = part(error), typical([part(tensor) for tensor in noise.errors])
    allowed, scale = max(factor * sound, _SHARE * even.allowed(factor)), rms(noise.size) or 1.0
    text = f"the error is biased: relative L2 {name} is {own / scale:.3g}, where sound arithmetic gives"
    return Check(share(own, allowed), f"{text} {sound / scale:.3g} and {allowed / scale:.3g} is allowed")


def _along(truth: Tensor, error: Tensor) -> float:
    """The root mean square of the part of the error that only scales the truth."""
    length = float(torch.linalg.vector_norm(truth)) * math.sqrt(truth.numel())
    return abs(float(error.flatten() @ truth.flatten())) / length if length else 0.0


def _of_means(dims: Dims, error: Tensor) -> float:
    return rms(error.mean(dims))
