"""Functions as CUDA's kernels spell them out. Each step may overflow or cancel in float32."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Library = Callable[[str, Tensor], Tensor]
"""Gives the named function of the device's maths library."""
Given = dict[str, Any]


def _sigmoid(f: Library, x: Tensor, given: Given) -> Tensor:
    return (1 + f("exp", -x)).reciprocal_()


def _silu(f: Library, x: Tensor, given: Given) -> Tensor:
    return x / (1 + f("exp", -x))


def _gelu(f: Library, x: Tensor, given: Given) -> Tensor:
    if given["approximate"] == "tanh":
        return 0.5 * x * (1 + f("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return 0.5 * x * (1 + f("erf", x * math.sqrt(0.5)))


def _softplus(f: Library, x: Tensor, given: Given) -> Tensor:
    scaled = x * given["beta"]
    return torch.where(scaled > given["threshold"], x, f("log1p", f("exp", scaled)) / given["beta"])


def _elu(f: Library, x: Tensor, given: Given) -> Tensor:
    below = f("expm1", x * given["input_scale"]) * (given["alpha"] * given["scale"])
    return torch.where(x > 0, x * given["scale"], below)


def _mish(f: Library, x: Tensor, given: Given) -> Tensor:
    return x * f("tanh", f("log1p", f("exp", x)))


def _log_sigmoid(f: Library, x: Tensor, given: Given) -> Tensor:
    return x.clamp(max=0) - f("log1p", f("exp", -x.abs()))


FORMULAS: dict[str, Callable[[Library, Tensor, Given], Tensor]] = {
    "sigmoid": _sigmoid,
    "silu": _silu,
    "gelu": _gelu,
    "softplus": _softplus,
    "elu": _elu,
    "mish": _mish,
    "log_sigmoid_forward": _log_sigmoid,
}
