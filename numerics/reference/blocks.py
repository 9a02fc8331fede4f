"""Cutting a product along its large factor, so that only a block of that is in float64 at a time.

No cut goes through a sum: each element of the result comes whole from one block.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from numerics._support.tensors import map_tensors, tensors_in
from numerics._support.torch_internals import Args, Kwargs, OpOverload, named_arguments, with_arguments
from numerics._support.torch_internals.deferred import realized
from numerics.reference.wide_weights import is_kept

aten = torch.ops.aten

LARGE = 1 << 21
"""A tensor of more elements than this is widened in blocks."""
_BLOCKS_IN_LARGE = 4
_FACTORS = {
    aten.mm.default: ("self", "mat2"),
    aten.bmm.default: ("self", "mat2"),
    aten.mv.default: ("self", "vec"),
    aten.matmul.default: ("self", "other"),
    aten.addmm.default: ("mat1", "mat2"),
    aten.addmv.default: ("mat", "vec"),
    aten.baddbmm.default: ("batch1", "batch2"),
}


@dataclass(frozen=True)
class Cut:
    """Which factor of a product is cut, and along which dimension."""

    factor: Tensor
    along: int
    """The factor's dimension that is cut."""
    dim: int
    """The result's, counted from the end."""

    def spans(self) -> Iterator[tuple[int, int]]:
        """The start and the length of each block."""
        size = self.factor.shape[self.along]
        step = math.ceil(size * LARGE / _BLOCKS_IN_LARGE / self.factor.numel())
        return ((start, min(step, size - start)) for start in range(0, size, step))

    def calls(
        self, op: OpOverload, args: Args, kwargs: Kwargs, lift: Callable[[Tensor], Tensor]
    ) -> Iterator[tuple[Args, Kwargs]]:
        """The call for each block. `lift` is applied, once, to the tensors that all blocks read."""
        factor = realized(self.factor)
        given = {
            name: map_tensors(lambda tensor: tensor if tensor is self.factor else lift(tensor), value)
            for name, value in named_arguments(op, args, kwargs).items()
            if tensors_in(value)
        }
        added = "self" if "self" not in _FACTORS.get(op, ("self",)) else "bias"
        addend = given.get(added)
        varies = addend is not None and addend.ndim >= -self.dim and addend.shape[self.dim] > 1
        for span in self.spans():
            block = factor.narrow(self.along, *span)
            changes = map_tensors(lambda value, block=block: block if value is self.factor else value, given)  # type: ignore[misc]
            changes |= {added: given[added].narrow(self.dim, *span)} if varies else {}
            yield with_arguments(op, args, kwargs, **changes)

    def joined(self, parts: Iterable[Tensor]) -> Tensor:
        """The whole, from a result for each block."""
        whole = None
        for span, part in zip(self.spans(), parts, strict=True):
            if whole is None:
                shape = list(part.shape)
                shape[self.dim] = self.factor.shape[self.along]
                whole = part.new_empty(shape)
            whole.narrow(self.dim, *span).copy_(part)
        assert whole is not None
        return whole


def cut_of(op: OpOverload, args: Args, kwargs: Kwargs) -> Cut | None:
    """How to cut the call, if it is a product with a large factor that is not wide already."""
    if op not in _FACTORS and op not in (aten.linear.default, aten.einsum.default):
        return None
    tensors = tensors_in((args, kwargs))
    factor = max(tensors, key=Tensor.numel)
    if factor.numel() <= LARGE or not factor.is_floating_point() or factor.dtype == torch.float64:
        return None
    is_plain = all(tensor.layout == torch.strided and not tensor.is_nested for tensor in tensors)
    if not is_plain or sum(tensor is factor for tensor in tensors) > 1 or is_kept(factor):
        return None
    return max(
        (cut for cut in _cuts(op, named_arguments(op, args, kwargs)) if cut.factor is factor),
        key=lambda cut: factor.shape[cut.along],
        default=None,
    )


def _cuts(op: OpOverload, given: dict[str, Any]) -> Iterator[Cut]:
    if op is aten.einsum.default:
        yield from _einsum_cuts(given["equation"].replace(" ", ""), given["tensors"])
    elif op is aten.linear.default:
        yield from [Cut(given["weight"], 0, -1)] if given["weight"].ndim == 2 else []
    else:
        left, right = (given[name] for name in _FACTORS[op])
        yield from [Cut(left, -2, -2 if right.ndim > 1 else -1)] if left.ndim > 1 else []
        yield from [Cut(right, -1, -1)] if right.ndim > 1 else []


def _einsum_cuts(equation: str, factors: list[Tensor]) -> Iterator[Cut]:
    """Along each letter of the result that stands once among the factors."""
    inputs, _, result = equation.partition("->")
    last = result.rpartition(".")[2]
    for letters, factor in zip(inputs.split(","), factors, strict=True):
        own = letters.rpartition(".")[2]
        for letter in own:
            if inputs.count(letter) == 1 and letter in last:
                yield Cut(factor, own.index(letter) - len(own), last.index(letter) - len(last))
