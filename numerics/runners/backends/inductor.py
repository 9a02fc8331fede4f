"""Inductor: through `torch.compile`, or as an AOTInductor package for a cache or a range of shapes."""

import os
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from numerics._support.tensors import copy_of
from numerics._support.torch_internals.shapes import build_inductor_package, load_inductor_package
from numerics.runners.backends.base import AheadOfTime, Compiled, Job, installed_version, is_importable
from numerics.runners.backends.cuda_flags import gpu_details
from numerics.runners.backends.dynamo import Dynamo
from numerics.runners.backends.host import missing_gpu

_PACKAGE = "model.pt2"
_SETTINGS = ("TORCHINDUCTOR_", "AOT_INDUCTOR_", "AOTINDUCTOR_", "ATEN_CPU_CAPABILITY", "CXX")
_NOT_SETTINGS = ("TORCHINDUCTOR_CACHE_DIR", "TORCHINDUCTOR_COMPILE_THREADS")


class Inductor(Dynamo, AheadOfTime):
    """The `inductor` backend."""

    def __init__(self) -> None:
        super().__init__("inductor")
        self.name = "inductor"

    def unavailable(self) -> str | None:
        if self.is_on_cuda and (reason := missing_gpu() or _missing_triton()):
            return reason
        return None if _compiler() else "no C++ compiler was found; install one or set CXX"

    def versions(self) -> dict[str, str]:
        return {"triton": found} if self.is_on_cuda and (found := installed_version("triton")) else {}

    def compile(self, job: Job) -> Compiled:
        if job.serves:  # `torch.compile` would compile again wherever a size is 1.
            return AheadOfTime.compile(self, job)
        return super().compile(job)

    def target(self) -> dict[str, Any]:
        names = [name for name in os.environ if name.startswith(_SETTINGS) and name not in _NOT_SETTINGS]
        settings = {name: os.environ[name] for name in sorted(names)}
        gpu = {**gpu_details(), "capability": torch.cuda.get_device_capability()} if self.is_on_cuda else {}
        return {
            **super().target(),
            **gpu,
            "settings": settings,
            "compiler": os.path.realpath(_compiler() or ""),
        }

    def build(self, job: Job, folder: Path) -> None:
        build_inductor_package(job.exported(bool(job.serves), self.place), folder / _PACKAGE)

    def open(self, job: Job, folder: Path) -> Compiled:
        package = load_inductor_package(folder / _PACKAGE)
        strides = [copy_of(tensor).stride() for tensor in job.example.tensors]

        def laid_out(tensor: Tensor, stride: tuple[int, ...]) -> Tensor:
            """The package takes the strides that it was built with on trust."""
            if job.serves or tensor.stride() == stride:
                return tensor.contiguous() if job.serves else tensor
            return tensor.new_empty_strided(tensor.shape, stride).copy_(tensor)

        return Compiled(
            lambda *inputs: package(list(map(laid_out, inputs, strides))), details={"mode": "AOTInductor"}
        )


def _missing_triton() -> str | None:
    return None if is_importable("triton") else "triton not installed; a CUDA build of torch brings it"


def _compiler() -> str | None:
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "clang++", "cl"]
    return next(filter(None, map(shutil.which, names)), None)
