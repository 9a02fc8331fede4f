"""Holding the size of an error against that of sound arithmetic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from numerics.reference.judge.limits import Check, share
from numerics.reference.spreads.spread import rms


def typical(figures: Sequence[float]) -> float:
    """One figure for the baseline's and each draw's: the first, or the others' root mean square if larger."""
    return max(figures[0], rms(torch.tensor(figures[1:], dtype=torch.float64)))


@dataclass(frozen=True)
class Noise:
    """What sound arithmetic does to some elements of an output."""

    size: Tensor
    """Of the truth."""
    floor: Tensor
    """An error that is allowed however exact the sound runs are."""
    errors: Sequence[Tensor]
    """The baseline's and then each draw's, with their signs."""
    without_sums: Tensor | None = None
    """The baseline's error with wide sums, where `errors` hold 16-bit ones."""

    @cached_property
    def level(self) -> float:
        return typical([rms(error) for error in self.errors])

    def allowed(self, factor: float) -> float:
        """The limit on an error's root mean square."""
        return max(factor * self.level, rms(self.floor))

    def to_nearest(self) -> "Noise":
        """Without the variance that draws add by rounding at random, which is up to half of theirs."""
        baseline, *draws = self.errors
        gain = max(math.sqrt(0.5), rms(baseline) / self.level) if self.level else 1.0
        return replace(self, errors=[baseline, *(gain * draw for draw in draws)])

    def overall(self, error: Tensor, factor: float) -> Check:
        own, allowed, scale = rms(error), self.allowed(factor), rms(self.size) or 1.0
        text = f"relative L2 is {own / scale:.3g}, where sound arithmetic gives {self.level / scale:.3g}"
        return Check(share(own, allowed), f"{text} and {allowed / scale:.3g} is allowed")

    def peak(self, error: Tensor, factor: float) -> Check:
        """The worst element, since a few wrong ones hide in the L2 norm of many right ones."""
        peaks = self.floor + 2 * factor * max(float(tensor.abs().max()) for tensor in self.errors)
        place = (error.abs() / peaks).nan_to_num_(0, math.inf).argmax()
        seen, peak = abs(float(error.flatten()[place])), float(peaks.flatten()[place])
        return Check(share(seen, peak), f"an element is off by {seen:.3g}, where {peak:.3g} is allowed")
