"""What a kernel is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from numerics._support.formats.rounding import narrow
from numerics._support.tensors import map_tensors
from numerics._support.torch_internals import with_arguments
from numerics.policy.arithmetic import Arithmetic
from numerics.reference.calls import NamedCall


@dataclass(frozen=True)
class OpCall(NamedCall):
    """One call of an op that changes none of its arguments, with the arithmetic to give it."""

    dtype: torch.dtype
    how: Arithmetic
    gpu: str
    generator: torch.Generator

    @property
    def working(self) -> torch.dtype:
        """The dtype of the steps between sums."""
        is_wide = torch.float64 == self.dtype or self.how.accumulate == "float64"
        return torch.float64 if is_wide else torch.float32

    def rounded(self, what: str, value: Tensor) -> Tensor:
        """`value`, rounded to the op's dtype if the policy says that this device does so."""
        return narrow(value, self.dtype).to(value.dtype) if what in self.how.rounds else value

    def run_in(self, dtype: torch.dtype, /, **changes: Any) -> Any:
        """PyTorch's own CPU kernel, with every floating argument in `dtype`."""

        def cast(value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return dtype if value.is_floating_point else value
            return map_tensors(
                lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, value
            )

        args, kwargs = with_arguments(self.op, self.args, self.kwargs, **changes)
        return self.op(*map(cast, args), **{key: cast(value) for key, value in kwargs.items()})


Kernel = Callable[[OpCall], Any]
"""Gives the results in any floating dtype and in any shape with the right elements in order.

None, for the whole or for one result, keeps what PyTorch's CPU kernel gives. For a call that it cannot
model, a kernel raises NotImplementedError, and the op is reported as not modelled.
"""


def dims_of(values: Tensor, dims: int | Sequence[int] | None) -> list[int]:
    """The dims that a reduction covers. None and an empty list mean all."""
    listed = [dims] if isinstance(dims, int) else dims or range(values.ndim)
    return sorted(dim % values.ndim for dim in listed) if values.ndim else []


def as_rows(values: Tensor, dims: int | Sequence[int] | None) -> Tensor:
    """`values` with the reduced dims made one last dim."""
    reduced = dims_of(values, dims)
    moved = values.movedim(reduced, list(range(-len(reduced), 0)))
    return moved.flatten(-len(reduced)) if reduced else moved.reshape(1)
