"""Ops that add into indexed places, and pooling and resampling."""

from typing import Any

import torch
from torch import Tensor

from numerics.runners.simulation.kernels.call import OpCall
from numerics.runners.simulation.summation import accumulator, reduce, scatter


def scattered(call: OpCall) -> Tensor | None:
    given, totals = call.given, call.first
    way = given.get("reduce", "sum")
    if way not in ("sum", "mean", "prod") or not totals.ndim:
        return None
    if call.name == "scatter" and "src" not in given:
        return None
    if call.name == "index_put" and not given["accumulate"] and given["values"].numel() == 1:
        return None  # Whichever write wins, it is the same number.
    slots = torch.arange(totals.numel()).reshape(totals.shape)
    if call.name == "index_put":
        places = torch.ops.aten.index(slots, given["indices"])
        values = given["values"].reshape(given["values"].shape[max(given["values"].ndim - places.ndim, 0) :])
        values = values.expand(places.shape)
    elif call.name in ("index_add", "index_copy"):
        places = slots.index_select(given["dim"], given["index"])
        values = given["source"] * given["alpha"] if "alpha" in given else given["source"]
    else:
        places = slots.gather(given["dim"], given["index"])
        values = given["src"][tuple(map(slice, places.shape))]
    if call.name in ("scatter", "index_copy") or not given.get("accumulate", True):
        return _overwritten(totals, places.flatten(), values.flatten()) if call.how.ties else None
    if not totals.is_floating_point():
        return None
    totals, places, with_self = totals.flatten(), places.flatten(), given.get("include_self", True)
    totals = totals if with_self else totals.index_fill(0, places, int(way == "prod"))
    result = scatter(totals, places, values.flatten(), call.how, call.generator, product=way == "prod")
    if way != "mean":
        return result
    return result.double() / (places.bincount(minlength=len(totals)) + with_self).clamp(min=1)


def _overwritten(totals: Tensor, places: Tensor, values: Tensor) -> Tensor:
    """Where an index is repeated, any write may win. On the CPU the last does, so here the first does."""
    result = totals.flatten().clone()
    winners = torch.full_like(result, len(places), dtype=torch.int64).scatter_reduce_(
        0, places, torch.arange(len(places)), "amin"
    )
    return result.index_put_((places,), values[winners[places]].to(result.dtype))


def average_pool(call: OpCall) -> Tensor:
    """PyTorch's float32 kernel adds each window in sequence, so it serves unless the policy differs."""
    values = call.first
    plain = accumulator(call.how).itemsize > 2 and call.how.order in (None, "sequential")
    if plain and call.how.divide == "true":
        return call.run_in(call.working)
    shares = call.run_in(torch.float64, self=torch.ones_like(values))
    dims = 3 if "3d" in call.name else 2
    windows, inside = values, torch.ones(values.shape[-dims:], dtype=torch.float64)
    for dim in range(dims):
        places, valid = pooling_windows(call, dim, dims, values.shape[dim - dims], shares.shape[dim - dims])
        # The dim becomes the results, and the window goes last.
        windows, inside = (
            value.movedim(-dims, -1)[..., places].where(valid, 0).movedim(-2, -dims - 1)
            for value in (windows, inside)
        )
    sums = reduce(windows.flatten(-dims), call.how, call.generator)
    counts = (inside.flatten(-dims).sum(-1) / shares).round()
    if call.how.divide == "reciprocal":
        return sums.to(call.working) * call.rounded("scalar", 1 / call.rounded("scalar", counts)).to(
            call.working
        )
    return sums.double() / counts


def pooling_windows(call: OpCall, dim: int, dims: int, size: int, results: int) -> tuple[Tensor, Tensor]:
    """Along one dim, a row of places for each result, and which of them are in its window."""
    index = torch.arange(results)
    if "adaptive" in call.name:
        starts, ends = index * size // results, -(-(index + 1) * size // results)
    else:
        given = call.given
        kernel, stride, padding = (
            (list(value) * dims)[dim]
            for value in (given["kernel_size"], given["stride"] or given["kernel_size"], given["padding"])
        )
        starts = index * stride - padding
        starts, ends = starts.clamp(min=0), (starts + kernel).clamp(max=size)
    places = starts[:, None] + torch.arange(int((ends - starts).max()))
    return places.clamp(max=size - 1), places < ends[:, None]


def resample(call: OpCall) -> Any:
    """With `steps`, the width is resampled and stored before the other dims are."""
    if "steps" not in call.how.rounds or call.first.ndim != 4:
        return call.run_in(call.working)
    height, width = call.given["output_size"]
    wide = call.run_in(call.working, output_size=[call.first.shape[2], width], scales_h=None)
    return call.run_in(
        call.working, self=call.rounded("steps", wide), output_size=[height, width], scales_w=None
    )


def embedding_bag(call: OpCall) -> Any:
    return call.run_in(call.working)[:1]
