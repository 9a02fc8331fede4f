"""Rounding to a format, in one step."""

import torch
from torch import Tensor

from numerics._support.formats.floats import FORMATS, Format, format_of, name_of

EXPONENT_BITS = 0x7FF0_0000_0000_0000


def ulp(values: Tensor, form: Format) -> Tensor:
    """The spacing of `form` at each float64 value."""
    power = (values.view(torch.int64) & EXPONENT_BITS).view(torch.float64)
    return power.clamp_(form.smallest_normal, 2.0**1023).mul_(2 * form.roundoff)


def round_to(values: Tensor, name: str, mode: str = "nearest") -> Tensor:
    """Float64 values rounded to a format, and still float64.

    `mode` is `nearest` (ties to even), `nearest_away` or `truncate`. torch's own cast to a
    16-bit format goes through float32, and so rounds twice.
    """
    if name == "float64":
        return values
    if name == "float32" and mode == "nearest":
        return values.float().double()
    form = FORMATS[name]
    step = ulp(values, form)
    steps = values / step
    if mode == "nearest_away":
        steps += torch.full_like(steps, 0.5).copysign_(steps)
    rounded = (steps.round_() if mode == "nearest" else steps.trunc_()).mul_(step)
    return torch.where(rounded.abs() > form.max, rounded * torch.inf, rounded)


def narrow(values: Tensor, dtype: torch.dtype) -> Tensor:
    """A wide result as `dtype`, correctly rounded."""
    if values.dtype == torch.float64 and dtype in (torch.float16, torch.bfloat16):
        values = round_to(values, name_of(dtype))
    return values.to(dtype)


def roundoff(dtype: object) -> float:
    form = format_of(dtype)
    return form.roundoff if form else 0.0
