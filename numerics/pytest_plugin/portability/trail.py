"""Following the values that depend on the device through a test, to learn which of them it reads.

A test that reads none, as a test of shapes does, has the same outcome on any arithmetic.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from numerics._support.tensors import results_of, tensors_in
from numerics._support.torch_internals import Args, Kwargs, OpOverload, is_tracing, traced
from numerics.model.program.locations import is_inside_torch_testing
from numerics.pytest_plugin.portability.caches import Caches
from numerics.pytest_plugin.portability.marks import COMPUTED, PLAIN, memories_in, memory_of, pointwise_key
from numerics.pytest_plugin.portability.refusals import refusal
from numerics.pytest_plugin.portability.roles import LSTSQ, role_of
from numerics.pytest_plugin.portability.watch import Differences, Effect
from numerics.runners.simulation.interception import Interceptor

_INDICES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_READERS = (
    *("tolist", "numpy", "item", "data_ptr", "untyped_storage", "__dlpack__"),
    *("__float__", "__int__", "__index__", "__bool__", "__complex__"),
)
"""The methods that give a tensor's values away, at times with no op."""
_MOST_KEYS = 10_000


@dataclass
class Tracks:
    """Sets of effects, as bits."""

    run: int = 0
    read: int = 0

    def add(self, other: "Tracks") -> None:
        self.run |= other.run
        self.read |= other.read


class Trail(Interceptor):
    """One serves a whole session, since a tensor may outlive its test."""

    def __init__(self, differences: Differences, caches: Caches) -> None:
        super().__init__(differences.cuda.policy)
        self._differences, self._caches = differences, caches
        self._bits: dict[Effect, int] = {}
        self._pointwise: dict[Hashable, int] = {}
        self._own = 0
        self.tracks = Tracks()
        self.unseen: set[str] = set()

    def effects(self, bits: int) -> frozenset[Effect]:
        return frozenset(effect for effect, bit in self._bits.items() if bit & bits) if bits else frozenset()

    def _bit(self, effect: Effect) -> int:
        return self._bits.setdefault(effect, 1 << len(self._bits))

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload):
            self.unseen.add(f"the body of {op.name()}")
            return op(*args, **kwargs)
        role = role_of(op)
        if is_tracing():
            return traced(op, args, kwargs)
        if role.is_view:
            return op(*args, **kwargs)
        if role.may_be_refused and (op is LSTSQ or refusal(op, args, kwargs)):
            self._note(self._bit(Effect(str(op), modelled=True, differs=True)), read=True)
        memories = memories_in((*args, *kwargs.values()) if kwargs else args)
        given = 0
        for memory in memories:
            given |= getattr(memory, COMPUTED, 0)
        key = (
            pointwise_key(op, args)
            if role.is_pointwise and not kwargs and not types and None not in memories
            else None
        )
        own = 0 if role.is_exact else self._pointwise.get(key)
        try:
            result = (
                super().__torch_dispatch__(op, types, args, kwargs) if own is None else op(*args, **kwargs)
            )
        except BaseException:  # The other device may have the kernel that this one lacks.
            self._note(given | self._take(), read=True)
            raise
        if own is None:
            own = self._take()
            if key is not None and not torch.is_inference_mode_enabled():
                if len(self._pointwise) > _MOST_KEYS:
                    self._pointwise.clear()
                self._pointwise[key] = own
        if role.draws:
            own |= self._bit(Effect(str(op), modelled=True, draws=True))
        if own and is_inside_torch_testing():
            own = 0
        if own:
            self.tracks.run |= own
            self._caches.note(own)
        if types:  # A subclass may hold any tensor.
            self.tracks.read |= self.tracks.run
        if given and (role.reads or (role.may_index and _has_computed_indices(args))):
            self._note(given, read=True)
        if bits := given | own:
            self._note(bits, read=not _marked(result, bits, role.writes))
        return result

    def _note(self, bits: int, read: bool) -> None:
        self.tracks.run |= bits
        if read:
            self.tracks.read |= bits

    def report_exempt(self, op: str) -> None:
        """CUDA may lack the kernel for integers, which fails even a test of shapes."""
        super().report_exempt(op)
        self._note(self._bit(Effect(op)), read=True)

    def _take(self) -> int:
        """The effect of the op that has just run."""
        own, self._own = self._own, 0
        while self.unmodelled:
            own |= self._bit(Effect(self.unmodelled.pop()))
        return own

    def compute(
        self, op: OpOverload, args: Args, kwargs: Kwargs, dtype: torch.dtype, kind: str | None
    ) -> Any:
        if effect := self._differences.of(op, args, kwargs, dtype, kind):
            self._own = self._bit(effect)
            if effect.retypes:
                self._note(self._own, read=True)
        return op(*args, **kwargs)

    @contextlib.contextmanager
    def noticing_reads(self) -> Iterator[None]:
        def noticed(method: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(method)
            def reader(tensor: Any, *args: Any, **kwargs: Any) -> Any:
                if not torch.compiler.is_dynamo_compiling():
                    self._note(getattr(memory_of(tensor), COMPUTED, 0), read=True)
                return method(tensor, *args, **kwargs)

            return reader

        before = {name: vars(Tensor).get(name) for name in _READERS}
        for name in _READERS:
            setattr(Tensor, name, noticed(getattr(Tensor, name)))
        try:
            yield
        finally:
            for name, method in before.items():
                setattr(Tensor, name, method) if method else delattr(Tensor, name)


def _has_computed_indices(args: Args) -> bool:
    """An index may be out of range."""
    return any(
        tensor.dtype in _INDICES and getattr(memory_of(tensor), COMPUTED, 0) for tensor in tensors_in(args)
    )


def _marked(result: Any, bits: int, in_place: bool) -> bool:
    """Mark an op's results. False if they cannot all be followed from here."""
    followed = True
    for value in results_of(result):
        memory = memory_of(value) if type(value) in PLAIN else None
        if memory is not None:
            setattr(memory, COMPUTED, bits | getattr(memory, COMPUTED, 0))
        # Memory that cannot be resized is shared with NumPy, or with whoever else lent it.
        followed = followed and memory is not None and (not in_place or memory.resizable())
    return followed
