"""The distance between two tensors, in one pass over small reused buffers."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from numerics._errors import NumericsError, summarize
from numerics._formats import format_of
from numerics.backends.arrays import from_bits
from numerics.comparison.records import Element, Measurement
from numerics.simulation.rounding import EXPONENT_BITS

_CHUNK = 1 << 15
_SAFE = 2.0**-800, 2.0**800
"""Sums of squares in this range have neither overflowed nor lost digits to underflow."""


def as_tensor(value: Any) -> Tensor:
    """A tensor from a tensor, an array, or Python numbers, which are float64."""
    if isinstance(value, Tensor):
        return (value if value.layout == torch.strided else value.to_dense()).detach()
    try:
        array = np.asarray(value)
        return from_bits(array, array.dtype.name == "bfloat16")
    except (TypeError, ValueError) as error:
        raise NumericsError(
            f"a {type(value).__name__} cannot be compared ({summarize(error, 80)}). Pass tensors, arrays or numbers."
        ) from None


def real_parts(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """The two with real and imaginary parts side by side, if either is complex."""
    if not (actual.is_complex() or expected.is_complex()):
        return actual, expected

    def parts(each: Tensor) -> Tensor:
        return (
            torch.view_as_real(each.resolve_conj())
            if each.is_complex()
            else torch.stack([each, torch.zeros_like(each)], -1)
        )

    return parts(actual), parts(expected)


def measure(actual: Any, expected: Any) -> Measurement:
    """Cosine, relative L2, largest absolute and ULP error, and the worst element. It judges nothing.

    Sums are kept in float64. NaN matches NaN, and an infinity matches one of the same sign.
    """
    actual, expected = as_tensor(actual), as_tensor(expected)
    if actual.shape != expected.shape:
        raise NumericsError(
            f"the shapes differ: {list(actual.shape)} against an expected {list(expected.shape)}. "
            "Only tensors of one shape can be measured."
        )
    actual, expected = real_parts(actual, expected)
    totals = _Totals(actual, expected)
    for first, second in _chunks(actual, expected):
        totals.add(first, second)
    return totals.measurement()


def _chunks(first: Tensor, second: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching slices in row-major order, without copying a tensor that is not contiguous."""
    if first.is_contiguous() and second.is_contiguous():
        first, second = first.view(-1), second.view(-1)
    if not first.numel():
        return
    row = first.numel() // len(first)
    if row > _CHUNK:
        for index in range(len(first)):
            yield from _chunks(first[index], second[index])
    else:
        yield from zip(first.split(_CHUNK // row), second.split(_CHUNK // row), strict=True)


class _Totals:
    def __init__(self, actual: Tensor, expected: Tensor) -> None:
        self.actual, self.expected = actual, expected
        self.form = format_of(actual.dtype)
        self.integers = self.form is None and format_of(expected.dtype) is None
        size = min(actual.numel(), _CHUNK)
        self.arrays = np.empty((3, size))
        self.buffers = torch.from_numpy(self.arrays).unbind()
        self.sums: list[tuple[float, float, float, float, float]] = []
        """For each chunk, a scale and then a.a, e.e, d.d and a.e in units of its square."""
        self.offset = self.mismatches = 0
        self.worst = -1.0, 0
        self.first_mismatch: int | None = None
        self.max_ulp = 0.0

    def add(self, first: Tensor, second: Tensor) -> None:
        count = first.numel()
        a, e, d = self.arrays[:, :count]
        for buffer, source in zip(self.buffers, (first, second), strict=False):
            whole = buffer.shape == source.shape
            (buffer if whole else buffer[:count].view(source.shape)).copy_(source)
        with np.errstate(all="ignore"):
            np.subtract(a, e, out=d)
            if self.integers:  # Above 2**53, float64 cannot tell neighbours apart.
                d[(first.cpu().numpy() != second.cpu().numpy()).reshape(-1) & (d == 0)] = 1
            sums = 1.0, a @ a, e @ e, d @ d, a @ e
            if not (_SAFE[0] < sums[1] < _SAFE[1] and _SAFE[0] < sums[2] < _SAFE[1]):
                sums = self._carefully(a, e, d)
            self.sums.append(sums)
            place = int(np.abs(d, out=d).argmax())
            if d[place] > self.worst[0]:
                self.worst = float(d[place]), self.offset + place
            if d[place]:
                self.max_ulp = max(self.max_ulp, self._ulps(e, d, place))
        self.offset += count

    def _ulps(self, e: np.ndarray, d: np.ndarray, place: int) -> float:
        if self.form is None:
            return float(d[place])
        np.bitwise_and(e.view(np.int64), EXPONENT_BITS, out=e.view(np.int64))
        if e.min() < self.form.smallest_normal:
            np.maximum(e, self.form.smallest_normal, out=e)
        return float(np.divide(d, e, out=d).max()) / (2 * self.form.roundoff)

    def _carefully(
        self, a: np.ndarray, e: np.ndarray, d: np.ndarray
    ) -> tuple[float, float, float, float, float]:
        """For a chunk with NaN, inf, or values whose squares leave the range of float64."""
        odd = ~(np.isfinite(a) & np.isfinite(e))
        differing = odd & (a != e) & ~(np.isnan(a) & np.isnan(e))
        if self.first_mismatch is None and differing.any():
            self.first_mismatch = self.offset + int(differing.argmax())
        self.mismatches += int(differing.sum())
        a[odd] = e[odd] = d[odd] = 0
        scale = float(max(np.abs(a).max(), np.abs(e).max()))
        if not scale:
            return 0.0, 0.0, 0.0, 0.0, 0.0
        x, y = a / scale, e / scale
        z = np.where(np.isfinite(d), d / scale, x - y)
        return scale, x @ x, y @ y, z @ z, x @ y

    def measurement(self) -> Measurement:
        top = max((row[0] for row in self.sums), default=0.0) or 1.0
        aa, ee, dd, ae = (math.fsum(row[i] * (row[0] / top) ** 2 for row in self.sums) for i in (1, 2, 3, 4))
        relative = math.sqrt(dd) / math.sqrt(ee) if ee else math.inf if dd else 0.0
        cosine = max(-1.0, min(1.0, ae / math.sqrt(aa) / math.sqrt(ee))) if aa and ee else 0.0
        cosine = cosine if dd else 1.0
        count = self.actual.numel()
        if self.first_mismatch is not None:
            worst = self._element(self.first_mismatch)
            return Measurement(
                math.nan, math.inf, math.inf, math.inf, worst, count, self.mismatches, relative
            )
        element = self._element(self.worst[1]) if count else None
        return Measurement(
            cosine, relative, max(self.worst[0], 0.0), self.max_ulp, element, count, 0, relative
        )

    def _element(self, offset: int) -> Element:
        return element_at(self.actual, self.expected, offset)


def element_at(actual: Tensor, expected: Tensor, offset: int) -> Element:
    index = tuple(map(int, np.unravel_index(offset, tuple(actual.shape))))
    return Element(index, actual[index].item(), expected[index].item())
