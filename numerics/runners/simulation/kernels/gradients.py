"""The fused gradients of softmax, the norms, convolution and attention."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from numerics.runners.simulation.kernels import products
from numerics.runners.simulation.kernels.call import OpCall, as_rows
from numerics.runners.simulation.summation import reduce


def _sum(call: OpCall, values: Tensor, dims: list[int]) -> Tensor:
    """Over `dims`, which are kept. No dims means no sum."""
    if not dims:
        return values
    sums = reduce(as_rows(values, dims), call.how, call.generator).to(call.working)
    return sums.reshape([1 if dim in dims else size for dim, size in enumerate(values.shape)])


def softmax(call: OpCall) -> Tensor:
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


def _norm(
    call: OpCall, shape: tuple[int, ...], over: list[int], shared: list[int], mean: Tensor, rstd: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Seen in `shape`, the statistics are taken `over` some dims and the parameters `shared` along some."""

    def spread(values: Tensor, along: list[int]) -> Tensor:
        return values.to(call.working).reshape([1 if dim in along else n for dim, n in enumerate(shape)])

    grad, values, weight = spread(call.first, []), spread(call.given["input"], []), call.given["weight"]
    unit = (values - spread(mean, over)) * spread(rstd, over)
    scaled = grad if weight is None else grad * spread(weight, shared)
    if call.given.get("train", True):
        count = values.numel() // mean.numel()
        scaled = scaled - (_sum(call, scaled, over) + unit * _sum(call, scaled * unit, over)) / count
    return scaled * spread(rstd, over), _sum(call, grad * unit, shared), _sum(call, grad, shared)


def layer_norm(call: OpCall) -> Any:
    mean, rstd = call.given["mean"], call.given["rstd"]
    return _norm(call, (mean.numel(), call.first.numel() // mean.numel()), [1], [0], mean, rstd)


def group_norm(call: OpCall) -> Any:
    given = call.given
    shape = given["N"], given["group"], given["C"] // given["group"], given["HxW"]
    return _norm(call, shape, [2, 3], [0, 3], given["mean"], given["rstd"])


def batch_norm(call: OpCall) -> Any:
    given, grad = call.given, call.first
    if given["train"]:
        mean, rstd = given["save_mean"], given["save_invstd"]
    else:
        mean, rstd = given["running_mean"], (given["running_var"].to(call.working) + given["eps"]).rsqrt()
    return _norm(call, (*grad.shape[:2], grad.shape[2:].numel()), [0, 2], [0, 2], mean, rstd)


def convolution(call: OpCall) -> Any:
    """Two more convolutions. The bias's gradient is a plain sum, which TF32 does not touch."""
    given, grad = call.given, call.first
    bias = _sum(call, grad.to(call.working), [0, *range(2, grad.ndim)]) if given["output_mask"][2] else None
    if products.uses_blas(call):
        factors = {key: products.factor(call, given[key]) for key in ("grad_output", "input", "weight")}
        return *call.run_in(call.working, **factors)[:2], bias
    values, weight, groups, transposed = (given[key] for key in ("input", "weight", "groups", "transposed"))
    dims = weight.ndim - 2
    stride, padding, dilation = (
        (list(given[key]) * dims)[:dims] for key in ("stride", "padding", "dilation")
    )

    def convolved(like: Tensor, *args: Any) -> Tensor:
        """It may reach past the places that the forward pass used."""
        forward = replace(call, op=torch.ops.aten.convolution.default, args=(*args, groups), kwargs={})
        return products.convolution(forward)[(slice(None), slice(None), *map(slice, like.shape[2:]))]

    extra = [value - 1 for value in stride]
    of_values = convolved(values, grad, weight, None, stride, padding, dilation, not transposed, extra)
    # For the weight, the batch takes the place of the channels, and stride and dilation change places.
    wide, small = (grad, values) if transposed else (values, grad)
    batched = wide.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)
    of_weight = convolved(
        weight, batched, small.transpose(0, 1), None, dilation, padding, stride, False, extra
    )
    return of_values, of_weight.transpose(0, 1), bias


def attention(call: OpCall) -> Any:
    """The probabilities are computed again. They and their gradient are stored before their products."""
    given, grad = call.given, call.first
    query, (key, value) = given["query"], products.keys_and_values(call)
    scores, scale = products.attention_scores(call, key)
    chances = (scores - given["logsumexp"].nan_to_num(neginf=0)[..., None]).exp()
    centre = (grad.to(call.working) * given["out"]).sum(-1, keepdim=True)
    of_scores = call.rounded("probabilities", chances * (products.multiply(call, grad, value.mT) - centre))
    of_key = products.multiply(call, of_scores.mT, query) * scale
    of_value = products.multiply(call, call.rounded("probabilities", chances).mT, grad)
    shared = (tensor.unflatten(1, (given["key"].shape[1], -1)).sum(2) for tensor in (of_key, of_value))
    return products.multiply(call, of_scores, key) * scale, *shared
