"""The exporter folds a batch norm into the weights of the convolution or the linear layer before it."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.torch_internals import (
    Args,
    Kwargs,
    OpOverload,
    named_arguments,
    with_arguments,
    without_dispatch_modes,
)
from numerics.model.program.nodes import info
from numerics.model.program.program import Program
from numerics.policy.ops import family

_STATISTICS = ("weight", "bias", "running_mean", "running_var")


def foldable(program: Program) -> dict[fx.Node, fx.Node]:
    """Each layer that takes in the batch norm after it, with that norm."""
    norms = (node for node in program.nodes if _family(node) == "batch_norm" and info(node).onnx is None)
    return {node.all_input_nodes[0]: node for node in norms if _folds(node.all_input_nodes[0], node)}


def _family(node: fx.Node) -> str | None:
    return family(str(node.target)) if isinstance(node.target, OpOverload) else None


def _given(node: fx.Node) -> dict[str, Any]:
    assert isinstance(node.target, OpOverload)
    return named_arguments(node.target, node.args, node.kwargs)


def _folds(layer: fx.Node, norm: fx.Node) -> bool:
    if _family(layer) not in ("convolution", "linear") or len(layer.users) > 1:
        return False
    given, own = _given(norm), [_given(layer)[key] for key in ("weight", "bias")]
    held = [value for value in (*own, *map(given.get, _STATISTICS)) if value is not None]
    only_result = not info(norm).several or all(
        user.target is operator.getitem and user.args[1] == 0 for user in norm.users
    )
    return (
        only_result
        and not given.get("training", "with_update" in str(norm.target))
        and all(value.op == "get_attr" and info(value).dtypes == info(layer).dtypes for value in held)
        and all(len(value.users) == 1 for value in own if value is not None)
    )


def folded(
    program: Program, norm: fx.Node, op: OpOverload, args: Args, kwargs: Kwargs
) -> tuple[Args, Kwargs] | None:
    """The layer's arguments with the norm in them, worked out in their own dtype. None if it has no Gemm."""
    given, settings = named_arguments(op, args, kwargs), _given(norm)
    weight, values = given["weight"], given["input"]
    if values.ndim != weight.ndim:
        return None
    gain, shift, mean, variance = (
        None if settings[key] is None else program.weights[str(settings[key].target)] for key in _STATISTICS
    )
    assert mean is not None
    assert variance is not None
    with without_dispatch_modes():
        scale = (1 if gain is None else gain) / (variance + torch.full_like(variance, settings["eps"])).sqrt()
        bias = (-mean if given["bias"] is None else given["bias"] - mean) * scale
        transposed = given.get("transposed", "transpose" in str(op))
        weight = _by_output(weight, scale, given["groups"] if transposed else None)
        return with_arguments(op, args, kwargs, weight=weight, bias=bias if shift is None else bias + shift)


def _by_output(weight: Tensor, scale: Tensor, groups: int | None) -> Tensor:
    """A transposed convolution, for which `groups` is given, has its outputs second within each group."""
    taps = [1] * (weight.ndim - 2)
    if groups is None:
        return weight * scale.reshape(-1, 1, *taps)
    return (weight.unflatten(0, (groups, -1)) * scale.reshape(groups, 1, -1, *taps)).flatten(0, 1)
