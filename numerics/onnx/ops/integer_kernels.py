"""Ops that compute on quantised integers.

Their products go through float64, which holds every such sum exactly, and has a fast kernel on every device.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from numerics.onnx.ops.fused_attention import attention
from numerics.onnx.ops.movement import flatten
from numerics.onnx.ops.norms import per_channel
from numerics.onnx.ops.pointwise import activated
from numerics.onnx.ops.pooling import average_pool
from numerics.onnx.ops.products import conv, plus
from numerics.onnx.ops.quantize import centred, dequantized, quantize_dynamically, quantized
from numerics.onnx.ops.refusals import Unsupported
from numerics.onnx.ops.registry import NodeCall, op, ops


def _by_row(values: Any) -> Any:
    if values is None or values.ndim > 1:
        return values
    return values.reshape(()) if values.numel() == 1 else values[:, None]


@op("MatMulInteger")
def _matmul(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return (centred(a, _by_row(a_zero)).double() @ centred(b, b_zero).double()).int()


@op("ConvInteger")
def _conv(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **options: Any
) -> Tensor:
    w = centred(w, None if w_zero is None else w_zero.reshape(-1, *[1] * (w.ndim - 1)))
    return conv(centred(x, x_zero).double(), w.double(), **options).int()


def _scaled(total: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """In float32, as 16 bits hold neither the sum nor the product of two scales."""
    return total.float() * (first.float() * second.float())


@op("QLinearMatMul")
def _linear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    if a.is_floating_point() or b.is_floating_point() or zero.is_floating_point():
        raise Unsupported("float8 operands")
    y = _scaled(_matmul(a, b, a_zero, b_zero), _by_row(a_scale), b_scale)
    return quantized(y, _by_row(scale.float()), _by_row(zero), zero.dtype)


@op("QLinearConv")
def _linear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **options: Any,
) -> Tensor:
    total = plus(_conv(x, w, x_zero, w_zero, **options), None if bias is None else per_channel(bias, x))
    return quantized(_scaled(total, x_scale, per_channel(w_scale, x)), scale, zero, zero.dtype)


@op("com.microsoft::MatMulIntegerToFloat")
def _matmul_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    return plus(_scaled(_matmul(a, b, a_zero, b_zero), a_scale, b_scale).to(a_scale.dtype), bias)


@op("com.microsoft::DynamicQuantizeMatMul")
def _dynamic_matmul(
    x: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    a, a_scale, a_zero = quantize_dynamically(x)
    return _matmul_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias)


@op("com.microsoft::QGemm")
def _gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    total = plus(_matmul(a.t() if transA else a, b.t() if transB else b, a_zero, b_zero), bias)
    y = _scaled(total, a_scale * alpha, b_scale)
    return y if scale is None or zero is None else quantized(y, scale, zero, zero.dtype)


@op("com.microsoft::QAttention")
def _attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    at: NodeCall,
    **options: Any,
) -> Any:
    packed = _matmul_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return attention(packed, None, None, mask, past, at=at, **options)


def _in_floats(compute: Callable[..., Tensor], operands: int = 1) -> Callable[..., Tensor]:
    """An op that takes each operand with its scale and zero point, and then those of its result."""

    def wrapped(*inputs: Any, **options: Any) -> Tensor:
        given: list[Any] = [*inputs, None]
        floats = [dequantized(*given[start : start + 3]) for start in range(0, 3 * operands, 3)]
        scale, zero = given[3 * operands : 3 * operands + 2]
        return quantized(compute(*floats, **options), scale, zero, inputs[0].dtype)

    return wrapped


def _pool(x: Tensor, *, channels_last: int = 0, **options: Any) -> Tensor:
    x = x.movedim(-1, 1) if channels_last else x
    y = average_pool(x, **options) if options else x.mean(list(range(2, x.ndim)), True)
    return y.movedim(1, -1) if channels_last else y


def _softmax(x: Tensor, *, opset: int, axis: int = -1) -> Tensor:
    return x.softmax(axis) if opset >= 13 else flatten(x, axis=axis).softmax(1).reshape(x.shape)


@op("com.microsoft::QLinearConcat")
def _concat(scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    parts = [dequantized(*inputs[start : start + 3]) for start in range(0, len(inputs), 3)]
    return quantized(torch.cat(parts, axis), scale, zero, zero.dtype)


ops(
    {
        "com.microsoft::QLinearAdd": _in_floats(lambda a, b: a + b, 2),
        "com.microsoft::QLinearMul": _in_floats(lambda a, b: a * b, 2),
        "com.microsoft::QLinearSigmoid": _in_floats(lambda x: x.sigmoid()),
        "com.microsoft::QLinearLeakyRelu": _in_floats(
            lambda x, alpha=0.01: activated("LeakyRelu", x, [alpha])
        ),
        "com.microsoft::QLinearSoftmax": _in_floats(_softmax),
        "com.microsoft::QLinearAveragePool com.microsoft::QLinearGlobalAveragePool": _in_floats(_pool),
    }
)
