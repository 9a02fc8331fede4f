"""`--range`: what an input may hold, and how large it may be."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from numerics._support.errors import NumericsError, unknown
from numerics.model.inputs.domains import Span

_AXIS = re.compile(r"(.+)\.shape\[(-?\d+)\]")
_FORM = "Write it as x=0:255 or x.shape[1]=1:4096, or in Python as {'x': (0, 255)}."
Axis = tuple[int, int]
"""The place of a tensor among the inputs, and one of its dimensions."""


@dataclass(frozen=True)
class Ranges:
    """The ranges of one call's inputs."""

    values: Mapping[int, Span]
    sizes: Mapping[Axis, tuple[int, int]]

    @classmethod
    def of(cls, given: Mapping[str, Span], names: Sequence[str], tensors: Sequence[Tensor]) -> "Ranges":
        values, sizes = {}, {}
        for key, (low, high) in given.items():
            axis = None if key in names else _AXIS.fullmatch(key)
            if (name := axis[1] if axis else key) not in names:
                raise NumericsError(f"the range of {key}: {unknown('input tensor', name, names)}")
            place = names.index(name)
            tensor = tensors[place]
            if (axis or not tensor.is_floating_point()) and math.ceil(low) > high:
                raise NumericsError(f"the range of {key} holds no whole number. Widen it.")
            if not axis:
                values[place] = low, high
            elif not -tensor.ndim <= int(axis[2]) < tensor.ndim:
                raise NumericsError(
                    f"the range of {key}: {name} has shape {list(tensor.shape)}. Name one of those."
                )
            elif high < 1:
                raise NumericsError(f"the range of {key} holds no size. Give sizes of 1 or more.")
            else:
                sizes[place, int(axis[2]) % tensor.ndim] = max(math.ceil(low), 1), int(high)
        return cls(values, sizes)

    def __bool__(self) -> bool:
        return bool(self.values or self.sizes)


def parse_ranges(given: Mapping[str, Any] | Iterable[str] | str | None) -> dict[str, Span]:
    """From a dict of pairs, or from texts such as `x=0:255`."""
    if isinstance(given, Mapping):
        return {str(name): _span(ends, f"{name}={ends!r}") for name, ends in given.items()}
    if not isinstance(given, Iterable | None):
        raise NumericsError(f"ranges is {given!r}. {_FORM}")
    found: dict[str, Span] = {}
    for text in map(str, [given] if isinstance(given, str) else given or ()):
        name, _, ends = text.rpartition("=")
        span = _span(ends.split(":") if name.strip() else None, text)
        if found.setdefault(name.strip(), span) != span:
            raise NumericsError(f"{name.strip()} has two ranges. Give one.")
    return found


def _span(ends: Any, text: str) -> Span:
    try:
        low, high = map(float, None if isinstance(ends, str) else ends)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise NumericsError(f'the range "{text}" is not a name with two numbers. {_FORM}') from None
    if not -math.inf < low <= high < math.inf:
        raise NumericsError(
            f'the range "{text}" is empty or has no end. Give two finite numbers, the lower first.'
        )
    return low, high
