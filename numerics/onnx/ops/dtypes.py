"""ONNX's dtypes and tensors as torch's."""

import re
import warnings

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir import DataType
from torch import Tensor

from numerics._support.torch_internals import without_dispatch_modes
from numerics.onnx.ops.refusals import Unsupported

_RENAMED = {
    "FLOAT": "float32",
    "DOUBLE": "float64",
    "FLOAT8E4M3FN": "float8_e4m3fn",
    "FLOAT8E4M3FNUZ": "float8_e4m3fnuz",
    "FLOAT8E5M2": "float8_e5m2",
    "FLOAT8E5M2FNUZ": "float8_e5m2fnuz",
    "FLOAT8E8M0": "float8_e8m0fnu",
}
_ALIKE = "BOOL FLOAT16 BFLOAT16 INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 COMPLEX64 COMPLEX128"
ONNX_DTYPES: dict[torch.dtype, DataType] = {
    getattr(torch, _RENAMED.get(name, name.lower())): DataType[name] for name in (*_ALIKE.split(), *_RENAMED)
}
_NARROW = {"INT": torch.int8, "UINT": torch.uint8, "FLOAT": torch.float8_e4m3fn}
CARRIERS: dict[DataType, torch.dtype] = {
    code: _NARROW[match[1]]
    for code in DataType
    if (match := re.fullmatch(r"(U?INT|FLOAT)[246](E.M.)?", code.name))
}
"""torch computes in nothing narrower than a byte. These are held, unpacked, in a dtype that fits them."""
TORCH_DTYPES: dict[DataType, torch.dtype] = {code: dtype for dtype, code in ONNX_DTYPES.items()} | CARRIERS


def torch_dtype(code: int) -> torch.dtype:
    if code not in TORCH_DTYPES:
        name = next((value.name.lower() for value in DataType if value == code), code)
        raise Unsupported(f"the dtype {name}")
    return TORCH_DTYPES[code]


def tensor_of(tensor: ir.TensorProtocol) -> Tensor:
    """The tensor, on the same memory where that is aligned. Nothing may write to it."""
    dtype, array = torch_dtype(tensor.dtype), tensor.numpy()
    array = np.require(array, requirements=["C", "A"])
    if tensor.dtype in CARRIERS:
        array = array.astype(np.float32).astype(ONNX_DTYPES[dtype].numpy())
    with warnings.catch_warnings(), without_dispatch_modes():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        if array.dtype.isbuiltin == 2:  # NumPy's own dtypes give 1. These come from ml_dtypes.
            return torch.from_numpy(array.view(f"u{array.itemsize}")).view(dtype)
        return torch.from_numpy(array)


def as_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    """With no op in the trace where there is nothing to change."""
    return x if x.dtype == dtype else x.to(dtype)
