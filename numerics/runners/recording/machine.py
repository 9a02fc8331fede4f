"""What a recording says about the machine that made it."""

import contextlib
import functools
import platform
import subprocess

import numpy as np
import torch

from numerics._version import __version__
from numerics.runners.backends.host import host_processor


@functools.cache
def processor() -> str:
    """Its model, and the instruction set that torch's kernels use."""
    host = host_processor()
    models = (line.partition(":")[2].strip() for line in host["processor"] if line.startswith("model name"))
    return f"{next(models, platform.machine())}, {host['capability']}"


@functools.cache
def driver() -> str | None:
    """The version of NVIDIA's driver, where there is one."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        answer = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
        return next(iter(answer.stdout.split()), None)
    return None


@functools.cache
def versions() -> dict[str, str]:
    found = {
        "numerics": __version__,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
    }
    if torch.version.cuda and driver():
        with contextlib.suppress(RuntimeError):
            found["cudnn"] = str(torch.backends.cudnn.version() or "")
    return {name: str(version) for name, version in found.items() if version}
