"""Pools."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from numerics.onnx.ops.refusals import Unsupported
from numerics.onnx.ops.registry import NodeCall, listed, op, ops
from numerics.onnx.ops.windows import SlidingWindow, padded


def _overhang(x: Tensor, window: SlidingWindow, ceil_mode: int) -> list[int]:
    """The padding at the end of each axis, with what the last window needs under `ceil_mode`."""
    amounts = []
    for size, span, step, before, after in zip(
        x.shape[2:], window.spans, window.strides, window.before, window.after, strict=True
    ):
        last = -(-(before + size + after - span) // step) * step
        amounts.append(last + span - before - size if ceil_mode and last < before + size else after)
    return amounts


def _native(window: SlidingWindow) -> bool:
    """Whether torch's pools take this padding."""
    halves = (2 * pad <= width for pad, width in zip(window.before, window.kernel, strict=True))
    return window.before == window.after and all(halves)


def _patches(x: Tensor, window: SlidingWindow) -> Tensor:
    """The elements of each window, along a new last axis."""
    for axis, (span, step, gap) in enumerate(
        zip(window.spans, window.strides, window.dilations, strict=True)
    ):
        x = x.unfold(2 + axis, span, step)[..., ::gap]
    return x.flatten(-len(window.kernel))


@op("MaxPool")
def _max_pool(
    x: Tensor,
    *,
    at: NodeCall,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    storage_order: int = 0,
    strides: Sequence[int] = (),
) -> Any:
    window = SlidingWindow.over(x, kernel_shape, strides, dilations, pads, auto_pad)
    if _native(window) and x.is_floating_point() and not at.wants(1):
        pool = getattr(torch, f"max_pool{x.ndim - 2}d")
        return pool(x, window.kernel, window.strides, window.before, window.dilations, bool(ceil_mode))
    after = _overhang(x, window, ceil_mode)
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    patches = _patches(padded(x, window.before, after, lowest), window)
    if not at.wants(1):
        return patches.amax(-1)
    order = [0, 1, *(reversed(range(2, x.ndim)) if storage_order else range(2, x.ndim))]
    places = torch.arange(x.numel()).reshape([x.shape[axis] for axis in order]).permute(order)
    values, picked = patches.max(-1)
    return values, _patches(padded(places, window.before, after), window).gather(-1, picked[..., None])[
        ..., 0
    ]


@op("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = SlidingWindow.over(x, kernel_shape, strides, dilations, pads, auto_pad)
    if _native(window) and max(window.dilations) == 1 and x.ndim < 5:
        pool = getattr(functional, f"avg_pool{x.ndim - 2}d")
        return pool(x, window.kernel, window.strides, window.before, bool(ceil_mode), bool(count_include_pad))
    after = _overhang(x, window, ceil_mode)
    if count_include_pad and after != window.after and max(window.dilations) > 1:
        raise Unsupported("dilated windows past the padding, which ONNX and its runtime count differently")
    counted = padded(
        torch.ones_like(x[:1, :1], dtype=torch.int64), window.before, window.after, count_include_pad
    )
    counted = padded(counted, [0] * len(after), [a - b for a, b in zip(after, window.after, strict=True)])
    return _patches(padded(x, window.before, after), window).sum(-1) / _patches(counted, window).sum(-1)


@op("LpPool")
def _lp_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    p: int = 2,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = SlidingWindow.over(x, kernel_shape, strides, dilations, pads, auto_pad)
    patches = _patches(padded(x, window.before, _overhang(x, window, ceil_mode)), window)
    return torch.linalg.vector_norm(patches, p, -1)


@op("MaxUnpool")
def _max_unpool(
    x: Tensor,
    indices: Tensor,
    shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = SlidingWindow.over(x, kernel_shape, strides, (), pads, "NOTSET")
    axes = zip(x.shape[2:], window.strides, window.kernel, window.before, window.after, strict=True)
    sizes = [
        *x.shape[:2],
        *((size - 1) * step + width - before - after for size, step, width, before, after in axes),
    ]
    if shape is not None and listed(shape) != sizes:
        raise Unsupported("a larger output_shape, for which ONNX and its runtime count indices differently")
    return x.new_zeros(math.prod(sizes)).scatter(0, indices.flatten(), x.flatten()).reshape(sizes)


@op("Col2Im")
def _columns_to_image(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = SlidingWindow.over(x, listed(block_shape), strides, dilations, pads, "NOTSET")
    sizes = [sum(entry) for entry in zip(listed(image_shape), window.before, window.after, strict=True)]
    places = _patches(torch.arange(math.prod(sizes)).reshape(1, 1, *sizes), window).movedim(-1, 0).flatten()
    terms = x.reshape(len(x), -1, len(places))
    image = x.new_zeros(*terms.shape[:2], math.prod(sizes)).index_add(2, places, terms).unflatten(2, sizes)
    return padded(image, [-number for number in window.before], [-number for number in window.after])


@op("GlobalLpPool")
def _global_norm(x: Tensor, *, p: float = 2) -> Tensor:
    return torch.linalg.vector_norm(x, p, list(range(2, x.ndim)), True)


ops(
    {
        "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), True),
        "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), True),
    }
)
