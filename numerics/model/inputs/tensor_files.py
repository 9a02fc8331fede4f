"""Tensors from a data file or a folder of them. No reader here runs pickled code."""

import contextlib
import io
import re
import zipfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from numerics._support.errors import NumericsError, TargetError, summarize
from numerics._support.formats.floats import name_of
from numerics._support.ledger import note_read

UNNAMED_BYTES = torch.bits8
"""What NumPy saves of most of ml_dtypes' 8-bit types: their bits, and not which type they were."""
UNNAMED_FORMAT = "is in an 8-bit format that NumPy does not record. Save it as .safetensors, or in float32."
_E5M2 = b"{'descr': '<f1'"
"""How the header of ml_dtypes' float8_e5m2 starts, which NumPy writes and cannot read."""


def from_numpy(array: np.ndarray) -> Tensor:
    if array.dtype.kind in "Vf" and array.dtype.itemsize == 1 and not array.dtype.names:
        if array.dtype.type is np.void:
            return torch.from_numpy(array.view(np.uint8).copy()).view(UNNAMED_BYTES)
        return torch.from_numpy(array.astype(np.float32))  # Which holds every value of each.
    if array.dtype.kind == "V" and array.dtype.itemsize == 2 and not array.dtype.names:
        return torch.from_numpy(array.view(np.uint16).copy()).view(torch.bfloat16)  # As ml_dtypes saves it.
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))


def load_numpy(file: IO[bytes]) -> Tensor | dict[str, Tensor]:
    if not _start_of(file).startswith(b"PK"):
        return _load_array(file)
    with zipfile.ZipFile(file) as archive:
        return {name.removesuffix(".npy"): _load_array(archive.open(name)) for name in archive.namelist()}


def _load_array(file: IO[bytes]) -> Tensor:
    if _E5M2 not in _start_of(file):
        return from_numpy(np.load(file, allow_pickle=False))
    as_bytes = io.BytesIO(file.read().replace(_E5M2, b"{'descr': '|u1'", 1))
    return from_numpy(np.load(as_bytes, allow_pickle=False)).view(torch.float8_e5m2)


def _start_of(file: IO[bytes]) -> bytes:
    start = file.read(32)
    file.seek(0)
    return start


def load_torch(file: Path | io.BytesIO) -> Any:
    return torch.load(file, map_location="cpu", weights_only=True)


def _read_numpy(path: Path) -> Any:
    with path.open("rb") as file:
        return load_numpy(file)


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    """In the natural order of their names, since the format keeps no order."""
    tensors = safetensors.torch.load_file(path)
    return {name: tensors[name] for name in sorted(tensors, key=natural_key)}


_READERS: dict[str, Callable[[Path], Any]] = {
    ".npy": _read_numpy,
    ".npz": _read_numpy,
    ".safetensors": _read_safetensors,
    ".pt": load_torch,
    ".pth": load_torch,
}
JSON = ".json"
SUFFIXES = (*_READERS, JSON)
"""Those that `read_tensors` takes, and that of Polygraphy's and trtexec's files."""


def read_tensors(path: Path) -> Any:
    """A tensor, or the tuple or dict of them that the file holds."""
    with reading(path):
        return _READERS[path.suffix.lower()](path)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read `path` into an error that names it."""
    if not path.is_file():
        raise TargetError(f"there is no file {path}. Check the path.")
    note_read(path)
    try:
        yield
    except NumericsError:
        raise
    except Exception as error:
        is_pickle = "pickle" in repr(error).lower()
        cause = "it is damaged or holds pickled objects" if is_pickle else summarize(error, 160)
        raise TargetError(
            f"{path} cannot be read as {path.suffix}: {cause}. Save plain tensors again."
        ) from error


def natural_key(name: str) -> tuple[list[Any], str]:
    """Sorts `2` before `10`."""
    parts = re.split(r"(\d+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def files_in(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """The folder's own files with those suffixes, in natural order. Hidden files are left out."""
    try:
        paths = [path for path in folder.iterdir() if path.suffix.lower() in suffixes and not path.is_dir()]
    except OSError as error:
        raise TargetError(f"{folder} cannot be read ({error.strerror}). Check the path.") from None
    shown = (path for path in paths if not path.name.startswith("."))
    return sorted(shown, key=lambda path: (natural_key(path.stem), path.suffix))


def converted(value: Tensor, dtype: torch.dtype, what: str, taker: str = "the model") -> Tensor:
    """`value` in `dtype`. Floats may be rounded to other floats; any other change of a value is refused."""
    if value.dtype == UNNAMED_BYTES:
        if dtype.is_floating_point and dtype.itemsize == 1:
            return value.view(dtype)
        raise TargetError(f"{what} {UNNAMED_FORMAT}")
    if value.dtype == dtype:
        return value
    problem = f"{what} is {name_of(value.dtype)}, and {taker} takes {name_of(dtype)}"
    if value.is_complex() and not dtype.is_complex:
        raise TargetError(f"{problem}, which has no imaginary part. Give real values.")
    result = value.to(dtype)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    before, after = value.to(wide), result.to(wide)
    if (value.is_floating_point() or value.is_complex()) and (dtype.is_floating_point or dtype.is_complex):
        lost = before.isfinite() & ~after.isfinite()
    else:
        lost = before != after
    if lost.any():
        first = value.reshape(-1)[int(lost.reshape(-1).byte().argmax())].item()
        raise TargetError(f"{problem}, which cannot hold its value {first}. Correct the values.")
    return result
