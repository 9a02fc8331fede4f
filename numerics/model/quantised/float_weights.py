"""The float model's weights, found again from their quantised values. Quantisers keep no name reliably."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.torch_internals import OpOverload, named_arguments
from numerics.model.program.nodes import info, is_op, op_of
from numerics.model.program.program import Program

_MANY = 64
"""With this many values, another weight does not point the same way by chance."""
_ALIKE, _NEAR = 0.5, 0.25


@dataclass(frozen=True, eq=False)
class FloatWeight:
    """A weight of the float model, with the op that reads it."""

    name: str
    value: Tensor
    reader: fx.Node
    """The float model's op that reads it."""


class FloatWeights:
    """Finds the float weight that some quantised values came from."""

    def __init__(self, program: Program) -> None:
        self._by_shape: dict[torch.Size, list[FloatWeight]] = {}
        self._found: dict[tuple[Any, ...], list[FloatWeight]] = {}
        for weight in _weights(program):
            self._by_shape.setdefault(weight.value.shape, []).append(weight)

    def find(self, rounded: Tensor, module: str = "") -> FloatWeight | None:
        """The weight that `rounded` was made from. Between equal ones, `module` decides."""
        if rounded.shape not in self._by_shape or not rounded.is_floating_point():
            return None
        values = rounded.detach().cpu().float()
        key = values.shape, float(values.sum()), float(values.flatten()[::3].norm())
        if key not in self._found:
            self._found[key] = self._nearest(values)
        found = self._found[key]
        named = (weight for weight in found if f".{module}".endswith(f".{weight.name.rpartition('.')[0]}"))
        return next(named, found[0]) if found else None

    def _nearest(self, values: Tensor) -> list[FloatWeight]:
        scored, size = [], float(values.norm())
        for weight in self._by_shape[values.shape]:
            own = weight.value.float()
            apart, other = float((own - values).norm()), float(own.norm())
            cosine = (size**2 + other**2 - apart**2) / (2 * size * other or 1)
            # Clipping shrinks a weight. One that has grown has a scale elsewhere, and is not the same value.
            is_alike = values.ndim > 1 and values.numel() >= _MANY and cosine > _ALIKE and size < 1.5 * other
            if is_alike or apart <= _NEAR * other:
                scored.append((apart, weight))
        least = min((apart for apart, _ in scored), default=0.0)
        return [weight for apart, weight in scored if apart == least]


def _weights(program: Program) -> Iterator[FloatWeight]:
    """Each as it is, transposed as exporters have it, and with the batch norm after it folded in."""

    def held(node: Any) -> Tensor | None:
        is_weight = isinstance(node, fx.Node) and node.op == "get_attr"
        value = program.weights[str(node.target)] if is_weight else None
        return value.detach() if isinstance(value, Tensor) and value.is_floating_point() else None

    for node in program.nodes:
        if (value := held(node)) is not None and node.users:
            name, reader = info(node).label or node.name, next(iter(node.users))
            yield FloatWeight(name, value, reader)
            yield from [FloatWeight(name, value.T, reader)] if value.ndim == 2 else []
        elif is_op(node) and "batch_norm" in op_of(node) and is_op(before := node.all_input_nodes[0]):
            assert isinstance(node.target, OpOverload)
            given = named_arguments(node.target, node.args, node.kwargs)
            scale, shift, mean, variance = (
                held(given.get(key)) for key in ("weight", "bias", "running_mean", "running_var")
            )
            own = [
                (source, value) for source in before.all_input_nodes if (value := held(source)) is not None
            ]
            if mean is None or variance is None or not own:
                continue
            factor = (1 if scale is None else scale) / (variance + given["eps"]).sqrt()
            bias = next((value for _, value in own if value.shape == mean.shape), 0)
            name = info(own[0][0]).label or before.name
            yield FloatWeight(name, (bias - mean) * factor + (0 if shift is None else shift), before)
            for weight in (value for _, value in own if value.ndim > 1 and len(value) == len(factor)):
                folded = weight * factor.reshape(-1, *[1] * (weight.ndim - 1))
                yield FloatWeight(name, folded, before)
                yield from [FloatWeight(name, folded.T, before)] if weight.ndim == 2 else []
