"""Putting back, for a rerun, the tensors and generators that outlive a test."""

import contextlib
import copy
import functools
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from numerics._support.torch_internals import without_dispatch_modes
from numerics.pytest_plugin.portability.marks import COMPUTED, memory_of

Restore = Callable[[], Any]
_GENERATORS = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)
_KINDS = (Tensor, nn.Module, dict, list, tuple, *_GENERATORS)
_MOST_BYTES, _MOST_ITEMS, _DEEPEST = 1 << 26, 1000, 3


class Snapshot:
    """The state of the tensors, modules and random generators in some values, up to 64 MiB of it."""

    def __init__(self) -> None:
        self._saved: dict[int, tuple[Any, Restore]] = {}
        self._left = _MOST_BYTES

    def add(self, value: Any, depth: int = 0) -> None:
        if not issubclass(type(value), _KINDS):  # A mock or a proxy may claim any class, and notes each use.
            return
        if isinstance(value, nn.Module):
            parts = [*value.parameters(), *value.buffers()]
        elif isinstance(value, dict | list | tuple) and depth < _DEEPEST:
            parts = list(itertools.islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS))
        else:
            parts = []
            if id(value) not in self._saved and self._fits(value) and (restore := _saved(value)):
                self._saved[id(value)] = value, restore
        for part in parts:
            self.add(part, depth + 1)

    def __bool__(self) -> bool:
        return bool(self._saved)

    def _fits(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            return True
        plain = type(value) in (Tensor, nn.Parameter) and value.is_cpu and value.layout == torch.strided
        if not plain or value.is_nested or value.nbytes > self._left:
            return False
        self._left -= value.nbytes
        return True

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """As they were, and afterwards as they are now."""
        present = [_saved(value) for value, _ in self._saved.values()]
        for _, restore in self._saved.values():
            restore()
        try:
            yield
        finally:
            for restore in filter(None, present):
                restore()


def _saved(value: Any) -> Restore | None:
    if isinstance(value, torch.Generator):
        return functools.partial(value.set_state, value.get_state())
    if isinstance(value, np.random.RandomState):
        return functools.partial(value.set_state, value.get_state(legacy=False))
    if isinstance(value, np.random.Generator):
        return functools.partial(
            setattr, value.bit_generator, "state", copy.deepcopy(value.bit_generator.state)
        )
    if type(value) is random.Random:
        return functools.partial(value.setstate, value.getstate())
    return _saved_tensor(value) if isinstance(value, Tensor) else None


def _saved_tensor(tensor: Tensor) -> Restore:
    with without_dispatch_modes():
        values = tensor.detach().clone()
        grad = tensor.grad.detach().clone() if tensor.is_leaf and tensor.grad is not None else None

        computed = getattr(memory := memory_of(tensor), COMPUTED, 0)

    def restore() -> None:
        # A test may have changed its shape or dtype, and some tensors cannot be written. Those stay.
        with without_dispatch_modes(), contextlib.suppress(RuntimeError):
            if (tensor.shape, tensor.dtype) == (values.shape, values.dtype):
                if tensor.is_leaf:
                    tensor.grad = None if grad is None else grad.clone()
                if not torch.equal(tensor, values):
                    tensor.data.copy_(values)
                if memory is not None:
                    setattr(memory_of(tensor), COMPUTED, computed)

    return restore
