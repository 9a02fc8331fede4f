"""The fused ops of a training step."""

from typing import Any

import torch
from torch import Tensor

from numerics.simulation.kernels.call import OpCall
from numerics.simulation.summation import reduce


def softmax_backward(call: OpCall) -> Tensor:
    """The gradient of softmax or of log_softmax, from its output."""
    dim = call.given["dim"]
    grad, output = (
        call.given[key].to(call.working).reshape(call.first.shape or 1).movedim(dim, -1)
        for key in ("grad_output", "output")
    )
    logarithmic = call.name.startswith("_log")
    terms = grad if logarithmic else call.rounded("steps", grad * output)
    total = reduce(terms, call.how, call.generator).to(call.working)[..., None]
    return (terms - (output.exp() if logarithmic else output) * total).movedim(-1, dim)


def nll_loss(call: OpCall) -> Any:
    """The loss, and the total weight of its targets."""
    reduction = call.given["reduction"]
    if not reduction or call.first.ndim < 2:
        return call.run_in(call.working)
    terms, weights = (
        call.run_in(call.working, self=scores, reduction=0)[0]
        for scores in (call.first, torch.full_like(call.first, -1))
    )
    total, weight = (reduce(each, call.how, call.generator) for each in (terms, weights))
    return total / weight if reduction == 1 else total, weight
