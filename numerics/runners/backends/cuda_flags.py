"""Torch's flags for cuBLAS and cuDNN: setting them by a policy, recording them, and writing them as code."""

import contextlib
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from numerics.runners.backends.options import RuntimeFlags

_TF32 = {"cuda.matmul.allow_tf32": "cuda.matmul", "cudnn.allow_tf32": "cudnn.conv"}
"""Reading either raises once the new API has been used, so it is read from this owner's `fp32_precision`."""


def _wanted(options: RuntimeFlags) -> dict[str, bool]:
    return {
        "cuda.matmul.allow_tf32": options.tf32_matmul,
        "cudnn.allow_tf32": options.tf32_convolution,
        "cuda.matmul.allow_fp16_reduced_precision_reduction": "float16" in options.half_accumulation,
        "cuda.matmul.allow_bf16_reduced_precision_reduction": "bfloat16" in options.half_accumulation,
        "cuda.matmul.allow_fp16_accumulation": "float16" in options.half_accumulation,
        "cudnn.benchmark": False,
    }


def _read(path: str) -> Any:
    return operator.attrgetter(path)(torch.backends)


def _write(flags: Mapping[str, bool]) -> None:
    for path, value in flags.items():
        owner, _, flag = path.rpartition(".")
        setattr(_read(owner), flag, value)
    if flags.get("cudnn.allow_tf32") is False and current_flags()["cudnn.allow_tf32"]:
        # That switch only lets cuDNN inherit `torch.backends.fp32_precision`, which may be TF32.
        for owner in ("cudnn.conv", "cudnn.rnn"):
            _read(owner).fp32_precision = "ieee"


def current_flags() -> dict[str, bool]:
    return {
        path: _read(_TF32[path]).fp32_precision == "tf32" if path in _TF32 else _read(path)
        for path in _wanted(RuntimeFlags())
    }


def set_flags(options: RuntimeFlags) -> dict[str, bool]:
    """Allow what the policy allows, and give the flags as they then stand."""
    _write(_wanted(options))
    return current_flags()


@contextlib.contextmanager
def flags_for(options: RuntimeFlags) -> Iterator[None]:
    before = current_flags()
    _write(changes := {path: value for path, value in _wanted(options).items() if value != before[path]})
    try:
        yield
    finally:
        _write({path: before[path] for path in changes})


def flags_source(options: RuntimeFlags) -> str:
    return "".join(f"torch.backends.{path} = {value}\n" for path, value in _wanted(options).items())


def gpu_details() -> dict[str, Any]:
    """What a result records of the GPU that it ran on."""
    return {"device": torch.cuda.get_device_name(), "cuda": torch.version.cuda, **current_flags()}
