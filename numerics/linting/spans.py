"""What is known about a tensor's values without running the graph."""

import math
from typing import NamedTuple

from numerics._support.formats.floats import Format

MASKING = 1e4
"""From this magnitude on, a value swamps whatever ordinary data is added to it."""


class Span(NamedTuple):
    """The values that the author meant, before any dtype rounds them."""

    low: float
    high: float
    """`low` and `high` are the finite extremes."""
    unit: int = 0
    """For whole numbers, a power of two that divides them all. Otherwise 0."""
    distinct: int = 1
    """For whole numbers, how many different ones there are at most."""
    bits: int | None = None
    """For whole numbers that were seen, the most significant bits that any one needs."""
    partial: bool = False
    """Whether unknown data is mixed in, as when a mask is laid over scores."""
    loose: bool = False
    """Whether the extremes are only bounds, which no element need reach."""
    infinities: frozenset[float] = frozenset()
    magnitudes: tuple[float, ...] = ()
    """Evenly spaced quantiles of the nonzero magnitudes."""
    full_rows: frozenset[float] = frozenset()
    """In a mask, the extremes that fill a whole row."""

    @property
    def largest(self) -> float:
        return max(-self.low, self.high)

    @property
    def extreme(self) -> float:
        return self.low if -self.low > self.high else self.high

    @property
    def single(self) -> float | None:
        """The one value that every element has."""
        return self.low if self.low == self.high and not (self.partial or self.infinities) else None


def overflows(value: float, form: Format) -> bool:
    """Whether a finite value rounds to past the format's largest."""
    half_step = math.ldexp(1, math.frexp(form.max)[1] - 1 - form.precision)
    return abs(value) >= form.max + half_step


def vanishes(value: float, form: Format) -> bool:
    return 0 < abs(value) <= form.smallest / 2


def unit_of(value: float) -> int:
    """The largest power of two that divides a whole number, and 0 for a fraction."""
    if value != math.floor(value):
        return 0
    return int(value) & -int(value) or 2**62


def span_of_number(value: float) -> Span | None:
    if math.isnan(value):
        return None
    if math.isinf(value):
        return Span(0.0, 0.0, infinities=frozenset({value}))
    return Span(value, value, unit_of(value), magnitudes=(abs(value),) if value else ())
