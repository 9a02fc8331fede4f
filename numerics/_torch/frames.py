"""The source frames that torch.export records."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch


@contextlib.contextmanager
def every_frame() -> Iterator[None]:
    """Have torch.export keep the frames of helper functions, and not only those named `forward`."""
    tracer: Any = torch.fx.proxy.TracerBase
    if (original := getattr(tracer, "_filter_traceback_frames", None)) is None:
        yield
        return
    every = SimpleNamespace(_record_forward_stack_traces_only=False)
    tracer._filter_traceback_frames = lambda _, frames: original(every, frames)
    try:
        yield
    finally:
        tracer._filter_traceback_frames = original
