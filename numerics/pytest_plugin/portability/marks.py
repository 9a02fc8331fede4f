"""Notes that stay with a tensor's memory, and what a dispatch mode needs to keep them up at each op."""

from collections.abc import Hashable, Iterable
from typing import Any

from torch import Tensor, UntypedStorage, nn

from numerics._support.torch_internals import Args

COMPUTED = "numerics_computed"
"""The effects that its values came through, in a run on the CPU's kernels: one bit for each."""
ON_HOST = "numerics_on_host"
"""Whether a run on a GPU would leave it on the CPU."""
PLAIN = (Tensor, nn.Parameter)
_storage = Tensor.untyped_storage


def memory_of(tensor: Tensor) -> UntypedStorage | None:
    """Views share it. A sparse tensor has none."""
    try:
        return _storage(tensor)
    except RuntimeError:
        return None


def memories_in(values: Iterable[Any]) -> list[UntypedStorage | None]:
    """That of each tensor among an op's arguments or results."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(memory_of(value))
        elif isinstance(value, list | tuple) and value and type(value[0]) is not int:
            found += memories_in(value)
    return found


def pointwise_key(op: object, args: Args) -> Hashable:
    """Equal for calls of a pointwise op on dense tensors that a policy cannot tell apart."""
    return id(op), *[
        (argument.dtype, argument.ndim > 0, argument.numel() > 0, argument.is_cpu)
        if isinstance(argument, Tensor)
        else argument
        for argument in args
    ]
