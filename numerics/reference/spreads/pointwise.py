"""Pointwise ops: the function's own error, and its conditioning."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from numerics._support.formats.rounding import roundoff
from numerics._support.tensors import is_inexact
from numerics.policy.ops import families
from numerics.reference.spreads.spread import Spread, WideCall, rounded, size_of

_STEP = 2.0**-30
_CORRECTLY_ROUNDED = families(
    "add sub subtract rsub mul multiply div neg negative abs absolute square outer floor_divide"
)
_REMAINDERS = frozenset(("fmod", "remainder", "frac"))
_STAIRS = frozenset(("round", "fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine"))
_PRODUCT_AND_ADDEND = frozenset(("addcdiv", "addcmul", "addr"))
"""As in a matmul, the product may be rounded before it is added."""
_GATED = frozenset(("gelu", "silu", "mish", "hardswish"))
"""x times a factor between 0 and 1, where the factor is only good to an absolute error."""
_SATURATING = families(
    "sigmoid special_expit hardsigmoid softplus log_sigmoid log_sigmoid_forward elu celu selu special_ndtr"
)
"""Functions that runtimes approximate to an absolute error in their tails."""
_TAIL = 0.25
"""The typical absolute error of a rational approximation of sigmoid, in roundoffs."""
_TAIL_SHARE = 2.0**12
"""In roundoffs of the sigmoid itself. At the default factor, more would reach the float32 gate."""


def pointwise(call: WideCall) -> list[Spread]:
    spread = _function_error(call)
    return [replace(spread, inner=spread.inner + _operand_rounding(call))]


def _function_error(call: WideCall) -> Spread:
    name, size = call.name, size_of(call.results[0])
    if name in _STAIRS or call.given.get("rounding_mode") == "trunc":
        return rounded(size) + _slip(call)
    if name in _CORRECTLY_ROUNDED:
        if call.given.get("alpha", 1) == 1:
            return Spread()
        product = size_of(
            torch.as_tensor(call.given["self" if name == "rsub" else "other"]) * call.given["alpha"]
        )
        return Spread(inner=product)
    if name in _REMAINDERS:
        return rounded(size_of(torch.as_tensor(call.first, dtype=torch.float64)))
    spread = rounded(_conditioning(call)) + Spread(size, size)
    if "_polynomial_" in name:
        return spread + _recurrence(call)
    if name in _PRODUCT_AND_ADDEND:
        return spread + Spread(inner=size_of(call.first * call.given.get("beta", 1)))
    if name in ("sigmoid", "special_expit", "silu") and call.first.is_floating_point():
        tail = (_TAIL_SHARE * size_of(call.first.sigmoid())).clamp_(max=_TAIL)
        spread += Spread(typical=tail * size_of(call.first) if name == "silu" else tail)
    if name in _GATED:
        return spread + (rounded if name in ("gelu", "hardswish") else Spread)(size_of(call.first))
    return spread + Spread(worst=1.0) if name in _SATURATING else spread


def _slip(call: WideCall) -> Spread:
    """A quotient that is rounded before it is cut may land on the next stair. An exact one may not."""
    values = call.first
    if not is_inexact(values):
        return Spread()

    def jump(change: float) -> Tensor:
        key = next(iter(call.given))
        up, down = (call.again(**{key: values * (1 + number)})[0] for number in (change, -change))
        return size_of(up - down)

    unit = min(roundoff(call.dtype), roundoff(torch.float32))
    return rounded(jump(2 * unit) * (jump(2.0**-51) == 0) / unit)


def _recurrence(call: WideCall) -> Spread:
    """Each of a polynomial's n steps errs by a share of the two before it, which may cancel."""
    degree = call.given["n"]
    before = sum(size_of(call.again(n=degree - step)[0]) for step in (1, 2))
    return rounded(before * size_of(torch.as_tensor(degree)))


def _conditioning(call: WideCall) -> Tensor:
    """The sum over inputs of |x * df/dx|."""
    exact = call.results[0]
    total = torch.zeros(exact.shape, dtype=torch.float64)
    for key, value in call.given.items():
        if is_inexact(value):
            total += size_of(call.again(**{key: value * (1 - _STEP)})[0] - exact)
    return total / _STEP


def _operand_rounding(call: WideCall) -> Tensor | float:
    """Kernels may round a scalar or an integer operand to the result's dtype before they use it."""
    if not call.dtype.is_floating_point or call.dtype == torch.float64:
        return 0.0
    changes = {
        key: new for key, value in call.given.items() if (new := _narrowed(value, call.dtype)) is not None
    }
    if not changes:
        return 0.0
    return size_of(call.again(**changes)[0] - call.results[0]) / roundoff(call.dtype)


def _narrowed(value: Any, dtype: torch.dtype) -> Any:
    """The operand as `dtype` holds it. None where that is no change, or no mere rounding."""
    is_operand = (
        isinstance(value, Tensor) and not value.is_complex() and (not value.ndim or not is_inexact(value))
    )
    if not is_operand and type(value) not in (int, float):
        return None
    exact = torch.as_tensor(value, dtype=torch.float64)
    held = exact.to(dtype).double()
    held = torch.where((held - exact).abs() <= exact.abs() * roundoff(dtype), held, exact)
    if not bool(((held - exact).abs() > 0).any()):
        return None
    return held if is_operand else type(value)(held.item())


def ranges(call: WideCall) -> list[Spread]:
    """start + i * step errs by a share of the largest term, which may cancel in the middle."""
    sizes = size_of(call.results[0])
    if not sizes.numel():
        return [Spread()]
    if call.name == "logspace":
        reach = max(abs(float(call.given[key])) for key in ("start", "end")) + 1
        scale = sizes * reach * max(abs(float(torch.tensor(call.given["base"]).abs().log())), 1)
        return [rounded(scale) + Spread(inner=scale)]
    if call.name in ("arange", "range"):
        start = float(sizes[0])
        return [rounded(sizes + start) + Spread(inner=torch.minimum(sizes, torch.tensor(start)))]
    return [rounded(float(sizes.max())) + Spread(inner=float(sizes.max()))]
