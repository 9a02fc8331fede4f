"""What a fix costs: the shares of the weights and of the multiplications that it keeps wide."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.flop_counter import flop_registry

from numerics._support.torch_internals import DispatchMode, decomposed
from numerics.diagnosis.records import FixCost
from numerics.diagnosis.search.plans import EAGER, FixRule, Plan
from numerics.model.program.nodes import info
from numerics.model.program.program import Program


class _Counting(DispatchMode):
    """With torch's formulas. Its own `FlopCounterMode` imports Dynamo, which an ONNX file never needs."""

    flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, formula = kwargs or {}, flop_registry.get(func.overloadpacket)
        if formula is None and (result := decomposed(self, func, args, kwargs)) is not NotImplemented:
            return result
        result = func(*args, **kwargs)
        self.flops += formula(*args, **kwargs, out_val=result) if formula else 0
        return result


def multiplications(node: fx.Node, values: Mapping[fx.Node, Any]) -> int:
    """Those of one matrix product, convolution or attention. 0 where torch cannot count them."""

    def outline(other: fx.Node) -> Any:
        value = values[other]
        return (value.shape, value.dtype) if isinstance(value, Tensor) else value

    def stand_in(other: fx.Node) -> Any:
        value = values[other]
        if not isinstance(value, Tensor):
            return value
        return torch.empty(
            value.shape, dtype=None if value.is_floating_point() else value.dtype, device="meta"
        )

    counts = _counts(node.target)
    if (key := repr(fx.node.map_arg((node.args, node.kwargs), outline))) not in counts:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), stand_in)
        try:
            with _Counting() as counter:
                node.target(*args, **kwargs)  # type: ignore[operator]
            counts[key] = counter.flops // 2
        except (RuntimeError, AssertionError):
            counts[key] = 0
    return counts[key]


@functools.cache
def _counts(op: object) -> dict[str, int]:
    return {}


def cost_of(plan: Plan, before: Program, after: Program, products: Mapping[fx.Node, int]) -> FixCost:
    """`products` has the multiplications of each op of `before`."""
    wide = {replace(rule, action="") for rule in plan if rule.action != EAGER}
    kept = sum(
        count
        for node, count in products.items()
        if wide & {FixRule.of(node, ""), FixRule.of_module(info(node).module, "")}
    )
    old, new = _weights(before), _weights(after)
    widened = sum(
        tensor.numel() for name, tensor in old.items() if new.get(name, tensor).itemsize > tensor.itemsize
    )
    total = sum(tensor.numel() for tensor in old.values())
    return FixCost(widened / (total or 1), kept / (sum(products.values()) or 1))


def _weights(program: Program) -> dict[str | None, Tensor]:
    """The widest form of each floating weight that the program reads, by the user's name for it."""
    named = ((info(n).label, program.weights[str(n.target)]) for n in program.nodes if n.op == "get_attr")
    floats = [
        (name, tensor) for name, tensor in named if isinstance(tensor, Tensor) and tensor.is_floating_point()
    ]
    return dict(sorted(floats, key=lambda pair: pair[1].itemsize))
