"""What is known about a tensor's values without running the graph."""

import math
from dataclasses import dataclass

import numpy as np

from numerics._formats import Format

MASKING = 1e4
"""From this magnitude on, a value swamps whatever ordinary data is added to it."""
_SAMPLE, _QUANTILES = 4096, 20


@dataclass(frozen=True, slots=True)
class Span:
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


def span_of_array(array: np.ndarray) -> Span | None:
    if array.dtype.kind in "cOSU" or not array.size:
        return None
    if array.size == 1:
        return span_of_number(float(array.reshape(())[()]))
    if array.dtype.kind not in "iu" and array.dtype not in (np.float32, np.float64):
        array = array.astype(np.uint8 if array.dtype.kind == "b" else np.float32)
    values, infinities = array.reshape(-1), frozenset[float]()
    low, high = float(values.min()), float(values.max())
    if not (math.isfinite(low) and math.isfinite(high)):
        infinities = frozenset(map(float, np.unique(values[np.isinf(values)])))
        values = values[np.isfinite(values)]
        if not values.size:
            return Span(0.0, 0.0, infinities=infinities) if infinities else None
        low, high = float(values.min()), float(values.max())
    sample = np.abs(values[:: values.size // _SAMPLE | 1].astype(np.float64))
    sample = np.sort(sample[sample > 0])
    magnitudes = tuple(sample[:: max(sample.size // _QUANTILES, 1)].tolist())
    is_mask = array.ndim > 1 and low < high and ((low, high) == (0, 1) or low <= -MASKING)
    rows = frozenset(each for each in (low, high) if is_mask and (array == each).all(-1).any())
    is_whole = unit_of(low) and unit_of(high) and max(-low, high) < 2**63 and not (sample % 1).any()
    unit, distinct, bits = _whole_numbers(values) if is_whole else (0, 1, None)
    return Span(low, high, unit, distinct, bits, False, False, infinities, magnitudes, rows)


def _whole_numbers(values: np.ndarray) -> tuple[int, int, int | None]:
    if values.dtype.itemsize == 1:  # Masks and quantized weights: large, and exact in any float.
        return 1, int(values.max()) - int(values.min()) + 1, None
    different = np.unique(values)
    if (different % 1).any():
        return 0, 1, None
    whole = np.abs(different[different != 0].astype(np.int64))
    if not whole.size:
        return unit_of(0), 1, 0
    units = whole & -whole
    return abs(int(units.min())), different.size, int((whole // units).max()).bit_length()
