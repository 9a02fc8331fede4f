"""Matrix products with a 16-bit accumulator, and convolutions as matrix products."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_PANEL = 1 << 16
"""So many results are summed at a time, so that they stay in a core's own cache."""
_COLUMNS, _LARGEST_FACTOR = 256, 1 << 20


def blocked_matmul(left: Tensor, right: Tensor, accumulator: torch.dtype, block: int) -> Tensor:
    """`left @ right` as tensor cores sum it: `block` products are added wide, and the total is rounded."""
    (height, terms), width = left.shape[-2:], right.shape[-1]
    if terms != right.shape[-2] or not (left.numel() and right.numel()):
        return left @ right
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left, right = (side.expand(*batch, -1, -1).reshape(-1, *side.shape[-2:]) for side in (left, right))
    result, wide = left.new_empty(len(left), height, width), torch.promote_types(left.dtype, torch.float32)
    columns = min(width, max(_COLUMNS, min(_PANEL // height, _LARGEST_FACTOR // terms)))
    rows = min(height, _PANEL // columns)
    matrices = _PANEL // (rows * columns)
    for some, across in itertools.product(_slices(len(left), matrices), _slices(width, columns)):
        factor = right[some, :, across].to(wide)
        seconds = (factor.contiguous() if height > _COLUMNS else factor).split(block, 1)
        for down in _slices(height, rows):
            panel = result[some, down, across]
            total, stored = (panel.new_zeros(panel.shape, dtype=dtype) for dtype in (wide, accumulator))
            for first, second in zip(left[some, down].to(wide).split(block, 2), seconds, strict=True):
                total.copy_(stored.copy_(total.baddbmm_(first, second)))
            panel.copy_(total)
    return result.view(*batch, height, width)


def _slices(count: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, count, step)]


def convolve(
    values: Tensor, weight: Tensor, given: Mapping[str, Any], matmul: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """`aten.convolution` with the `given` arguments and no bias, as one call of `matmul`."""
    dims, groups = weight.ndim - 2, given["groups"]
    stride, padding, dilation, extra = (
        list(given[key]) * (dims // len(given[key]))
        for key in ("stride", "padding", "dilation", "output_padding")
    )
    spans = [(size - 1) * gap + 1 for size, gap in zip(weight.shape[2:], dilation, strict=True)]
    edges = [(value, value) for value in padding]
    if given["transposed"]:  # The same as a plain convolution over the input spread out with zeros.
        spread = values.new_zeros(
            *values.shape[:2], *((n - 1) * s + 1 for n, s in zip(values.shape[2:], stride, strict=True))
        )
        spread[tuple(slice(None, None, number) for number in (1, 1, *stride))] = values
        values, stride = spread, [1] * dims
        edges = [
            (span - 1 - pad, span - 1 - pad + more)
            for span, pad, more in zip(spans, padding, extra, strict=True)
        ]
        weight = (
            weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, dims + 2)))
        )
    windows = F.pad(values, [edge for pair in reversed(edges) for edge in pair])
    for dim in range(dims):
        windows = windows.unfold(2 + dim, spans[dim], stride[dim])[..., :: dilation[dim]]
    sizes = windows.shape[2 : 2 + dims]
    patches = (
        windows.unflatten(1, (groups, -1))
        .movedim(2, 2 + dims)
        .reshape(len(values), groups, math.prod(sizes), -1)
    )
    product = matmul(patches, weight.reshape(groups, len(weight) // groups, -1).mT)
    return product.mT.reshape(len(values), -1, *sizes)
