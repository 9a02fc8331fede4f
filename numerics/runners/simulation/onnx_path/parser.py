"""The ops that TensorRT's parser builds from several layers in their dtype, or that lose or make a NaN."""

import math

import torch
from torch import Tensor

from numerics.reference.calls import NamedCall
from numerics.runners.simulation.kernels.call import dims_of
from numerics.runners.simulation.onnx_path.stage import Respelling, Spelling


def _values(call: NamedCall) -> Tensor:
    return call.first.to(call.given.get("dtype") or call.first.dtype)


def _summed(call: NamedCall, terms: Tensor) -> Tensor:
    return terms.sum(dims_of(terms, call.given.get("dim")), bool(call.given.get("keepdim")))


def _vector_norm(call: NamedCall) -> Tensor | None:
    order, values = call.given.get("ord", call.given.get("p")), _values(call)
    if order in (None, 2):
        return _summed(call, values * values).sqrt()
    if order == 0 or math.isinf(order):
        return None
    return _summed(call, values.abs()) if order == 1 else _summed(call, values.abs() ** order) ** (1 / order)


def _minimum(call: NamedCall) -> Tensor | None:
    """A NaN gives way to the other operand."""
    other = call.given.get("other")
    if not isinstance(other, Tensor) or not (call.first.isnan().any() or other.isnan().any()):
        return None
    return call.first.fmin(other)


def _clamp(call: NamedCall) -> Tensor | None:
    """A NaN becomes the lower bound, which is the dtype's lowest value where none is given."""
    values = call.first
    if not values.isnan().any():
        return None
    lowest = torch.finfo(values.dtype).min
    return call.op(values.masked_fill(values.isnan(), lowest), *call.args[1:], **call.kwargs)


def resized(result: Tensor) -> Tensor:
    """A linear resize is a + t(b - a), which makes a NaN of an infinity."""
    return result.masked_fill(result.isinf(), math.nan)


def _resize(call: NamedCall) -> Tensor | None:
    return resized(call.op(*call.args, **call.kwargs)) if call.first.isinf().any() else None


_SPELLINGS: dict[str, Spelling] = {
    "logsumexp": lambda call: _summed(call, call.first.exp()).log(),
    "log_softmax": lambda call: _values(call).softmax(call.given["dim"]).log(),
    **dict.fromkeys(("linalg_vector_norm", "norm"), _vector_norm),
    **dict.fromkeys(("minimum", "min"), _minimum),
    **dict.fromkeys(("clamp", "clip", "clamp_min", "clamp_max", "hardtanh", "relu6"), _clamp),
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), _resize),
}


def parser() -> Respelling:
    source = (
        "onnx-tensorrt, onnxOpImporters.cpp. The builder may fuse the layers again. "
        "What Min and Clip make of a NaN, and Resize of an infinity, is from one report each"
    )
    return Respelling("TensorRT's ONNX parser", _SPELLINGS, "source", source)
