"""Doing our work without leaving a trace in the caller's process."""

import contextlib
import logging
import random
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from numerics._support.logs import is_verbose
from numerics._support.torch_internals import without_dispatch_modes


@dataclass(frozen=True)
class RandomState:
    """The state of the CPU generators of torch, NumPy and Python."""

    states: tuple[Any, Any, Any]

    @classmethod
    def now(cls) -> "RandomState":
        return cls((torch.get_rng_state(), np.random.get_state(), random.getstate()))

    def restore(self) -> None:
        torch.set_rng_state(self.states[0])
        np.random.set_state(self.states[1])
        random.setstate(self.states[2])


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed those generators, and put them back afterwards."""
    before = RandomState.now()
    try:
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        yield
    finally:
        before.restore()


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def default_device(kind: str) -> contextlib.AbstractContextManager[object]:
    """Setting one slows every op, so it is left alone where it is right already."""
    return contextlib.nullcontext() if torch.get_default_device().type == kind else torch.device(kind)


def _precision_owners() -> list[Any]:
    """Everything with an `fp32_precision`, each before those that inherit from it."""
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    leaves = [backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
    return [backends, cudnn, mkldnn, *leaves]


@contextlib.contextmanager
def restoring_flags() -> Iterator[None]:
    """Put back the flags that decide how CUDA computes, in the old API and then in the new one."""
    backends: Any = torch.backends
    matmul = backends.cuda.matmul
    reductions = [f"allow_{half}_reduced_precision_reduction" for half in ("fp16", "bf16")]
    flags = [(backends.cudnn, "enabled"), (backends.cudnn, "allow_tf32")]
    flags += [(matmul, name) for name in ("allow_fp16_accumulation", *reductions)]
    flags += [(owner, "fp32_precision") for owner in _precision_owners()]
    with contextlib.ExitStack() as stack:
        for owner, name in reversed(flags):
            with contextlib.suppress(RuntimeError):  # An old flag raises once the new API has changed it.
                stack.callback(setattr, owner, name, getattr(owner, name))
        with contextlib.suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        try:
            before = torch.get_deterministic_debug_mode()
            yield
        finally:
            if torch.get_deterministic_debug_mode() != before:
                torch.set_deterministic_debug_mode(before)


@contextlib.contextmanager
def _exportable_flags() -> Iterator[None]:
    """torch.export reads cuDNN's old TF32 flag, which raises once the new API has changed it."""
    cudnn: Any = torch.backends.cudnn
    before = [(owner, owner.fp32_precision) for owner in _precision_owners()]
    try:
        try:
            cudnn.allow_tf32  # noqa: B018
        except RuntimeError:
            cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "tf32"
        yield
    finally:
        for owner, precision in before:
            if owner.fp32_precision != precision:
                owner.fp32_precision = precision


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    # With any handler here, and pytest adds its own, torch prints every graph that it traces into a record.
    trace = logging.getLogger("torch.__trace")
    before, handlers = logging.root.manager.disable, trace.handlers
    with warnings.catch_warnings():
        warnings.simplefilter("default" if is_verbose() else "ignore")
        if not is_verbose():
            logging.disable(logging.ERROR)
            trace.handlers = [
                handler for handler in handlers if not type(handler).__module__.startswith("_pytest")
            ]
        try:
            yield
        finally:
            logging.disable(before)
            trace.handlers = handlers


@contextlib.contextmanager
def contained(seed: int) -> Iterator[None]:
    """Plain eager semantics whatever mode the caller is in, with RNG state and flags restored."""
    with (
        without_dispatch_modes(),
        seeded(seed),
        _quiet(),
        _exportable_flags(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        default_device("cpu"),
    ):
        yield
