"""Backward ops that decide which side of a kink an input is on, where the derivative jumps."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_POINTS: dict[str, Any] = {
    "threshold_backward": lambda given: [given["threshold"]],
    "hardtanh_backward": lambda given: [given["min_val"], given["max_val"]],
    **dict.fromkeys(("leaky_relu_backward", "_prelu_kernel_backward", "elu_backward"), lambda _: [0]),
    **dict.fromkeys(("hardswish_backward", "hardsigmoid_backward"), lambda _: [-3, 3]),
    **dict.fromkeys(("hardshrink_backward", "softshrink_backward"), lambda g: [-g["lambd"], g["lambd"]]),
}
KINKED = frozenset(_POINTS)


def _subject(given: Mapping[str, Any]) -> str:
    return "self" if "self" in given else "self_or_result"


def pieces(name: str, given: Mapping[str, Any]) -> Tensor:
    """For each input, 0 below the first kink, 1 on it, 2 above it, and so on."""
    values = given[_subject(given)].double()
    count = torch.zeros_like(values, dtype=torch.int8)
    for point in _POINTS[name](given):
        count += (values >= point).to(torch.int8) + (values > point)
    return count


def moved_into(name: str, given: Mapping[str, Any], wanted: Tensor) -> dict[str, Tensor]:
    """The input by its name, with each element at the nearest place in the piece that is wanted."""
    low, high = [-math.inf], []
    for point in map(float, _POINTS[name](given)):
        low += [point, point + max(abs(point), 1e-20) * 2.0**-40]
        high += [point - max(abs(point), 1e-20) * 2.0**-40, point]
    bounds = (torch.tensor(group, dtype=torch.float64)[wanted.long()] for group in (low, [*high, math.inf]))
    return {_subject(given): given[_subject(given)].double().clamp(*bounds)}
