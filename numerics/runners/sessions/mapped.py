"""Handing weights to a worker as places in files, which it maps in place of reading a copy of its own."""

import contextlib
import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_LARGE = 1 << 20
"""A parameter of fewer bytes goes through the pipe."""
_CHUNK = 1 << 22
_REGION = re.compile(r"^(\w+)-(\w+) \S+ (\w+) \S+ \d+ +(/.*)$", re.MULTILINE)


@dataclass(frozen=True)
class _File:
    """Arrives as its bytes, mapped. What the worker writes to them stays in the worker."""

    path: str
    is_spare: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _mapped, (self.path, self.is_spare)


def _mapped(path: str, is_spare: bool) -> Any:
    storage = torch.UntypedStorage.from_file(path, False, Path(path).stat().st_size)
    if is_spare:
        with contextlib.suppress(OSError):  # Windows keeps a mapped file until the worker has ended.
            Path(path).unlink()
    return storage


def _parameter(
    file: torch.UntypedStorage, start: int, form: tuple[Any, ...], state: dict[str, Any]
) -> Tensor:
    size, dtype, shape, strides, requires_grad = form
    values = torch.empty(0, dtype=dtype).set_(file[start : start + size], 0, shape, strides)
    parameter = nn.Parameter(values, requires_grad)
    vars(parameter).update(state)
    return parameter


class Mapper:
    """For one request to one worker."""

    def __init__(self, scratch: str) -> None:
        self._scratch = scratch
        self._files: dict[str, _File] = {}
        self._regions: list[tuple[int, int, int, str]] | None = None

    def reduced(self, value: Any) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
        """How to pickle a large parameter: by the file that it lies in, or else by one written for it."""
        if type(value) is not nn.Parameter or (content := _content(value)) is None:
            return None
        if place := self._own_place(content) or self._new_place(content):
            form = value.nbytes, value.dtype, value.shape, value.stride(), value.requires_grad
            return _parameter, (*place, form, vars(value))
        return None

    def _own_place(self, content: np.ndarray) -> tuple[_File, int] | None:
        if self._regions is None:
            self._regions = _regions()
        address = content.ctypes.data
        for low, high, offset, path in self._regions:
            if low <= address < high and _holds(path, offset + address - low, content):
                return self._files.setdefault(path, _File(path)), offset + address - low
        return None

    def _new_place(self, content: np.ndarray) -> tuple[_File, int] | None:
        """None where the disk is full."""
        with (
            contextlib.suppress(OSError),
            tempfile.NamedTemporaryFile(dir=self._scratch, delete=False) as file,
        ):
            try:
                file.write(content.data)
                file.flush()
            except OSError:
                Path(file.name).unlink()
                raise
            return _File(file.name, is_spare=True), 0
        return None


def _content(tensor: Tensor) -> np.ndarray | None:
    """The bytes of a large CPU tensor as they lie in memory, if there are no gaps between them."""
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_quantized or tensor.nbytes < _LARGE:
        return None
    in_order = tensor.detach().permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    if not in_order.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return None
    return in_order.view(-1).view(torch.uint8).numpy()


def _regions() -> list[tuple[int, int, int, str]]:
    """Where Linux says so, each mapped range of addresses, with its place in its file."""
    with contextlib.suppress(OSError):
        found = _REGION.findall(os.fsdecode(Path("/proc/self/maps").read_bytes()))
        return [(int(low, 16), int(high, 16), int(offset, 16), path) for low, high, offset, path in found]
    return []


def _holds(path: str, start: int, content: np.ndarray) -> bool:
    """Whether the file still has these bytes. The weight may have been changed since, and so may the file."""
    with contextlib.suppress(OSError):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                file.seek(start)
                parts = (content[at : at + _CHUNK] for at in range(0, len(content), _CHUNK))
                return all(file.read(len(part)) == part.tobytes() for part in parts)
    return False
