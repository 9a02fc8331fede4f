"""A job as an ONNX file: the user's own, or else an export."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.torch_internals.onnx_registry import one_onnx_registry
from numerics.model.program.files import OnnxJob
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.model.program.weights import Weights
from numerics.runners.backends.base import Job
from numerics.runners.backends.options import RuntimeFlags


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


def file_job(model: Any, feeds: Mapping[str, Tensor], options: RuntimeFlags | None = None) -> Job:
    """A job to build an `OnnxModel` and not to run it. It is saved anew, so that its nodes have our names."""
    from numerics.onnx.model import OnnxModel

    saved, graph = OnnxModel(model.ir, model.name), fx.Graph()
    graph.output(())
    outputs = tuple(str(value.name) for value in saved.ir.graph.outputs)
    file = OnnxJob(Path(saved), {name: at for at, name in enumerate(feeds)}, outputs, saved.data, saved)
    nothing = Program(graph, Weights(), (), model.dtype)
    return Job(nothing, Sample(tuple(feeds.values())), options or RuntimeFlags(), file=file)


def input_index(job: Job, name: str) -> int:
    """The place among the program's inputs of the one that has this name in the file."""
    return job.file.inputs[name] if job.file else int(name.removeprefix("input"))
