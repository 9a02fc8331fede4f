"""Ops that read an image at places which the data gives."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from numerics.onnx.ops.norms import per_channel
from numerics.onnx.ops.products import plus
from numerics.onnx.ops.refusals import Unsupported, choose
from numerics.onnx.ops.registry import NodeCall, listed, op
from numerics.onnx.ops.windows import SlidingWindow


@op("GridSample", "com.microsoft::GridSample")
def _grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    modes = {"linear": "bilinear", "bilinear": "bilinear", "nearest": "nearest"}
    mode = choose(
        "mode", mode, modes | (dict.fromkeys(("cubic", "bicubic"), "bicubic") if x.ndim == 4 else {})
    )
    if x.ndim not in (4, 5) or x.dtype != grid.dtype:
        raise Unsupported("anything but an image or a volume in the dtype of its grid")
    return functional.grid_sample(x, grid, mode, padding_mode, bool(align_corners))


def _neighbours(x: Tensor, batch: Tensor, rows: Tensor, columns: Tensor) -> list[Tensor]:
    """The four weighted terms of bilinear sampling, with zeros outside. Channels come last."""
    height, width, image = x.shape[-2], x.shape[-1], x.movedim(1, -1)
    top, left, terms = rows.floor(), columns.floor(), []
    for down, right in ((0, 0), (0, 1), (1, 0), (1, 1)):
        row, column = top.long() + down, left.long() + right
        weight = (rows - top if down else 1 - (rows - top)) * (
            columns - left if right else 1 - (columns - left)
        )
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        pixels = image[batch, row.clamp(0, height - 1), column.clamp(0, width - 1)]
        terms.append(torch.where(inside[..., None], pixels * weight[..., None], 0))
    return terms


@op("DeformConv")
def _deform_conv(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    if x.ndim != 4:
        raise Unsupported("anything but an image")
    window, size = (
        SlidingWindow.over(x, weight.shape[2:], strides, dilations, pads, "NOTSET"),
        offset.shape[2:],
    )
    rows, columns = (
        torch.arange(window.kernel[axis])[:, None] * window.dilations[axis]
        + (torch.arange(size[axis]) * window.strides[axis] - window.before[axis])
        for axis in (0, 1)
    )
    down, right = offset.reshape(-1, *window.kernel, 2, *size).unbind(3)
    planes = x.reshape(len(x) * offset_group, -1, *x.shape[2:])
    batch = torch.arange(len(planes)).reshape(-1, 1, 1, 1, 1)
    a, b, c, d = _neighbours(planes, batch, down + rows[:, None, :, None], right + columns[:, None, :])
    taps = a + b + c + d if mask is None else (a + b + c + d) * mask.reshape(*down.shape, 1)
    taps = taps.movedim(-1, 1).reshape(len(x), group, -1, math.prod(size))
    y = (weight.reshape(group, len(weight) // group, -1) @ taps).reshape(len(x), -1, *size)
    return plus(y, None if bias is None else per_channel(bias, x))


@op("RoiAlign")
def _roi_align(
    x: Tensor,
    boxes: Tensor,
    batch: Tensor,
    *,
    at: NodeCall,
    coordinate_transformation_mode: str = "",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    shifts = {"": at.opset >= 16, "half_pixel": True, "output_half_pixel": False}
    shifted = choose("coordinate_transformation_mode", coordinate_transformation_mode, shifts)
    if not len(boxes):
        return x.new_zeros(0, x.shape[1], output_height, output_width)
    corners, grids = boxes * spatial_scale - 0.5 * shifted, []
    for axis, bins in ((1, output_height), (0, output_width)):
        start, extent = corners[:, axis, None, None], (corners[:, axis + 2] - corners[:, axis])[:, None, None]
        step, size = (extent if shifted else extent.clamp(min=1)) / bins, x.shape[3 - axis]
        count = torch.full_like(step, sampling_ratio) if sampling_ratio else step.ceil()
        taps = torch.arange(sampling_ratio or max(1, *listed(count.long().flatten())))
        places = start + step * (torch.arange(bins)[:, None] + (taps.to(x.dtype) + 0.5) / count.clamp(min=1))
        near = (places >= -1) & (places <= size)
        grids.append((torch.where(near, places.clamp(0, size - 1), -2), (taps < count).expand(places.shape)))
    (rows, in_rows), (columns, in_columns) = grids
    a, b, c, d = _neighbours(x, batch.reshape(-1, 1, 1, 1, 1), rows[..., None, None], columns[:, None, None])
    used = (in_rows[..., None, None] & in_columns[:, None, None])[..., None]
    if choose("mode", mode, {"avg": True, "max": False}):
        y = torch.where(used, a + b + c + d, 0).sum((2, 4)) / used.sum((2, 4)).clamp(min=1)
    else:
        largest = torch.where(used, torch.stack([a, b, c, d]).amax(0), -torch.inf).amax((2, 4))
        y = torch.where(used.sum((2, 4)) > 0, largest, 0)
    return y.movedim(-1, 1)


@op("AffineGrid")
def _affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    sizes = listed(size)
    if align_corners and 1 in sizes[2:]:
        raise Unsupported("aligned corners on an axis of one element")
    return functional.affine_grid(theta, sizes, bool(align_corners))
