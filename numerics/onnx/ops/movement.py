"""Ops that change a shape, or cut, join and pad."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from numerics.onnx.ops.refusals import choose
from numerics.onnx.ops.registry import Ints, NodeCall, listed, op, ops, single


@op("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Reshape")
def _reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    return x.reshape(
        [size if size or allowzero else x.shape[axis] for axis, size in enumerate(listed(shape))]
    )


@op("Unsqueeze")
def _unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    added = listed(axes)
    for axis in sorted(value % (x.ndim + len(added)) for value in added):
        x = x.unsqueeze(axis)
    return x


@op("Squeeze")
def _squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    return x.squeeze(chosen) if (chosen := listed(axes)) else x.squeeze()


@op("Slice")
def _slice(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    firsts = listed(starts)
    cuts = firsts, listed(ends), listed(axes) or range(len(firsts)), listed(steps) or [1] * len(firsts)
    for start, end, axis, step in zip(*cuts, strict=True):
        size = x.shape[axis]
        if step < 0:
            # The schema would leave nothing, but ONNX Runtime reads these as "to the end" either way.
            end = -size - 1 if end in (2**31 - 1, 2**63 - 1) else end
            start, end, _ = slice(max(start, -size), end, step).indices(size)
            x, start, end, step = x.flip(axis), size - 1 - start, size - 1 - end, -step
        x = torch.ops.aten.slice(x, axis, *slice(start, end, min(step, size + 1)).indices(size))
    return x


@op("Split")
def _split(x: Tensor, split: Ints | None = None, *, at: NodeCall, axis: int = 0, num_outputs: int = 0) -> Any:
    count, size = len(at.node.outputs), x.shape[axis]
    number = -(-size // count)
    return tuple(
        x.split(listed(split) or [max(0, min(number, size - number * part)) for part in range(count)], axis)
    )


@op("Pad")
def pad(
    x: Tensor, pads: Ints, value: Any = None, axes: Ints | None = None, *, mode: str = "constant"
) -> Tensor:
    amounts = listed(pads)
    chosen = [axis % x.ndim for axis in listed(axes)] or range(x.ndim)
    sides = {axis: amounts[index :: len(chosen)] for index, axis in enumerate(chosen)}
    flat = [item for axis in reversed(range(x.ndim)) for item in sides.get(axis, (0, 0))]
    if mode == "constant" and min(flat, default=0) < 0 < max(flat):  # A crop may reach into the padding.
        grown = pad(x, [max(amount, 0) for amount in amounts], value, axes)
        return functional.pad(grown, [min(item, 0) for item in flat])
    if mode == "constant":
        if not isinstance(value, Tensor) or not value.numel():
            return functional.pad(x, flat, value=0 if isinstance(value, Tensor) else value)
        inside = functional.pad(torch.ones_like(x, dtype=torch.bool), flat)
        return torch.where(inside, functional.pad(x, flat), value.reshape(()))
    source = choose("mode", mode, _PADDED)
    x = functional.pad(x, [min(item, 0) for item in flat]) if min(flat) < 0 else x
    for axis, (before, after) in sides.items():
        if before > 0 or after > 0:
            size = x.shape[axis]
            x = x.index_select(axis, source(torch.arange(-max(before, 0), size + max(after, 0)), size))
    return x


_PADDED = {
    "edge": lambda place, size: place.clamp(0, size - 1),
    "wrap": lambda place, size: place % size,
    "reflect": lambda place, size: size - 1 - (place % max(2 * size - 2, 1) - size + 1).abs(),
}


@op("DepthToSpace")
def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if choose("mode", mode, {"DCR": True, "CRD": False}):
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, blocksize)


@op("SpaceToDepth")
def _space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    x = functional.pixel_unshuffle(x, blocksize)
    if choose("mode", mode, {"DCR": True, "CRD": False}):
        x = x.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2)
    return x


@op("CenterCropPad")
def _center_crop_pad(x: Tensor, shape: Tensor, *, axes: Sequence[int] = ()) -> Tensor:
    axes = axes or range(x.ndim)
    gains = [size - x.shape[axis] for axis, size in zip(axes, listed(shape), strict=True)]
    return pad(x, [int(gain / 2) for gain in gains] + [gain - int(gain / 2) for gain in gains], None, axes)


ops(
    {
        "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
        "Size": lambda x: torch.tensor(x.numel()),
        "Concat": lambda *parts, axis: torch.cat([part for part in parts if part.numel()] or parts, axis),
        "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
        "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, listed(shape))),
        "Tile": lambda x, repeats: x.repeat(listed(repeats)),
        "Trilu com.microsoft::Trilu": lambda x, k=None, upper=1: (torch.triu if upper else torch.tril)(
            x, single(k) or 0
        ),
    }
)
