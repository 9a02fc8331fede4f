"""What backends need of the machine: its processor's identity, and room for passing files."""

import contextlib
import functools
import platform
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

_DESCRIBING = ("vendor_id", "model name", "flags", "Features", "CPU implementer", "CPU part")
_scratch: str | None = None


def keep_scratch_in(folder: str) -> None:
    """A worker has a folder of its own, which is removed however the worker ends."""
    global _scratch
    _scratch = folder


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=_scratch, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def host_processor() -> dict[str, Any]:
    """Compilers tune for the processor at hand, and some for the number of threads."""
    return {
        "processor": _processor(),
        "capability": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
    }


@functools.cache
def _processor() -> list[str]:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return [platform.processor()]
    return sorted({line for line in lines if line.startswith(_DESCRIBING)})
