"""The identity of this machine's processor, and whether it has a GPU."""

import functools
import platform
from pathlib import Path
from typing import Any

import torch

_DESCRIBING = ("vendor_id", "model name", "flags", "Features", "CPU implementer", "CPU part")


def host_processor() -> dict[str, Any]:
    """Compilers tune for the processor at hand, and some for the number of threads."""
    return {
        "processor": _processor(),
        "capability": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
    }


def missing_gpu() -> str | None:
    if torch.version.cuda is None:
        return "this build of torch has no CUDA; install a CUDA build on a machine with an NVIDIA GPU"
    return None if torch.cuda.is_available() else "no CUDA device was found; check the GPU and its driver"


@functools.cache
def _processor() -> list[str]:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return [platform.processor()]
    return sorted({line for line in lines if line.startswith(_DESCRIBING)})
