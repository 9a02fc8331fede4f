"""Arguments that lie in one piece of memory, so that a write to one shows in the others."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Block:
    """A run of elements, and the tensors that are views of it, by their index."""

    size: int
    views: dict[int, tuple[torch.Size, tuple[int, ...], int]]

    def laid_out(self, tensors: Sequence[Tensor]) -> dict[int, Tensor]:
        """Copies of the block's tensors, as views of one new run."""
        base = tensors[min(self.views)].new_zeros(self.size)
        views = {index: base.as_strided(*place) for index, place in self.views.items()}
        for index, view in views.items():
            view.copy_(tensors[index])
        return views


def blocks_of(tensors: Sequence[Tensor]) -> list[Block]:
    """Tensors whose stretches of memory meet are one block, and each other one is a block by itself."""
    spans = sorted(
        (tensor.untyped_storage().data_ptr(), str(tensor.dtype), int(tensor.storage_offset()), index)
        for index, tensor in enumerate(tensors)
        if _has_own_elements(tensor)
    )
    blocks: list[Block] = []
    memory, first = None, 0
    for address, dtype, start, index in spans:
        if (address, dtype) != memory or start >= first + blocks[-1].size:
            memory, first = (address, dtype), start
            blocks.append(Block(0, {}))
        shape, strides, last = tensors[index].shape, tensors[index].stride(), blocks[-1]
        end = start - first + 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        blocks[-1] = Block(max(last.size, end), {**last.views, index: (shape, strides, start - first)})
    return blocks


def with_sharing(copies: Sequence[Tensor], originals: Sequence[Tensor]) -> list[Tensor]:
    """The copies, of which two are one object, overlap or are expanded where the originals do so."""
    shared, first = list(map(_expanded_as, copies, originals)), dict[int, int]()
    for block in (other for other in blocks_of(originals) if _has_several(other, originals)):
        for index, view in block.laid_out(copies).items():
            shared[index] = view
    return [shared[first.setdefault(id(original), index)] for index, original in enumerate(originals)]


def _expanded_as(copy: Tensor, original: Tensor) -> Tensor:
    if (
        original.layout != torch.strided
        or original.is_nested
        or original.is_contiguous()
        or 0 not in original.stride()
    ):
        return copy
    return (
        copy[tuple(slice(None if step else 1) for step in original.stride())].clone().expand(original.shape)
    )


def overlap(tensors: Sequence[Tensor]) -> bool:
    return any(_has_several(block, tensors) for block in blocks_of(tensors))


def _has_several(block: Block, tensors: Sequence[Tensor]) -> bool:
    return len({id(tensors[index]) for index in block.views}) > 1


def _has_own_elements(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
    is_plain = is_plain and not (tensor.is_quantized or tensor.is_nested)
    return is_plain and tensor.numel() > 0 and 0 not in tensor.stride()
