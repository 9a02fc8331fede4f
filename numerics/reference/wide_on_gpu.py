"""Lending the float64 ops that cost the most to a GPU. Every value stays on the CPU between ops."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from numerics._support.tensors import map_tensors
from numerics._support.torch_internals import Args, Kwargs, OpOverload
from numerics.policy.ops import op_class

_COSTLY = ("matmul", "convolution", "attention")
_IS_ON = ContextVar("wide on a GPU", default=False)


@contextlib.contextmanager
def wide_on_gpu(wanted: bool) -> Iterator[None]:
    token = _IS_ON.set(wanted and torch.cuda.is_available())
    try:
        yield
    finally:
        _IS_ON.reset(token)


def from_gpu(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """The result of a float64 call, or None where the CPU must compute it."""
    if not (_IS_ON.get() and op.namespace == "aten" and op_class(str(op)) in _COSTLY):
        return None
    try:
        return map_tensors(
            Tensor.cpu, op(*map_tensors(Tensor.cuda, args), **map_tensors(Tensor.cuda, kwargs))
        )
    except RuntimeError:  # It has too little memory, or no such kernel.
        return None
