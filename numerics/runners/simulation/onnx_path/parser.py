"""The ops that TensorRT's ONNX parser builds from several layers, each of which stores its input's dtype."""

import math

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


_SPELLINGS: dict[str, Spelling] = {
    "logsumexp": lambda call: _summed(call, call.first.exp()).log(),
    "log_softmax": lambda call: _values(call).softmax(call.given["dim"]).log(),
    **dict.fromkeys(("linalg_vector_norm", "norm"), _vector_norm),
}


def parser() -> Respelling:
    source = "onnx-tensorrt, onnxOpImporters.cpp. The builder may fuse the layers again"
    return Respelling("TensorRT's ONNX parser", _SPELLINGS, "source", source)
