"""Tensors as plain bytes in a NumPy archive, which holds any dtype and never runs pickle."""

import io

import numpy as np
import torch
from torch import Tensor

from numerics._support.formats.floats import name_of
from numerics._support.tensors import copy_of
from numerics.model.program.digests import bytes_of
from numerics.runners.recording.entries import Stored


class Packer:
    """Collects the tensors of one entry."""

    def __init__(self) -> None:
        self._arrays: dict[str, np.ndarray] = {}

    def add(self, tensor: Tensor) -> Stored:
        """Row k holds byte k of every element, since like bytes compress well together."""
        name, dense = str(len(self._arrays)), copy_of(tensor.to_dense())
        self._arrays[name] = np.ascontiguousarray(bytes_of(dense).reshape(-1, dense.itemsize).T)
        return Stored(array=name, dtype=name_of(dense.dtype), shape=dense.shape, strides=dense.stride())

    def packed(self) -> bytes | None:
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **self._arrays)  # type: ignore[arg-type]
        return buffer.getvalue() if self._arrays else None


class Unpacker:
    """Gives back the tensors of one entry."""

    def __init__(self, data: bytes | None) -> None:
        self._arrays = np.load(io.BytesIO(data), allow_pickle=False) if data else {}

    def tensor(self, stored: Stored) -> Tensor:
        dtype = getattr(torch, stored.dtype)
        result = torch.empty_strided(stored.shape, stored.strides, dtype=dtype)
        if not result.numel():
            return result
        flat = torch.from_numpy(self._arrays[stored.array].T.flatten())
        return result.copy_(flat.view(dtype).reshape(stored.shape))
