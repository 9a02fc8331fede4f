"""Which of several equal values an op picks, and in what order."""

from typing import Any

import torch
from torch import Tensor

from numerics.runners.simulation.kernels.call import OpCall
from numerics.runners.simulation.summation import padded

_WARP = 32
_LONGEST_MODE = 2048


def ranked(call: OpCall) -> Any:
    """topk and sort."""
    given, values = call.given, call.first
    if call.how.ties is None or given.get("stable") or not values.ndim:
        return None
    dim, descending = given["dim"], given.get("largest", given.get("descending"))
    count = given.get("k", values.shape[dim])

    def order(last: bool) -> Tensor:
        indices = (values.flip(dim) if last else values).argsort(dim=dim, descending=descending, stable=True)
        return (values.shape[dim] - 1 - indices if last else indices).narrow(dim, 0, count)

    indices = order(last=call.how.ties in ("last", "arbitrary"))
    if call.how.ties == "bitonic" and count:
        indices = _as_cuda(call, values.movedim(dim, -1), indices.movedim(dim, -1)).movedim(-1, dim)
    # Where nothing is promised, answer otherwise than the CPU, so that code which relies on its answer shows.
    if call.how.ties == "arbitrary" and torch.equal(indices, call.op(*call.args, **call.kwargs)[1]):
        indices = order(last=False)
    return values.gather(dim, indices), indices


def _equal(left: Tensor, right: Tensor) -> Tensor:
    return (left == right) | (left.isnan() & right.isnan())


def _as_cuda(call: OpCall, rows: Tensor, stable: Tensor) -> Tensor:
    """topk collects what beats the k-th value, and then its equals. Only a sort of up to 32 is unstable."""
    keys = rows.gather(-1, stable)
    is_new = ~_equal(keys[..., 1:], keys[..., :-1])
    is_sorted = call.given.get("sorted", True)
    if is_sorted and (stable.shape[-1] > _WARP or is_new.all()):
        return stable
    ranks = torch.nn.functional.pad(is_new.cumsum(-1), (1, 0))
    collected_last = (ranks == ranks[..., -1:]) & (call.name == "topk")
    arrival = (stable + collected_last * rows.shape[-1]).argsort(-1)
    indices = stable.gather(-1, arrival)
    return indices.gather(-1, _bitonic_order(ranks.gather(-1, arrival))) if is_sorted else indices


def _bitonic_order(ranks: Tensor) -> Tensor:
    """The network of cuda/SortUtils.cuh. Its empty slots sort to the end."""
    keys = padded(ranks, _WARP, _WARP)
    order, slots = torch.arange(_WARP).expand(keys.shape), torch.arange(_WARP)
    for size in (2, 4, 8, 16, 32):
        for stride in (size >> shift for shift in range(1, size.bit_length())):
            low, high = keys[..., slots & ~stride], keys[..., slots | stride]
            swaps = ((low < high) | (high == _WARP)) == (slots & size != 0)
            source = torch.where(swaps, slots ^ stride, slots)
            keys, order = keys.gather(-1, source), order.gather(-1, source)
    return order[..., : ranks.shape[-1]]


def selected(call: OpCall) -> Any:
    """median and kthvalue: the value is certain, and any place that holds it may be given."""
    if call.how.ties is None or "dim" not in call.given or not call.first.ndim:
        return None
    value, index = call.op(*call.args, **call.kwargs)
    rows = call.first.movedim(call.given["dim"], -1)
    holds = _equal(rows, value.reshape(*rows.shape[:-1], 1))
    first, last = holds.byte().argmax(-1), _last(holds)
    if call.how.ties == "arbitrary":
        return None, torch.where(index.reshape(last.shape) == last, first, last)
    return None, last if call.how.ties == "last" else first


def _last(holds: Tensor) -> Tensor:
    return holds.shape[-1] - 1 - holds.flip(-1).byte().argmax(-1)


def mode(call: OpCall) -> Any:
    """Each thread holds two sorted values, and a tree of warp shuffles keeps the lower thread's on a tie."""
    if call.how.ties != "bitonic" or not call.first.ndim:
        return None
    rows = call.first.movedim(call.given["dim"], -1)
    if rows.shape[-1] > _LONGEST_MODE or rows.isnan().any() or rows.dtype == torch.bool:
        raise NotImplementedError("another kernel takes long rows and booleans, and NaN has no order")
    ordered, places = rows.sort(-1).values.contiguous(), torch.arange(rows.shape[-1])
    repeats = places - torch.searchsorted(ordered, ordered)
    lane, warp = places // 2 % _WARP, places // 2 // _WARP
    turn = (_bits_reversed(warp) * _WARP + _bits_reversed(lane)) * 2 + places % 2
    value = ordered.gather(-1, (repeats * _LONGEST_MODE - turn).argmax(-1, keepdim=True))
    return value, _last(rows == value)


def _bits_reversed(lanes: Tensor) -> Tensor:
    return torch.stack([(lanes >> bit & 1) << (4 - bit) for bit in range(5)]).sum(0)
