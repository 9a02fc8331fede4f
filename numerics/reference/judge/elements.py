"""Holding each element of one result against its own allowed error."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from numerics._support.formats.floats import format_of
from numerics.reference.judge.measure import element_at, real_parts
from numerics.reference.judge.records import Element


@dataclass(frozen=True)
class Excess:
    """The element that uses most of its tolerance."""

    used: float
    over: int = 0
    elements: int = 0
    worst: Element | None = None
    error: float = 0.0
    allowed: float = 0.0
    flaw: str | None = None
    """What is wrong with the result as a whole, though no element is over its limit."""

    def __str__(self) -> str:
        if self.flaw:
            return self.flaw
        times = f" ({self.used:.3g}x the limit)" if math.isfinite(self.used) else ""
        return (
            f"{self.over:,} of {self.elements:,} elements over the limit; worst at {self.worst}: "
            f"observed error {self.error:.3g}, allowed {self.allowed:.3g}{times}"
        )


def excess(actual: Tensor, exact: Tensor, allowed: Tensor, may_overflow: bool = False) -> Excess:
    """With `may_overflow`, an infinity is right where the exact value is beyond the dtype's range."""
    if not actual.numel():
        return Excess(0.0)
    form = format_of(actual.dtype)
    allowed = allowed.expand(actual.shape)
    if actual.is_complex() or exact.is_complex():
        allowed = allowed.unsqueeze(-1).expand(*actual.shape, 2)
    actual, exact = real_parts(actual, exact)
    got, wanted = actual.double(), exact.double()
    if form is None and format_of(exact.dtype) is None:
        same = actual.long() == exact.long()
        error = (got - wanted).abs().clamp_(min=1)
    else:
        same = (got == wanted) | (got.isnan() & wanted.isnan())
        error = (got - wanted).abs().nan_to_num_(math.inf, math.inf)
    if form and may_overflow:
        same |= got.isinf() & (got.sign() * wanted + allowed >= form.max)
    used = torch.where(same, 0.0, error / allowed).nan_to_num_(math.inf, math.inf).reshape(-1)
    place = int(used.argmax())
    worst = element_at(actual, exact, place)
    at, over = worst.index, int((used > 1).sum())
    return Excess(float(used[place]), over, len(used), worst, float(error[at]), float(allowed[at]))
