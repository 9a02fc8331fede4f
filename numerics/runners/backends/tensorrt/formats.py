"""How an engine lays out a tensor in memory, as NVIDIA's `TensorFormat` defines it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from numerics.runners.backends.base import BackendError

_NAME = re.compile(r"(?P<axes>CD?HW|D?HWC)(?P<width>\d*)")


@dataclass(frozen=True)
class Layout:
    """Row-major, or with the channels last, or with the channels in vectors that come last."""

    channel: int | None = None
    """The axis of the channels, counted from the end. None is row-major."""
    width: int = 1
    """The channels are padded with zeros to a multiple of this."""
    in_vectors: bool = False

    @classmethod
    def named(cls, name: str, tensor: str) -> "Layout":
        if name == "LINEAR":
            return cls()
        if not (parts := _NAME.fullmatch(name)):
            raise BackendError(f"the engine binds {tensor} as {name}. Build it with another format for that")
        return cls(-len(parts["axes"]), int(parts["width"] or 1), parts["axes"].startswith("C"))

    def stored_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.packed(torch.empty(tuple(shape), device="meta")).shape)

    def packed(self, tensor: Tensor) -> Tensor:
        """A tensor whose row-major order is this layout of the given one."""
        if self.channel is None:
            return tensor
        last = tensor.movedim(self.channel, -1)
        last = torch.cat([last, last.new_zeros((*last.shape[:-1], -last.shape[-1] % self.width))], -1)
        if not self.in_vectors:
            return last
        return last.unflatten(-1, (last.shape[-1] // self.width, self.width)).movedim(-2, self.channel - 1)

    def unpacked(self, stored: Tensor, shape: Sequence[int]) -> Tensor:
        if self.channel is None:
            return stored
        last = stored.movedim(self.channel - 1, -2).flatten(-2) if self.in_vectors else stored
        return last[..., : shape[self.channel]].movedim(-1, self.channel).contiguous()
