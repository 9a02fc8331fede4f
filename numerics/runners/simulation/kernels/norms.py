"""Layer, group and batch normalization."""

from typing import Any

import torch
from torch import Tensor

from numerics.runners.simulation.kernels.call import OpCall, as_rows
from numerics.runners.simulation.moments import moments


def _statistics(call: OpCall, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the reciprocal deviation of each row."""
    mean, squares = moments(rows, call.how)
    eps = call.rounded("statistics", torch.tensor(call.given["eps"], dtype=squares.dtype))
    rstd = (squares / rows.shape[-1] + eps).rsqrt()
    return call.rounded("statistics", mean), call.rounded("statistics", rstd)


def _affine(call: OpCall, unit: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
    for key, combine in (("weight", torch.mul), ("bias", torch.add)):
        if (parameter := call.given.get(key)) is not None:
            unit = combine(
                call.rounded("steps", unit), parameter.reshape(shape or parameter.shape).to(unit.dtype)
            )
    return unit


def _normalized(call: OpCall, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    mean, rstd = _statistics(call, rows)
    return (rows.to(mean.dtype) - mean[..., None]) * rstd[..., None], mean, rstd


def _per_channel(values: Tensor) -> tuple[int, ...]:
    return -1, *[1] * (values.ndim - 2)


def layer_norm(call: OpCall) -> Any:
    unit, mean, rstd = _normalized(call, call.first.flatten(-len(call.given["normalized_shape"])))
    return _affine(call, unit.reshape(call.first.shape)), mean, rstd


def group_norm(call: OpCall) -> Any:
    values = call.first
    unit, mean, rstd = _normalized(call, values.reshape(len(values), call.given["group"], -1))
    return _affine(call, unit.reshape(values.shape), _per_channel(values)), mean, rstd


def batch_norm(call: OpCall) -> Any:
    """In eval mode there is no sum. Running statistics are updated by PyTorch's own kernel."""
    values, given = call.first, call.given
    channel = _per_channel(values)
    if not given.get("training", "with_update" in str(call.op)):
        return (call.run_in(call.working)[0],)
    mean, rstd = _statistics(call, as_rows(values, [0, *range(2, values.ndim)]))
    centre, scale = (
        tensor.to(torch.promote_types(call.dtype, torch.float32)).reshape(channel) for tensor in (mean, rstd)
    )
    return _affine(call, (values.to(centre.dtype) - centre) * scale, channel), mean, rstd
