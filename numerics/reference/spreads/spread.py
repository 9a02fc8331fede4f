"""The record that every error model fills in, and the model of a plain sum."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from numerics._support.tensors import is_inexact, results_of
from numerics._support.torch_internals import with_arguments
from numerics.model.program.state import default_dtype
from numerics.reference.calls import NamedCall
from numerics.reference.special import accurate

Amount = Tensor | float

_LONGEST_RUN = 256
"""A well-ordered sum adds at most this many terms one after another."""
LANES = 8
"""A vectorised sum is shared among at least this many partial sums."""


@dataclass(frozen=True)
class Spread:
    """How far a sound kernel may stray from one exact result, element by element."""

    worst: Amount = 0.0
    """The bound, in roundoffs of the accumulator."""
    typical: Amount = 0.0
    """The standard deviation of a well-ordered kernel's error, in the same unit."""
    inner: Amount = 0.0
    """The size of values that a kernel may round to the output's dtype on its way."""
    products: Amount = 0.0
    """What a relative error in the factors is multiplied by. TF32 makes such an error."""

    def __add__(self, other: "Spread") -> "Spread":
        return Spread(
            _joined(self.worst, other.worst),
            _joined(self.typical, other.typical, lambda first, second: (first**2 + second**2) ** 0.5),
            _joined(self.inner, other.inner),
            _joined(self.products, other.products),
        )

    def __mul__(self, gain: Amount) -> "Spread":
        return Spread(self.worst * gain, self.typical * gain, self.inner * gain, self.products * gain)


def _joined(first: Amount, second: Amount, join: Callable[[Any, Any], Amount] = operator.add) -> Amount:
    """Most amounts are plain zeros, which need no pass over a tensor."""
    if isinstance(first, float) and not first:
        return second
    return first if isinstance(second, float) and not second else join(first, second)


def rounded(magnitude: Amount) -> Spread:
    """One rounding, in the accumulator's format, of a value of this size."""
    return Spread(magnitude, 0.5 * magnitude)


def summed(
    terms: Amount, magnitude: Amount, value: Amount, run: int = _LONGEST_RUN, block: int = 1
) -> Spread:
    """A sum of `terms` terms whose absolute values add up to `magnitude`, added `block` at a time.

    Each addition errs by a share of its partial sum. Partial sums are about as large as the
    result, or as the root of the summed squares where signs cancel.
    """
    count = torch.as_tensor(terms, dtype=torch.float64).clamp(min=1)
    dtype = value.dtype if isinstance(value, Tensor) else torch.float64
    partial = torch.hypot(magnitude * (2 / count).sqrt(), torch.as_tensor(abs(value), dtype=dtype))
    additions = (count / block).ceil() if block > 1 else count
    return Spread(additions.sqrt() * magnitude, 0.3 * additions.clamp(max=run).sqrt() * partial)


def drift_of_equal_terms(terms: float, mean: Tensor, deviation: Tensor) -> Spread:
    """What a mean loses where its terms differ by less than a float32 partial sum can show.

    Each addition then rounds the same way, so a run of n errs by n / 8 roundoffs and not by its root.
    """
    run = min(terms / LANES, _LONGEST_RUN)
    return Spread(typical=run / 8 * mean * (deviation < run * 2.0**-24 * mean))


@dataclass(frozen=True)
class WideCall(NamedCall):
    """An op on float64 inputs, with its exact results."""

    results: tuple[Any, ...]
    dtype: torch.dtype
    """The dtype of the result that it stands in for."""
    block: int = 1
    """How many products its accumulator takes in for each rounding."""

    def again(self, /, **changes: Any) -> tuple[Any, ...]:
        """The results with some arguments changed."""
        args, kwargs = with_arguments(self.op, self.args, self.kwargs, **changes)
        with default_dtype(torch.float64):
            result = accurate(self.op)(*args, **kwargs)
        return results_of(result)

    def terms_per_result(self) -> float:
        return max(self.first.numel() / max(self.results[0].numel(), 1), 1)


Model = Callable[[WideCall], list[Spread]]
"""Gives a spread for each result. A result beyond the list is allowed the rounding of a short sum."""


def size_of(values: Tensor) -> Tensor:
    """Absolute values, with 0 where they are not finite: an infinity widens nobody's tolerance."""
    return (values if is_inexact(values) else values.double()).abs().nan_to_num_(0.0, 0.0, 0.0)


def rms(values: Tensor) -> float:
    sizes = size_of(values)
    top = float(sizes.max()) if sizes.numel() else 0.0
    return top * float(torch.linalg.vector_norm(sizes / top)) / math.sqrt(sizes.numel()) if top else 0.0
