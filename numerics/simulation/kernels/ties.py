"""The order of equal values in topk and sort."""

from typing import Any

import torch
from torch import Tensor

from numerics.simulation.kernels.call import OpCall


def ranked(call: OpCall) -> Any:
    given, values = call.given, call.first
    if call.how.ties is None or given.get("stable") or not values.ndim:
        return None
    dim, descending = given["dim"], given.get("largest", given.get("descending"))
    count = given.get("k", values.shape[dim])

    def order(last: bool) -> Tensor:
        indices = (values.flip(dim) if last else values).argsort(dim=dim, descending=descending, stable=True)
        return (values.shape[dim] - 1 - indices if last else indices).narrow(dim, 0, count)

    indices = order(last=call.how.ties != "first")
    # Where nothing is promised, answer otherwise than the CPU, so that code which relies on its answer shows.
    if call.how.ties == "arbitrary" and torch.equal(indices, call.op(*call.args, **call.kwargs)[1]):
        indices = order(last=False)
    return values.gather(dim, indices), indices
