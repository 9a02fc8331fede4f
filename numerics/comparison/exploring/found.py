"""`--found`: failing calls as files that `--samples` reads, with their strides."""

import hashlib
import io
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from numerics._support.errors import NumericsError
from numerics._support.files import write_atomically
from numerics._support.ledger import note_written
from numerics.model.program.sample import Sample

_PLAIN = torch.Tensor, bool, int, float, str, type(None)


def checked_folder(folder: Path) -> Path:
    """Refuse now a folder that cannot be made, so that long work is not lost on it later."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise NumericsError(
            f"cannot write into {folder}: {nearest} is no folder that takes files. Name another."
        )
    return folder


def write_calls(folder: Path, samples: Sequence[Sample], names: Sequence[str]) -> Path:
    """Gives the file of the last. They are named for their content, so that none replaces another call."""
    contents = [_saved(sample, names) for sample in samples]
    digest = hashlib.sha256(b"".join(contents)).hexdigest()[:10]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise NumericsError(f"cannot make {folder}: {error.strerror}. Name another folder.") from None
    for number, content in enumerate(contents, start=1):
        write_atomically(path := folder / f"call-{digest}{f'-{number}' * (len(contents) > 1)}.pt", content)
        note_written(path)
    return path


def _saved(sample: Sample, names: Sequence[str]) -> bytes:
    """As `(args, kwargs)`. With objects among them, as its tensors by name, since no reader runs code."""
    call, buffer = (sample.args, dict(sample.kwargs)), io.BytesIO()
    torch.save(call if _is_plain(call) else dict(zip(names, sample.tensors, strict=True)), buffer)
    return buffer.getvalue()


def _is_plain(value: object) -> bool:
    if type(value) in (tuple, list, dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))  # type: ignore[call-overload]
    return type(value) in _PLAIN
