"""The distance between two tensors, in one pass over small reused buffers."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from numerics._support.arrays import from_bits
from numerics._support.errors import NumericsError, summarize
from numerics._support.formats.floats import format_of
from numerics._support.formats.rounding import EXPONENT_BITS
from numerics.reference.judge.records import Element, Measurement

_CHUNK = 1 << 15
"""So that the buffers stay in a core's own cache. Float32 ones hold twice as many elements."""
_LINE = 64
_LARGE = 1 << 22
"""From this many elements, two float32 tensors are measured without being widened."""
_SAFE_IN_FLOAT32 = 2.0**-80, 2.0**120
_EXPONENT_BITS_32 = 0x7F80_0000
_BITS = {4: np.int32, 8: np.int64}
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
            f"a {type(value).__name__} cannot be compared ({summarize(error, 80)}). "
            "Pass tensors, arrays or numbers."
        ) from None


def real_parts(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """The two with real and imaginary parts side by side, if either is complex."""
    if not (actual.is_complex() or expected.is_complex()):
        return actual, expected

    def parts(tensor: Tensor) -> Tensor:
        if tensor.is_complex():
            return torch.view_as_real(tensor.resolve_conj())
        return torch.stack([tensor, torch.zeros_like(tensor)], -1)

    return parts(actual), parts(expected)


def measure(actual: Any, expected: Any) -> Measurement:
    """Cosine, relative L2, largest absolute and ULP error, and the worst element. It judges nothing.

    NaN matches NaN, and an infinity matches one of the same sign. Sums are kept in float64; for two
    float32 tensors of 4M elements or more, each block of 64K is first summed in float32, which leaves
    `relative_l2` and `1 - cosine` good to about five digits.
    """
    actual, expected = as_tensor(actual), as_tensor(expected)
    if actual.shape != expected.shape:
        raise NumericsError(
            f"the shapes differ: {list(actual.shape)} against an expected {list(expected.shape)}. "
            "Only tensors of one shape can be measured."
        )
    actual, expected = real_parts(actual, expected)
    totals = _Totals(actual, expected)
    with np.errstate(all="ignore"):
        totals.add(actual, expected)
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


def _buffers(count: int, size: int, dtype: type) -> np.ndarray:
    """Rows that each start a line of the cache, since a vector store across two lines costs double."""
    width = size * np.dtype(dtype).itemsize
    step = -(-width // _LINE) * _LINE
    raw = np.empty(count * step + _LINE, np.uint8)
    start = -raw.ctypes.data % _LINE
    return (
        raw[start : start + count * step]
        .view(dtype)
        .reshape(count, step // np.dtype(dtype).itemsize)[:, :size]
    )


class _Totals:
    def __init__(self, actual: Tensor, expected: Tensor) -> None:
        self.actual, self.expected = actual, expected
        self.form = format_of(actual.dtype)
        self.integers = self.form is None and format_of(expected.dtype) is None
        size = min(actual.numel(), _CHUNK)
        self.arrays = _buffers(3, size, np.float64)
        self.buffers = [torch.from_numpy(array) for array in self.arrays]
        both = actual, expected
        self.narrow = actual.numel() >= _LARGE and all(
            tensor.dtype == torch.float32 and tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg()
            for tensor in both
        )
        self.sums: list[tuple[float, float, float, float, float]] = []
        """For each chunk, a scale and then a.a, e.e, d.d and a.e in units of its square."""
        self.offset = self.mismatches = 0
        self.worst = -1.0, 0
        self.first_mismatch: int | None = None
        self.max_ulp = 0.0

    def add(self, first: Tensor, second: Tensor) -> None:
        for both in self._add_rows(first.view(-1), second.view(-1)) if self.narrow else [(first, second)]:
            for chunk in _chunks(*both):
                self._add_wide(*chunk)
                self.offset += chunk[0].numel()

    def _add_rows(self, first: Tensor, second: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Add whole blocks in float32, and give, each in its turn, those that must be widened."""
        size = 2 * _CHUNK
        end, (d, powers) = len(first) // size * size, _buffers(2, size, np.float32)
        for a, e in zip(*(tensor[:end].numpy().reshape(-1, size) for tensor in (first, second)), strict=True):
            if self._add_narrow(a, e, d, powers):
                self.offset += size
            else:
                yield first[self.offset : self.offset + size], second[self.offset : self.offset + size]
        yield first[end:], second[end:]

    def _add_narrow(self, a: np.ndarray, e: np.ndarray, d: np.ndarray, powers: np.ndarray) -> bool:
        """False, with nothing added, where float32 has too little range or cancels."""
        np.subtract(a, e, out=d)
        de, dd, ee = float(d.dot(e)), float(d.dot(d)), float(e.dot(e))
        low, high = _SAFE_IN_FLOAT32
        if not (low < ee < high and (low < dd < ee / 4 or (dd == 0 and not d.any()))):
            return False
        self.sums.append((1.0, ee + 2 * de + dd, ee, dd, ee + de))
        np.bitwise_and(e.view(np.int32), _EXPONENT_BITS_32, out=powers.view(np.int32))
        self._track(d, powers)
        return True

    def _add_wide(self, first: Tensor, second: Tensor) -> None:
        count = first.numel()
        a, e, d = self.arrays[:, :count]
        x, y, z = (
            self.buffers if count == self.arrays.shape[1] else (tensor[:count] for tensor in self.buffers)
        )
        for buffer, source in ((x, first), (y, second)):
            (buffer if source.ndim == 1 else buffer.view(source.shape)).copy_(source)
        np.subtract(a, e, out=d)
        if self.integers:  # Above 2**53, float64 cannot tell neighbours apart.
            d[(first.cpu().numpy() != second.cpu().numpy()).reshape(-1) & (d == 0)] = 1
        # NumPy's BLAS would start threads of its own beside torch's.
        sums = 1.0, x.dot(x).item(), y.dot(y).item(), z.dot(z).item(), x.dot(y).item()
        if not (_SAFE[0] < sums[1] < _SAFE[1] and _SAFE[0] < sums[2] < _SAFE[1]):
            sums = self._carefully(a, e, d)
        self.sums.append(sums)
        np.bitwise_and(e.view(np.int64), EXPONENT_BITS, out=e.view(np.int64))
        self._track(d, e)

    def _track(self, errors: np.ndarray, powers: np.ndarray) -> None:
        """Keep the largest error, and the largest in ULP. `powers` is each expected value's power of two."""
        # Positive floats order as their bits do, and integers are faster to search.
        bits = np.abs(errors, out=errors).view(_BITS[errors.itemsize])
        place = int(bits.argmax())
        largest = float(errors[place])
        if largest > self.worst[0]:
            self.worst = largest, self.offset + place
        if self.form is None or not largest:
            self.max_ulp = max(self.max_ulp, largest)
            return
        # Subtracting exponents divides by a power of two, unless either number is subnormal.
        shifted = powers.view(bits.dtype)
        place = int(np.subtract(bits, shifted, out=shifted).argmax())
        error, power = errors.item(place), float((bits[place] - shifted[place]).view(errors.dtype))
        if min(error, power) < self.form.smallest_normal:
            np.subtract(bits, shifted, out=shifted)
            error, power = float((errors / np.maximum(powers, self.form.smallest_normal)).max()), 1.0
        self.max_ulp = max(self.max_ulp, error / power / (2 * self.form.roundoff))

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
