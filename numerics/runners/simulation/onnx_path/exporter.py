"""The casts, formulas and constants that torch's ONNX exporter writes in place of an op."""

import math

import torch
from torch import Tensor

from numerics._support.tensors import map_tensors
from numerics._support.torch_internals import with_arguments, without_dispatch_modes
from numerics.policy.catalog.onnx_exporter import WIDENED
from numerics.reference.calls import NamedCall
from numerics.runners.simulation.onnx_path.stage import Respelling, Spelling

aten = torch.ops.aten


def _widened(call: NamedCall) -> Tensor | None:
    asked = call.given.get("dtype")
    dtype = asked or call.first.dtype
    if not dtype.is_floating_point or dtype.itemsize > 2 or "_fused" in str(call.op):
        return None
    args, kwargs = with_arguments(call.op, call.args, call.kwargs, dtype=asked and torch.float32)
    return call.op(*map_tensors(Tensor.float, args), **map_tensors(Tensor.float, kwargs)).to(dtype)


def _cast_afterwards(call: NamedCall) -> Tensor | None:
    """PyTorch casts to a softmax's `dtype` before it, and the exporter after it."""
    dtype = call.given.get("dtype")
    return None if dtype in (None, call.first.dtype) else call.op(call.first, call.given["dim"]).to(dtype)


def _constant(value: float, like: Tensor) -> Tensor:
    return torch.tensor(value, dtype=like.dtype)


def _divided(call: NamedCall) -> Tensor | None:
    values, divisor = call.first, call.given["other"]
    if not isinstance(values, Tensor) or not isinstance(divisor, int | float) or values.itemsize > 2:
        return None
    stored = _constant(divisor, values).item()
    return None if stored == divisor else call.op(values, stored, **call.kwargs)


def _attention(call: NamedCall) -> Tensor | None:
    """Q and K each get the root of the scale, and a mask is the dtype's lowest value, not -inf."""
    given = call.given
    if call.op is not aten.scaled_dot_product_attention.default or given["dropout_p"]:
        return None
    query, key, value, mask = given["query"], given["key"], given["value"], given["attn_mask"]
    if given["enable_gqa"]:
        key, value = (item.repeat_interleave(query.shape[-3] // item.shape[-3], -3) for item in (key, value))
    with without_dispatch_modes():
        length = _constant(query.shape[-1], query)
        root = (1 / length.sqrt() if given["scale"] is None else _constant(given["scale"], query)).sqrt()
    scores = (query * root) @ (key.mT * root)
    if given["is_causal"]:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, _constant(0, query), torch.finfo(query.dtype).min)
    weights = (scores if mask is None else scores + mask.to(scores.dtype)).softmax(-1)
    if given["attn_mask"] is not None and given["attn_mask"].dtype == torch.bool:
        weights = weights.masked_fill(weights.isnan(), 0)
    return weights @ value


def _linspace(call: NamedCall) -> Tensor | None:
    """A constant by the time that TensorRT sees it. The exporter works it out in the result's dtype."""
    given = call.given
    dtype = given["dtype"] or torch.get_default_dtype()
    with without_dispatch_modes():
        if not dtype.is_floating_point or given["steps"] < 2 or str(given["device"] or "cpu") != "cpu":
            return call.op(*call.args, **call.kwargs)
        start, end, count = (
            torch.tensor(float(given[key]), dtype=dtype) for key in ("start", "end", "steps")
        )
        index, step = torch.arange(given["steps"]).to(dtype), (end - start) / (count - 1)
        return torch.where(index < count / 2, start + step * index, end - step * (count - 1 - index))


def _running_logsumexp(call: NamedCall) -> Tensor:
    top = call.first.amax(call.given["dim"], keepdim=True)
    return (call.first - top).exp().cumsum(call.given["dim"]).log() + top


def _logaddexp2(call: NamedCall) -> Tensor:
    total = call.first.exp2() + call.given["other"].exp2()
    return total.log() / _constant(math.log(2), total)


def _mean_square(call: NamedCall) -> Tensor:
    gap = call.first - call.given["target"]
    return (lambda squares: squares, torch.mean, torch.sum)[call.given["reduction"]](gap * gap)


_SPELLINGS: dict[str, Spelling] = {
    **dict.fromkeys(WIDENED, _widened),
    **dict.fromkeys(("softmax", "log_softmax"), _cast_afterwards),
    "div": _divided,
    "scaled_dot_product_attention": _attention,
    "linspace": _linspace,
    "mse_loss": _mean_square,
    "logcumsumexp": _running_logsumexp,
    "log_sigmoid": lambda call: call.first.sigmoid().log(),
    "logaddexp": lambda call: (call.first.exp() + call.given["other"].exp()).log(),
    "logaddexp2": _logaddexp2,
    **dict.fromkeys(("log1p", "special_log1p"), lambda call: (call.first + 1).log()),
    **dict.fromkeys(("expm1", "special_expm1"), lambda call: call.first.exp() - 1),
    **dict.fromkeys(("erfc", "special_erfc"), lambda call: 1 - call.first.erf()),
}


def exporter() -> Respelling:
    return Respelling("the ONNX exporter", _SPELLINGS, "measured", "torch 2.13 and onnxscript 0.7, on a CPU")
