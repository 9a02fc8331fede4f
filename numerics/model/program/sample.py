"""The arguments of one call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from numerics._support.torch_internals import tree_flatten


@dataclass(frozen=True, eq=False)
class Sample:
    """Positional and keyword arguments."""

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    caveats: tuple[str, ...] = ()
    """What a verdict must warn of, about how it and its fellows were read."""
    name: str | None = None
    """What a report calls it, in place of its number."""

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        """In the order in which a program takes them. All other arguments are constants of its graph."""
        return tuple(
            tensor for tensor in tree_flatten((self.args, dict(self.kwargs)))[0] if isinstance(tensor, Tensor)
        )

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(tensor.shape) for tensor in self.tensors)


def size_ranges(samples: Sequence[Sample]) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The smallest and the largest shape of each tensor."""
    sizes = [
        list(zip(*shapes, strict=True)) for shapes in zip(*(sample.shapes for sample in samples), strict=True)
    ]
    return [(tuple(map(min, size)), tuple(map(max, size))) for size in sizes]


def varying_dims(samples: Sequence[Sample]) -> tuple[tuple[int, ...], ...]:
    """For each tensor, the dimensions whose size differs between the samples."""
    return tuple(
        tuple(dim for dim, size in enumerate(low) if size != high[dim]) for low, high in size_ranges(samples)
    )
