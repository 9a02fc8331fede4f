"""Giving an input the dtype that is asked for, where that keeps its meaning."""

import torch
from torch import Tensor

from numerics._support.errors import TargetError
from numerics._support.formats.floats import name_of


def converted(value: Tensor, dtype: torch.dtype, what: str, taker: str = "the model") -> Tensor:
    """`value` in `dtype`. Floats may be rounded to other floats; any other change of a value is refused."""
    if value.dtype == dtype:
        return value
    problem = f"{what} is {name_of(value.dtype)}, and {taker} takes {name_of(dtype)}"
    if value.is_complex() and not dtype.is_complex:
        raise TargetError(f"{problem}, which has no imaginary part. Give real values.")
    result = value.to(dtype)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    before, after = value.to(wide), result.to(wide)
    if (value.is_floating_point() or value.is_complex()) and (dtype.is_floating_point or dtype.is_complex):
        lost = before.isfinite() & ~after.isfinite()
    else:
        lost = before != after
    if lost.any():
        first = value.reshape(-1)[int(lost.reshape(-1).byte().argmax())].item()
        raise TargetError(f"{problem}, which cannot hold its value {first}. Correct the values.")
    return result
