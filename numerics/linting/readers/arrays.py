"""What the rules need to know of an array."""

import math

import numpy as np

from numerics._support.formats.quantised import largest_pair
from numerics.linting.spans import MASKING, Span, span_of_number, unit_of

_SAMPLE, _QUANTILES = 4096, 20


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
    rows = frozenset(number for number in (low, high) if is_mask and (array == number).all(-1).any())
    is_whole = unit_of(low) and unit_of(high) and max(-low, high) < 2**63 and not (sample % 1).any()
    unit, distinct, bits = _whole_numbers(values) if is_whole else (0, 1, None)
    return Span(low, high, unit, distinct, bits, False, False, infinities, magnitudes, rows)


def pairs_of_array(array: np.ndarray) -> dict[str, tuple[int, int]]:
    """For int8 weights, the largest sum of two neighbours down a column, and along a row of channels."""
    if array.dtype != np.int8 or array.ndim < 2 or not array.size:
        return {}
    wide = array.astype(np.int16)
    rows = np.moveaxis(wide, 1, -1).reshape(len(wide), -1)
    return {"pairs": (largest_pair(wide.swapaxes(-1, -2)), largest_pair(rows))}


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
