"""A program as Torch-TensorRT takes it."""

from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from numerics.model.program.nodes import reshape_for_view
from numerics.runners.backends.base import Job
from numerics.runners.backends.survey import mark_origins


def exported_on(job: Job, device: torch.device) -> tuple[ExportedProgram, tuple[Tensor, ...]]:
    """The program exported for `device` with its origins marked, and its inputs there."""
    module = job.program.module_on(device)
    reshape_for_view(module.graph)  # A device's kernels may give other strides than the CPU's did.
    mark_origins(module.graph)
    module.recompile()
    inputs = dense_copies(job.example.tensors, device)
    open_sizes = tuple(_open_sizes(*entry) for entry in job.ranges()) if job.serves else None
    return torch.export.export(module, inputs, dynamic_shapes=open_sizes, strict=False), inputs


def _open_sizes(smallest: tuple[int, ...], largest: tuple[int, ...]) -> dict[int, Any] | None:
    """Torch-TensorRT reads its profiles from the bounds of the exported sizes."""
    sizes = enumerate(zip(smallest, largest, strict=True))
    return {
        dim: torch.export.Dim.AUTO(min=low, max=high) for dim, (low, high) in sizes if low != high
    } or None


def dense_copies(tensors: tuple[Tensor, ...], device: torch.device) -> tuple[Tensor, ...]:
    """Fresh copies, since an engine takes no strides and needs aligned memory."""
    return tuple(tensor.to(device, memory_format=torch.contiguous_format, copy=True) for tensor in tensors)
