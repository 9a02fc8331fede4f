"""Arithmetic, comparisons and activations, element by element."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from numerics.onnx.ops.refusals import choose
from numerics.onnx.ops.registry import OPS, NodeCall, op, ops

_SAME_NAME = (
    "Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor Greater IsNaN Less Log Log1p Mul "
    "Neg Reciprocal Relu Round Sigmoid Sin Sinh Sqrt Sub Tan Tanh Where"
)
ops({name: getattr(torch, name.lower()) for name in _SAME_NAME.split()})
ops({name: getattr(torch, f"logical_{name.lower()}") for name in ("And", "Or", "Xor", "Not")})
ops({f"Bitwise{name}": getattr(torch, f"bitwise_{name.lower()}") for name in ("And", "Or", "Xor", "Not")})
ops(
    {
        "Equal": torch.eq,
        "GreaterOrEqual": torch.ge,
        "LessOrEqual": torch.le,
        "Erf": lambda x: torch.erf(x) if x.is_floating_point() else torch.erf(x).to(x.dtype),
        "Sign": lambda x: torch.where(x.isnan(), x, x.sign()) if x.is_floating_point() else x.sign(),
        "Div": lambda x, y: x / y if x.is_floating_point() else torch.div(x, y, rounding_mode="trunc"),
        "Mod": lambda x, y, fmod=0: torch.fmod(x, y) if fmod else torch.remainder(x, y),
        "BitShift": lambda x, y, direction: x << y if direction == "LEFT" else x >> y,
        "Sum": lambda *terms: functools.reduce(torch.add, terms),
        "Mean": lambda *terms: functools.reduce(torch.add, terms) / len(terms),
        "Max": lambda *terms: functools.reduce(torch.maximum, terms),
        "Min": lambda *terms: functools.reduce(torch.minimum, terms),
        "IsInf": lambda x, detect_negative=1, detect_positive=1: (
            (x.isposinf() & bool(detect_positive)) | (x.isneginf() & bool(detect_negative))
        ),
        "Celu": lambda x, alpha=1.0: functional.celu(x, alpha),
        "Elu": lambda x, alpha=1.0: functional.elu(x, alpha),
        "Selu": lambda x, alpha=1.6732631921768188, gamma=1.0507010221481323: torch.ops.aten.elu(
            x, alpha, gamma
        ),
        "Gelu": lambda x, approximate="none": functional.gelu(
            x, approximate=choose("approximate", approximate, {"none": "none", "tanh": "tanh"})
        ),
        "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (x * alpha + beta).clamp(0, 1),
        "HardSwish": lambda x: functional.hardswish(x),
        "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
        "Mish": lambda x: functional.mish(x),
        "PRelu": lambda x, slope: x.clamp(min=0) + x.clamp(max=0) * slope,
        "Softplus": lambda x: functional.softplus(x, threshold=40),
        "Softsign": lambda x: x / (x.abs() + 1),
        "Swish": lambda x, alpha=1.0: functional.silu(x) if alpha == 1 else x * torch.sigmoid(x * alpha),
        "ThresholdedRelu": lambda x, alpha=1.0: functional.threshold(x, alpha, 0),
        "Shrink": lambda x, bias=0.0, lambd=0.5: torch.where(
            x < -lambd, x + bias, torch.where(x > lambd, x - bias, 0)
        ).to(x.dtype),
    }
)


@op("Pow")
def _pow(x: Tensor, y: Tensor, *, at: NodeCall) -> Tensor:
    if y.is_floating_point() and not x.is_floating_point():  # float32 does not hold every integer.
        return torch.pow(x.double(), y.double()).to(x.dtype)
    exponent = at.number(1, y) if x.is_floating_point() and y.ndim <= x.ndim else y
    result = torch.pow(x, exponent)
    return result if result.dtype == x.dtype else result.to(x.dtype)


@op("Clip")
def _clip(x: Tensor, min: Any = None, max: Any = None, *, at: NodeCall) -> Tensor:
    if min is None and max is None:
        return x
    numbers = at.number(1, min), at.number(2, max)
    if any(isinstance(number, Tensor) for number in numbers):
        return torch.clamp(x, min, max)
    # Old exporters write float32's largest value for no bound, which torch refuses to narrow.
    top = torch.finfo(x.dtype).max if x.is_floating_point() else torch.inf
    return torch.clamp(
        x, *(number * torch.inf if number and abs(number) > top else number for number in numbers)
    )


_NAMED = "Relu Tanh Sigmoid LeakyRelu ThresholdedRelu HardSigmoid HardSwish Elu Selu Softsign Softplus"
_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    **{name.lower(): OPS[name].compute for name in _NAMED.split()},
    "clip": torch.clamp,
    "affine": lambda x, alpha=1.0, beta=0.0: x * alpha + beta,
    "scaledtanh": lambda x, alpha=1.0, beta=1.0: torch.tanh(x * beta) * alpha,
}


def activated(name: str, x: Tensor, parameters: Sequence[float]) -> Tensor:
    """An activation that another op names in an attribute."""
    return choose("activation", name.lower(), _ACTIVATIONS)(x, *parameters)
