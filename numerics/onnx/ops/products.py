"""Matrix products and convolutions."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from numerics._support.long_convolutions import conv1d
from numerics.onnx.ops.dtypes import as_dtype
from numerics.onnx.ops.refusals import choose
from numerics.onnx.ops.registry import op, ops
from numerics.onnx.ops.windows import SPARE_FIRST, SlidingWindow, padded

ops(
    {
        "MatMul": torch.matmul,
        "Einsum": lambda *terms, equation: as_dtype(torch.einsum(equation, *terms), terms[0].dtype),
        "Det": lambda x: torch.linalg.det(x),
    }
)


def plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


@op("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, c = a.mT if transA and a.ndim > 1 else a, c if beta else None
    if transB and alpha == beta == 1 and (c is None or c.shape == b.shape[:1]):
        return functional.linear(a, b, c)
    b = b.t() if transB else b
    if a.is_floating_point() and a.ndim == 2 and (c is not None or alpha != 1):
        return torch.addmm(a.new_zeros(()) if c is None else c, a, b, alpha=alpha, beta=beta)
    y = a @ b if alpha == 1 else a @ b * alpha
    return as_dtype(plus(y, c if c is None or beta == 1 else c * beta), a.dtype)


@op("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = SlidingWindow.over(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    padding = window.before
    if window.before != window.after:
        x, padding = padded(x, window.before, window.after), [0] * len(padding)
    convolve = conv1d if x.ndim == 3 else getattr(torch, f"conv{x.ndim - 2}d")
    return convolve(x, weight, bias, window.strides, padding, window.dilations, group)


@op("ConvTranspose")
def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window, rank = SlidingWindow.over(x, weight.shape[2:], strides, dilations, pads, "NOTSET"), x.ndim - 2
    before, after, extra = window.before, window.after, list(output_padding or [0] * rank)
    if output_shape or auto_pad not in ("NOTSET", "VALID", ""):
        first = choose("auto_pad", auto_pad, {**SPARE_FIRST, "NOTSET": 1, "VALID": 1, "": 1})
        for axis, (size, step, span) in enumerate(
            zip(x.shape[2:], window.strides, window.spans, strict=True)
        ):
            wanted = output_shape[axis - rank] if output_shape else size * step
            total = (size - 1) * step + span + extra[axis] - wanted
            before[axis] = max(0, (total + first) // 2)
            after[axis] = total - before[axis] if output_shape else max(0, total - before[axis])
    convolve = getattr(torch, f"conv_transpose{rank}d")
    spare = [more + start - end for more, start, end in zip(extra, before, after, strict=True)]
    if all(0 <= number < step for number, step in zip(spare, window.strides, strict=True)):
        return convolve(x, weight, bias, window.strides, before, spare, group, window.dilations)
    whole = convolve(x, weight, None, window.strides, 0, 0, group, window.dilations)
    y = padded(
        whole, [-number for number in before], [more - end for more, end in zip(extra, after, strict=True)]
    )
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)
