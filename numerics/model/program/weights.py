"""What a program's graph reads, apart from its inputs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.torch_internals.deferred import DeferredCast


class Weights(dict[str, Any]):
    """What each `get_attr` node reads: a tensor, or the `Program` of a branch or a loop's body.

    The tensors are shared between programs, and with the user's model, so nothing may write to them.
    """

    def read_by(self, graph: fx.Graph) -> "Weights":
        used = {node.target for node in graph.nodes if node.op == "get_attr"}
        return Weights({name: value for name, value in self.items() if name in used})

    def tensors(self) -> Iterator[Tensor]:
        """Every tensor, those of branches and loop bodies included."""
        for value in self.values():
            yield from [value] if isinstance(value, Tensor) else value.weights.tensors()

    def share_with(self, other: "Weights") -> None:
        """Hold the tensors of `other` in place of equal ones of the same name."""
        for name, own in self.items():
            held = other.get(name)
            if _layout(own) and _layout(own) == _layout(held) and _are_equal(own, other[name]):
                self[name] = held


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if isinstance(first, DeferredCast) and isinstance(second, DeferredCast):
        return _layout(first.source) == _layout(second.source) and _are_equal(first.source, second.source)
    return first.shape == second.shape and (
        first.data_ptr() == second.data_ptr() or torch.equal(first, second)
    )


def _layout(value: Any) -> tuple[Any, ...] | None:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    return (type(value), value.dtype, value.stride()) if is_dense else None
