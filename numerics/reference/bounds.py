"""The error that one op is allowed, element by element."""

import torch
from torch import Tensor

from numerics._support.formats.floats import FORMATS, Format, format_of
from numerics._support.formats.rounding import narrow, roundoff, ulp
from numerics.policy.lookup import Tolerance
from numerics.policy.ops import EXACT_CLASSES
from numerics.reference.spreads.spread import Spread, size_of

_TF32_ERROR = 4 * FORMATS["tf32"].roundoff
"""Two factors, each of which may be truncated."""


def accumulator_roundoff(tolerance: Tolerance, dtype: torch.dtype) -> float:
    """Where no rule names an accumulator, kernels compute in float32 or wider."""
    return roundoff(tolerance.accumulate.value or ("float64" if roundoff(dtype) < 2.0**-24 else "float32"))


def underflow(form: Format) -> float:
    """The error of a result near zero. Runtimes flush subnormals, except those of float16."""
    return form.smallest if form.min_exponent > -126 else form.smallest_normal


def allowance(exact: Tensor, dtype: torch.dtype, tolerance: Tolerance, spread: Spread) -> Tensor:
    """The absolute error allowed in a result of `dtype` whose float64 value is `exact`."""
    size, form = size_of(exact).double(), format_of(dtype)
    if tolerance.kind == "override":
        steps = ulp(size, form) if form else 1.0
        return _one_rounding(exact, dtype).maximum(
            tolerance.atol + tolerance.rtol * size + tolerance.ulp * steps
        )
    if form is None:
        return torch.zeros_like(size)
    if tolerance.kind == "unclassified" or (
        tolerance.op_class in EXACT_CLASSES and not tolerance.output_factor
    ):
        return _one_rounding(exact, dtype)
    allowed = tolerance.output_factor * form.roundoff * (size + spread.inner)
    allowed = allowed + tolerance.sum_factor * accumulator_roundoff(tolerance, dtype) * spread.worst
    if tolerance.tf32:
        allowed = allowed + _TF32_ERROR * spread.products
    return size_of(allowed).maximum(_one_rounding(exact, dtype)) + underflow(form)


def _one_rounding(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """The error of rounding to nearest, directly or through float32 as torch does."""
    if format_of(dtype) is None:
        return torch.zeros(exact.shape, dtype=torch.float64)
    direct, stepwise = (
        size_of(tensor.to(exact.dtype) - exact) for tensor in (narrow(exact, dtype), exact.to(dtype))
    )
    return direct.maximum(stepwise).double()
