"""Pointwise kernels that are written in the op's own dtype, so that in 16 bits each step is rounded."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from numerics.runners.simulation.kernels.call import OpCall

Given = dict[str, Any]


def _round(given: Given) -> Tensor:
    values, decimals = given["self"], given["decimals"]
    power = values.new_tensor(10.0 ** abs(decimals))
    return (values / power).round() * power if decimals < 0 else (values * power).round() / power


def _div(given: Given) -> Tensor | None:
    """By a number, the quotient stays in float32."""
    if given.get("rounding_mode") != "trunc" or not isinstance(given["other"], Tensor):
        return None
    return (given["self"] / given["other"]).trunc()


def _pow(given: Given) -> Tensor | None:
    values, exponent = given["self"], given["exponent"]
    if isinstance(exponent, Tensor) or exponent not in (3, -2):
        return None
    return values * values * values if exponent == 3 else (values * values).reciprocal()


def _addr(given: Given) -> Tensor:
    alpha, beta = (given["self"].new_tensor(given[key]) for key in ("alpha", "beta"))
    product = alpha * given["vec1"][:, None] * given["vec2"]
    return beta * given["self"] + product if beta else product


_FORMULAS: dict[str, Callable[[Given], Tensor | None]] = {
    "round": _round,
    "div": _div,
    "pow": _pow,
    "addr": _addr,
    "sigmoid_backward": lambda given: given["grad_output"] * (1 - given["output"]) * given["output"],
    "tanh_backward": lambda given: given["grad_output"] * (1 - given["output"] * given["output"]),
}


def stepwise(call: OpCall) -> Tensor | None:
    """The result, or None for a call that has no such steps."""
    if "steps" not in call.how.rounds or call.name not in _FORMULAS:
        return None
    given = {
        key: tensor.to(call.dtype) if torch.is_tensor(tensor) else tensor
        for key, tensor in call.given.items()
    }
    return _FORMULAS[call.name](given)
