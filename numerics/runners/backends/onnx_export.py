"""A job as an ONNX file: the user's own, or else an export."""

from pathlib import Path

import torch

from numerics._support.torch_internals.onnx_registry import one_onnx_registry
from numerics.runners.backends.base import Job


def export_onnx(job: Job, folder: Path) -> Path:
    """An export is `model.onnx`, with its weights beside it, as `torch.onnx.export` writes by default."""
    if job.file:
        return job.file.path
    with one_onnx_registry():
        exported = torch.onnx.export(
            job.exported(),
            dynamo=True,
            verbose=False,
            input_names=[f"input{index}" for index in range(len(job.example.tensors))],
        )
    assert exported is not None
    path = folder / "model.onnx"
    exported.save(path, external_data=True)
    return path


def input_index(job: Job, name: str) -> int:
    """The place among the program's inputs of the one that has this name in the file."""
    return job.file.inputs[name] if job.file else int(name.removeprefix("input"))
