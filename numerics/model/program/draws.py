"""Random numbers that the truth and every run of a model share.

A model's draws are numbered in order, by kind. Each reads a pool that depends only on the seed and that
number, so it can have any shape, in a torch model and in an ONNX file alike.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from numerics._support.torch_internals import without_dispatch_modes

NORMAL, UNIFORM = "normal", "uniform"
POOL_SIZE = 65_537
"""A prime, so that the rows of a larger draw do not repeat each other."""
_EDGE = 2.0**-8
"""A uniform number stays this far below 1, so that no 16-bit format rounds it up to that."""
_LEVELS = 256


class Stream(NamedTuple):
    """One draw of a model: its kind, and how many of that kind come before it."""

    kind: str
    number: int

    def pool(self, seed: int, is_coarse: bool = False) -> Tensor:
        """Coarse numbers are for a mask, which then stays the same where its rate is rounded to 16 bits."""
        return _pool(self, seed, is_coarse)

    def drawn(self, seed: int, shape: Sequence[int], is_coarse: bool = False) -> Tensor:
        """In float32. No trace sees it being made, so it is a constant of the graph."""
        with without_dispatch_modes(), torch.inference_mode(False):
            count = math.prod(shape)
            numbers = self.pool(seed, is_coarse).repeat(count // POOL_SIZE + 1)
            return numbers[:count].reshape(tuple(shape)).clone()

    def seed(self, seed: int) -> int:
        """Far from the user's, so that the noise is no copy of inputs that were made from that."""
        return (seed + 0x85EBCA6B * (2 * self.number + 1 + (self.kind == NORMAL))) % 2**63


Draws = tuple[tuple[str, int], ...]
"""The kind of each draw of one call, and how many numbers it took."""


@functools.lru_cache(maxsize=16)
def _pool(stream: Stream, seed: int, is_coarse: bool) -> Tensor:
    generator = torch.Generator().manual_seed(stream.seed(seed))
    if stream.kind == NORMAL:  # In float64, whose numbers do not depend on the processor's vector width.
        return torch.randn(POOL_SIZE, generator=generator, dtype=torch.float64, device="cpu").float()
    numbers = torch.rand(POOL_SIZE, generator=generator, dtype=torch.float32, device="cpu")
    if is_coarse:
        return ((numbers * _LEVELS).floor() + 0.5) / _LEVELS
    return numbers * (1 - _EDGE - _EDGE**2) + _EDGE**2
