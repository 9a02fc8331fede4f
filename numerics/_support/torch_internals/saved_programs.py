"""Opening an exported program that was saved on a GPU, on a machine that has none."""

import functools
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram


def load_on_cpu(path: Path) -> tuple[ExportedProgram, bool]:
    """The program, and whether it was saved on CUDA. `torch.export.load` has no `map_location`."""
    from torch._export.serde import serialize
    from torch.export.pt2_archive import _package

    cpu, saved_on = torch.device("cpu"), set()

    def instead(device: Any) -> torch.device:
        saved_on.add(device.type)
        return cpu

    with (
        mock.patch.object(serialize, "deserialize_device", instead),
        mock.patch.object(_package, "deserialize_device", instead, create=True),
        mock.patch.object(torch, "load", functools.partial(torch.load, map_location=cpu)),
    ):
        return torch.export.load(path), "cuda" in saved_on
