"""Variance as two sums, for a compiler that would lower it through float64."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from numerics.linting.passes.nodes import arguments_of, aten, dtype_of, value_of
from numerics.linting.passes.rewrites import Emit, Rewrite, cast, with_parts
from numerics.model.program.nodes import op_of
from numerics.policy.ops import family


def in_two_passes(node: fx.Node, accumulator: str) -> Rewrite | None:
    """None for any node but a plain `var`, `std`, `var_mean` or `std_mean`."""
    if family(op_of(node)) not in ("var", "std", "var_mean", "std_mean") or not value_of(node.args[0]).dim():
        return None
    given = arguments_of(node)
    correction = given.get("unbiased") if given.get("correction") is None else given["correction"]
    if (correction := 1 if correction is None else correction) != int(correction):
        return None
    step = functools.partial(_two_passes, node, int(correction), getattr(torch, accumulator))
    return Rewrite(f"spelled as two sums, in {accumulator}", node, *with_parts(node, step))


def _two_passes(
    node: fx.Node, correction: int, wide: torch.dtype, emit: Emit, new: Callable[[Any], Any]
) -> Any:
    given, name, dtype = arguments_of(node), family(op_of(node)), dtype_of(node.args[0])
    assert dtype is not None
    dims, keepdim = list(given.get("dim") or range(value_of(node.args[0]).dim())), bool(given.get("keepdim"))
    x = cast(emit, new(node.args[0]), wide)
    mean = emit(aten.mean.dim, x, dims, True)
    distance = emit(aten.sub.Tensor, x, mean)
    squares = emit(aten.sum.dim_IntList, emit(aten.mul.Tensor, distance, distance), dims, keepdim)
    count = functools.reduce(
        functools.partial(emit, operator.mul), [emit(aten.sym_size.int, x, dim) for dim in dims]
    )
    if correction:
        count = emit(torch.sym_max, emit(operator.sub, count, correction), 0)
    spread = emit(aten.div.Tensor, squares, count)
    spread = cast(emit, emit(aten.sqrt.default, spread) if name.startswith("std") else spread, dtype)
    if not name.endswith("_mean"):
        return spread
    return [spread, cast(emit, mean if keepdim else emit(aten.squeeze.dims, mean, dims), dtype)]
