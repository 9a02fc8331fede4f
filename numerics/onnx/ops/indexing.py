"""Gathers and scatters."""

import torch
from torch import Tensor
from torch.nn import functional

from numerics.onnx.ops.refusals import choose
from numerics.onnx.ops.registry import op, ops, single

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def _from_start(indices: Tensor, size: int) -> Tensor:
    """An index that is out of range stays so, and torch raises an error for it."""
    return torch.where(indices < 0, indices + size, indices).long()


@op("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.ndim
    indices = _from_start(indices, x.shape[axis])
    if axis == 0 and x.ndim == 2:
        return functional.embedding(indices, x)
    return x.index_select(axis, indices.reshape(-1)).reshape(
        (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    )


@op("GatherND")
def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = [
        torch.arange(x.shape[axis]).reshape(-1, *[1] * (indices.ndim - 2 - axis))
        for axis in range(batch_dims)
    ]
    return torch.ops.aten.index(x, [*batches, *indices.unbind(-1)])


@op("ScatterElements", "Scatter")
def _scatter(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    indices = _from_start(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, choose("reduction", reduction, _REDUCTIONS))


@op("ScatterND")
def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    if not updates.numel():
        return x
    if not indices.shape[-1]:  # Each update is of the whole tensor.
        first = indices.new_zeros(*indices.shape[:-1], 1)
        return _scatter_nd(x[None], first, updates, reduction=reduction)[0]
    if reduction in ("none", "add"):
        return x.index_put(indices.unbind(-1), updates, accumulate=reduction == "add")
    places = torch.ops.aten.index(torch.arange(x.numel()).reshape(x.shape), indices.unbind(-1))
    return _scatter(x.flatten(), places.flatten(), updates.flatten(), reduction=reduction).reshape(x.shape)


@op("OneHot")
def _one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    count = int(single(depth))
    hot = _from_start(indices.long(), count).unsqueeze(-1) == torch.arange(count)
    return torch.where(hot.movedim(-1, axis), values[1], values[0])


@op("Compress")
def _compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return (x.flatten() if axis is None else x).index_select(axis or 0, condition.nonzero().flatten())


@op("ReverseSequence")
def reversed_steps(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    steps = torch.arange(x.shape[time_axis])[:, None]
    source = torch.where(steps < lengths, lengths - 1 - steps, steps).movedim(0, time_axis)
    return x.gather(time_axis, source.reshape(*source.shape, *[1] * (x.ndim - 2)).expand(x.shape))


@op("TensorScatter")
def _tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    axis %= cache.ndim
    places = torch.arange(update.shape[axis]).reshape(-1, *[1] * (cache.ndim - 1 - axis))
    places = places if starts is None else places + starts.reshape(-1, *[1] * (cache.ndim - 1))
    places = (
        places % cache.shape[axis] if choose("mode", mode, {"linear": False, "circular": True}) else places
    )
    return cache.scatter(axis, places.expand(update.shape), update)


@op("Unique")
def _unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    x, axis = (x.flatten(), 0) if axis is None else (x, axis)
    _, inverse, counts = torch.unique(
        x, return_inverse=True, return_counts=True, dim=axis if x.ndim > 1 else None
    )
    firsts = torch.zeros_like(counts).scatter_reduce(
        0, inverse, torch.arange(len(inverse)), "amin", include_self=False
    )
    if not sorted:
        firsts, order = firsts.sort()
        inverse, counts = order.argsort()[inverse], counts[order]
    return x.index_select(axis, firsts), firsts, inverse, counts


ops(
    {
        "GatherElements": lambda x, indices, axis=0: x.gather(axis, _from_start(indices, x.shape[axis])),
        # The schema gives a scalar no rows. ONNX Runtime and OpenVINO both give it one.
        "NonZero": lambda x: (x if x.ndim else x[None]).nonzero().t(),
    }
)
