"""Resize and Upsample.

Where each result is taken from depends on sizes alone, and so NumPy works it out, outside the trace.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from numerics.onnx.ops.refusals import Unsupported, choose
from numerics.onnx.ops.registry import NodeCall, listed, op

_NEAREST: dict[str, Callable[[Any], Any]] = {
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _places(way: str, size: int, count: int, scale: float, region: Sequence[float], dtype: Any) -> np.ndarray:
    """For each of `count` results, its position among `size` inputs."""
    steps, ratio, (start, end) = np.arange(count, dtype=dtype), dtype(scale), map(dtype, region)
    centres, gaps = (steps + 0.5) / ratio - 0.5, max(count - 1, 1)
    cropped = start * (size - 1) + steps * (end - start) * (size - 1) / gaps
    ways = {
        "half_pixel": centres,
        "half_pixel_symmetric": centres + dtype(size / 2 * (1 - count / (scale * size))),
        "pytorch_half_pixel": centres * (count > 1),
        "align_corners": steps * (size - 1) / gaps,
        "asymmetric": steps / ratio,
        "tf_half_pixel_for_nn": (steps + 0.5) / ratio,
        "tf_crop_and_resize": cropped if count > 1 else steps + (start + end) * (size - 1) / 2,
    }
    return choose("coordinate_transformation_mode", way, ways)


def _blended(
    x: Tensor, axis: int, places: np.ndarray, cubic: float | None, width: float, exclude: int
) -> Tensor:
    """A weighted sum of the neighbours of each place. `width` stretches the filter."""
    reach = int(np.ceil((1 if cubic is None else 2) * width))
    taps = np.floor(places)[:, None] + np.arange(1 - reach, reach + 1)
    far = np.abs(taps - places[:, None]) / width
    if cubic is None:
        weights = np.maximum(1 - far, 0)
    else:
        outer = cubic * (((far - 5) * far + 8) * far - 4) * (far < 2)
        weights = np.where(far <= 1, ((cubic + 2) * far - cubic - 3) * far * far + 1, outer)
    inside = taps.clip(0, x.shape[axis] - 1)
    weights = weights * (inside == taps) if exclude else weights
    weights = weights / np.where(total := weights.sum(1, keepdims=True), total, 1)
    near = x.movedim(axis, -1)[..., torch.from_numpy(inside.astype(np.int64))]
    return (near * torch.from_numpy(weights).to(x.dtype)).sum(-1).movedim(-1, axis)


def _targets(
    shape: list[int], scales: list[float], sizes: list[int], policy: str
) -> tuple[list[int], list[float]]:
    """The size and the scale of each axis. Runtimes round the product of the two to float32."""
    if not sizes:
        return [
            int(np.float32(size) * np.float32(by)) for size, by in zip(shape, scales, strict=True)
        ], scales
    scales = [new / old for new, old in zip(sizes, shape, strict=True)]
    if pick := choose(
        "keep_aspect_ratio_policy", policy, {"stretch": None, "not_larger": min, "not_smaller": max}
    ):
        return [int(pick(scales) * size + 0.5) for size in shape], [pick(scales)] * len(shape)
    return sizes, scales


@op("Resize")
def _resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Tensor | None = None,
    *,
    at: NodeCall,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    old = at.opset < 11 or at.node.op_type == "Upsample"
    way, scales = ("asymmetric", roi) if old else (coordinate_transformation_mode, scales)
    cubic = choose("mode", mode, {"nearest": None, "linear": None, "bilinear": None, "cubic": cubic_coeff_a})
    axes = [number % x.ndim for number in axes or range(x.ndim)]
    counts, ratios = _targets(
        [x.shape[number] for number in axes], listed(scales), listed(sizes), keep_aspect_ratio_policy
    )
    crop = way == "tf_crop_and_resize"
    corners = listed(roi) if crop else [0] * len(axes) + [1] * len(axes)
    changes = {
        axis: (x.shape[axis], count, ratio, corners[index :: len(axes)])
        for index, (axis, count, ratio) in enumerate(zip(axes, counts, ratios, strict=True))
        if (count, ratio, corners[index :: len(axes)]) != (x.shape[axis], 1, [0, 1])
    }
    if mode != "nearest":
        if not x.is_floating_point():
            raise Unsupported("integers to interpolate, which runtimes round in different ways")
        if not (antialias or exclude_outside) and (y := _by_torch(x, changes, way, cubic)) is not None:
            return y
    outside = torch.tensor(False)
    for axis, (size, count, ratio, region) in changes.items():
        # Which element is nearest is decided in float32, as runtimes and the frameworks behind them do.
        places = _places(way, size, count, ratio, region, np.float32 if mode == "nearest" else np.float64)
        if mode == "nearest":
            rounding = choose(
                "nearest_mode", ("ceil" if ratio < 1 else "floor") if old else nearest_mode, _NEAREST
            )
            x = x.index_select(axis, torch.from_numpy(rounding(places).clip(0, size - 1).astype(np.int64)))
        else:
            x = _blended(x, axis, places, cubic, max(1 / ratio, 1) if antialias else 1, exclude_outside)
        if crop:
            beyond = (places.astype(np.float32) < 0) | (places.astype(np.float32) > size - 1)
            outside = outside | torch.from_numpy(beyond.reshape(-1, *[1] * (x.ndim - 1 - axis)))
    return x.masked_fill(outside, extrapolation_value) if crop else x


def _by_torch(x: Tensor, changes: dict[int, Any], way: str, cubic: float | None) -> Tensor | None:
    """torch's own interpolation, if it means the same."""
    modes = {3: "linear", 4: "bilinear", 5: "trilinear"} if cubic is None else {4: "bicubic"}
    if x.ndim not in modes or cubic not in (None, -0.75) or min(changes, default=0) < 2:
        return None
    whole = all(count > 1 and count / size == ratio for size, count, ratio, _ in changes.values())
    if way != "align_corners" and not (whole and way in ("half_pixel", "pytorch_half_pixel")):
        return None
    sizes = [changes[axis][1] if axis in changes else x.shape[axis] for axis in range(2, x.ndim)]
    return functional.interpolate(x, sizes, mode=modes[x.ndim], align_corners=way == "align_corners")


op("Upsample")(lambda x, scales, *, at, mode="nearest": _resize(x, scales, at=at, mode=mode))
