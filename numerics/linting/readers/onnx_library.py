"""What the ONNX reader needs of the onnx package.

Importing the package takes longer than linting 10,000 nodes, nearly all of it to register ml_dtypes with
NumPy. So its messages and native code are loaded by themselves, and the rest only for a model that needs it.
"""

import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

import numpy as np


def _parts(*names: str) -> list[Any]:
    # A process with torch is not the reader's own, and its other users of onnx get the package as it is.
    spec = None if {"onnx", "torch"} & sys.modules.keys() else importlib.util.find_spec("onnx")
    if spec:
        sys.modules["onnx"] = importlib.util.module_from_spec(spec)
    try:
        return [importlib.import_module(f"onnx.{name}") for name in names]
    finally:
        if spec:
            del sys.modules["onnx"]


protos, _native = _parts("onnx_ml_pb2", "onnx_cpp2py_export")
InferenceError, ValidationError = _native.shape_inference.InferenceError, _native.checker.ValidationError

_RAW = {1: "<f4", 2: "u1", 3: "i1", 6: "<i4", 7: "<i8", 9: "?", 10: "<f2", 11: "<f8"}
_LISTED = {1: "float_data", 7: "int64_data"}
_FIELDS = {1: "f", 2: "i", 3: "s", 4: "t", 5: "g", 11: "sparse_tensor"}
_REPEATED = {6: "floats", 7: "ints", 8: "strings"}


@functools.cache
def is_defined(op: str, domain: str) -> bool:
    return bool(_native.defs.has_schema(op, domain))


def with_types(model: Any, strict: bool) -> Any:
    """`onnx.shape_inference.infer_shapes`, with its three checks on or off together."""
    inferred = _native.shape_inference.infer_shapes(model.SerializeToString(), strict, strict, strict)
    return protos.ModelProto.FromString(inferred) if isinstance(inferred, bytes) else inferred


def inlined(model: Any, convert: bool) -> Any:
    import onnx.inliner

    return onnx.inliner.inline_local_functions(model, convert)


def value_of(attribute: Any) -> Any:
    if attribute.type in _REPEATED:
        return list(getattr(attribute, _REPEATED[attribute.type]))
    return getattr(attribute, _FIELDS[attribute.type]) if attribute.type in _FIELDS else None


def is_external(tensor: Any) -> bool:
    return bool(tensor.data_location == protos.TensorProto.EXTERNAL)


def array_of(tensor: Any, folder: Path) -> Any:
    kind, raw = tensor.data_type, tensor.raw_data
    if raw and kind in _RAW and not is_external(tensor):
        return np.frombuffer(raw, _RAW[kind]).reshape(tensor.dims)
    if kind in _LISTED and not is_external(tensor):
        return np.array(getattr(tensor, _LISTED[kind]), _RAW[kind]).reshape(tensor.dims)
    import onnx

    loaded = (
        protos.TensorProto()
    )  # A message keeps all its memory for life, so the model must not get the data.
    loaded.CopyFrom(tensor)
    return onnx.numpy_helper.to_array(loaded, str(folder))


def tensor_of(array: Any, name: str = "") -> Any:
    kind = next((kind for kind, code in _RAW.items() if np.dtype(code) == array.dtype), None)
    if kind:
        return protos.TensorProto(name=name, dims=array.shape, data_type=kind, raw_data=array.tobytes())
    import onnx

    return onnx.numpy_helper.from_array(array, name)
