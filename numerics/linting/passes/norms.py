"""Layer norm and group norm, spelled out with `var_mean`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from numerics._support.formats.floats import FLOATS, is_wider, name_of
from numerics.linting.passes.nodes import arguments_of, aten, dtype_of, value_of
from numerics.linting.passes.rewrites import Context, Emit, Graphs, Rewrite, cast, rewritten, with_parts
from numerics.policy.load import PolicyLike

_LAYER_NORMS = (aten.layer_norm.default, aten.native_layer_norm.default)
_GROUP_NORMS = (aten.group_norm.default, aten.native_group_norm.default)


def decompose_norms(program: Graphs, policy: PolicyLike = None, *, backend: str | None = None) -> Graphs:
    """Spell out each layer norm and group norm, in float32, or wider where the policy asks."""
    return rewritten(program, find_norms, policy, backend)


def find_norms(graph: fx.Graph, context: Context) -> Iterator[Rewrite]:
    for node in graph.nodes:
        if (
            node.target in (*_LAYER_NORMS, *_GROUP_NORMS)
            and (dtype := name_of(dtype_of(node.args[0]))) in FLOATS
        ):
            required = context.policy.setting("require", "accumulate", context.site(node, dtype)).value
            wide = (
                "float64"
                if any(is_wider(name, "float32") for name in (dtype, required or dtype))
                else "float32"
            )
            step = functools.partial(_normalized, node, getattr(torch, wide))
            yield Rewrite(f"decomposed into var_mean, in {wide}", node, *with_parts(node, step))


def _normalized(node: fx.Node, wide: torch.dtype, emit: Emit, new: Callable[[Any], Any]) -> Any:
    given = new(arguments_of(node))
    rank = value_of(node.args[0]).dim()
    x, weight, bias = (cast(emit, given[name], wide) for name in ("input", "weight", "bias"))
    if grouped := node.target in _GROUP_NORMS:
        groups = given.get("num_groups") or given["group"]
        x = emit(aten.unflatten.int, x, 1, [groups, -1])
        dims = list(range(2, rank + 1))
        per_channel = [-1, *[1] * (rank - 2)]
        weight, bias = (
            none if none is None else emit(aten.reshape.default, none, per_channel) for none in (weight, bias)
        )
    else:
        dims = list(range(rank - len(given["normalized_shape"]), rank))
    variance, mean = emit(aten.var_mean.correction, x, dims, correction=0, keepdim=True)
    scale = emit(aten.rsqrt.default, emit(aten.add.Tensor, variance, given["eps"]))
    result = emit(aten.mul.Tensor, emit(aten.sub.Tensor, x, mean), scale)
    if grouped:
        result = emit(aten.flatten.using_ints, result, 1, 2)
        mean, scale = (emit(aten.squeeze.dims, value, dims) for value in (mean, scale))
    if weight is not None:
        result = emit(aten.mul.Tensor, result, weight)
    if bias is not None:
        result = emit(aten.add.Tensor, result, bias)
    if not isinstance(old := value_of(node), list | tuple):
        return cast(emit, result, old.dtype)
    return [cast(emit, ours, theirs.dtype) for ours, theirs in zip((result, mean, scale), old, strict=True)]
