"""Reading a saved `torch.export` program."""

import zipfile
from pathlib import Path

import torch
from torch.export import ExportedProgram

from numerics._support.errors import TargetError, summarize
from numerics._support.ledger import note_read
from numerics._support.torch_internals.saved_programs import load_on_cpu
from numerics.model.capture.devices import CPU, moved_copy
from numerics.model.program.state import contained


def read_exported(path: Path, as_saved: bool = False) -> ExportedProgram:
    """With no GPU, one that was saved on CUDA is opened on the CPU, unless it must run `as_saved`."""
    if not path.is_file():
        raise TargetError(f"there is no file {path}. Check the path.")
    note_read(path)
    try:
        with zipfile.ZipFile(path) as archive:  # Torch reads the weights without their checksums.
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"{damaged} is damaged")
        with contained(0):  # Torch logs a traceback for a file that it cannot read.
            exported, is_moved = (
                (torch.export.load(path), False) if torch.cuda.is_available() else load_on_cpu(path)
            )
    except Exception as error:
        raise TargetError(
            f"{path} is not a whole exported program ({summarize(error, 160)}). "
            "Save it with torch.export.save."
        ) from error
    if is_moved and as_saved:
        raise TargetError(
            f"{path} was saved on CUDA, and there is no GPU here. Give it as the target instead."
        )
    return moved_copy(exported, CPU) if is_moved else exported
