"""The source frames that torch.export records."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any

import torch

_TORCH = tuple(str(Path(file).parent) + os.sep for file in (torch.__file__, __file__))


@contextlib.contextmanager
def frames_below(entry: CodeType) -> Iterator[None]:
    """Have torch.export record each frame below `entry` that is outside torch.

    By itself it keeps only those named `forward`, and first describes the whole stack, which is slow.
    """
    proxy: Any = torch.fx.proxy
    if not hasattr(proxy, "CapturedTraceback") or not hasattr(proxy.TracerBase, "_filter_traceback_frames"):
        yield
        return

    def summary() -> traceback.StackSummary:
        found: list[traceback.FrameSummary] = []
        for frame, line in traceback.walk_stack(sys._getframe(1)):
            code = frame.f_code
            if code is entry:
                return traceback.StackSummary.from_list(found[::-1])
            if not code.co_filename.startswith(_TORCH):
                found.append(traceback.FrameSummary(code.co_filename, line, code.co_name, lookup_line=False))
        return traceback.StackSummary()

    before = proxy.CapturedTraceback, proxy.TracerBase._filter_traceback_frames
    proxy.CapturedTraceback = SimpleNamespace(extract=lambda: SimpleNamespace(summary=summary))
    proxy.TracerBase._filter_traceback_frames = lambda _, frames: frames
    try:
        yield
    finally:
        proxy.CapturedTraceback, proxy.TracerBase._filter_traceback_frames = before
