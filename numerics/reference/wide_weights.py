"""Float64 copies of weight matrices, kept over many samples. Making one costs as much as a short product."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from numerics._support.torch_internals import write_count

_BUDGET = 1 << 28
"""Enough for a small model's weights before and after a cast. A large one keeps just its first layers."""
_KEPT: ContextVar[WeakIdKeyDictionary | None] = ContextVar("wide weights", default=None)


@contextlib.contextmanager
def keeping_wide_weights() -> Iterator[None]:
    token = _KEPT.set(WeakIdKeyDictionary())
    try:
        yield
    finally:
        _KEPT.reset(token)


def is_kept(tensor: Tensor) -> bool:
    """Whether its wide copy is kept, or would be."""
    kept = _KEPT.get()
    is_matrix = isinstance(tensor, nn.Parameter) and tensor.dim() > 1
    if kept is None or not is_matrix or torch.is_inference_mode_enabled():
        return False
    return tensor in kept or 8 * tensor.numel() + sum(value.nbytes for value in kept.values()) <= _BUDGET


def widened(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    kept = _KEPT.get()
    if kept is None or tensor.dtype == dtype or not is_kept(tensor):
        return _converted(tensor, dtype)
    if (wide := kept.get(tensor)) is None or write_count(wide):
        kept[tensor] = wide = _converted(tensor, dtype)
    return wide


def _converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """PyTorch has vector code from float16 to float32 and from there on, but none for the whole way."""
    return (tensor.float() if tensor.dtype == torch.float16 else tensor).to(dtype)
