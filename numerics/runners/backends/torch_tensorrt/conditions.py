"""The arguments for which Torch-TensorRT refuses an op that it has a converter for."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.torch_internals import OpOverload, named_arguments

Given = Mapping[str, Any]
"""A call's arguments by name, with fake tensors, and the node itself as `node`."""

_LARGEST_K = 3840
_CASTS = (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.int8, torch.bool)


def uses_first_result_only(node: fx.Node) -> bool:
    return [user.args[1] for user in node.users if user.target is operator.getitem and user.users] == [0]


def _first_result_only(given: Given) -> bool:
    return uses_first_result_only(given["node"])


def _on_booleans(given: Given) -> bool:
    operands = [given[name] for name in ("self", "other") if name in given]
    return all(
        operand.dtype == torch.bool if isinstance(operand, Tensor) else type(operand) is bool
        for operand in operands
    )


def _small(count: object) -> bool:
    return isinstance(count, int) and count <= _LARGEST_K


def _plain_indices(given: Given) -> bool:
    kinds = (torch.int32, torch.int64, torch.bool)
    return all(value is None or value.dtype in kinds for value in given["indices"])


def _matching_attention(given: Given) -> bool:
    query, key, value = (given[name].shape for name in ("query", "key", "value"))
    free = {len(query) - 2, *([1] if given.get("enable_gqa") else [])}
    if len(query) != len(key) or key != value:
        return False
    return all(query[dim] == key[dim] for dim in range(len(query)) if dim not in free)


def _only_adds_axes(given: Given) -> bool:
    return all(
        size == 1 for dim, size in enumerate(given["shape"]) if dim not in given["broadcast_dimensions"]
    )


def _default_options(given: Given) -> bool:
    return given.get("dtype") is None and given.get("layout") is None


_NEEDS: list[tuple[str, str, Callable[[Given], bool]]] = [
    (
        "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training native_group_norm",
        "its mean and variance unused",
        _first_result_only,
    ),
    ("max min", "its indices unused", _first_result_only),
    (
        "embedding_bag _embedding_bag",
        "flat indices, and only its first result used",
        lambda given: _first_result_only(given) and given["indices"].dim() == 1,
    ),
    ("_to_copy", "a cast to one of TensorRT's dtypes", lambda given: given["dtype"] in _CASTS),
    ("bitwise_and bitwise_or bitwise_xor bitwise_not", "boolean operands", _on_booleans),
    (
        "avg_pool1d avg_pool2d avg_pool3d",
        "no ceil_mode and no divisor_override",
        lambda given: not given["ceil_mode"] and given.get("divisor_override") is None,
    ),
    (
        "max_pool1d max_pool2d max_pool3d",
        "no ceil_mode and no dilation",
        lambda given: not given["ceil_mode"] and set(given["dilation"]) <= {1},
    ),
    ("topk", f"k up to {_LARGEST_K}", lambda given: _small(given["k"])),
    (
        "sort",
        f"up to {_LARGEST_K} elements",
        lambda given: _small(given["self"].shape[given["dim"]] if given["self"].dim() else 1),
    ),
    ("index index_put", "int32, int64 or boolean indices", _plain_indices),
    (
        "as_strided diagonal",
        "a result that is not empty",
        lambda given: 0 not in given["node"].meta["val"].shape,
    ),
    (
        "cat",
        "operands of one rank",
        lambda given: len({value.dim() for value in given["tensors"]}) == 1,
    ),
    (
        "split split_with_sizes",
        "sizes that do not depend on data",
        lambda given: len(given["node"].all_input_nodes) == 1,
    ),
    ("scatter_reduce", "include_self", lambda given: given["include_self"]),
    ("native_dropout", "inference mode", lambda given: given["train"] is False),
    ("rand randn randperm", "no dtype and no layout", _default_options),
    ("scaled_dot_product_attention", "keys and values of one shape, like the queries'", _matching_attention),
    ("broadcast_in_dim", "new axes of size 1", _only_adds_axes),
]
CONDITIONS = {name: (need, holds) for names, need, holds in _NEEDS for name in names.split()}


def unmet_need(node: fx.Node) -> str | None:
    """What the converter needs and this call does not give."""
    if (
        not isinstance(node.target, OpOverload)
        or (name := node.target.__name__.split(".")[0]) not in CONDITIONS
    ):
        return None
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda other: other.meta.get("val"))
    need, holds = CONDITIONS[name]
    return None if holds({**named_arguments(node.target, args, kwargs), "node": node}) else need
