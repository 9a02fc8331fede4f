"""A cast that is made each time it is read, so that a large model is in memory only once."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from numerics._support.torch_internals import Args, Kwargs, without_dispatch_modes


class DeferredCast(Tensor):
    """`source` in another dtype. It holds no values, and any op on it gives a plain tensor."""

    source: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, source: Tensor, dtype: torch.dtype) -> "DeferredCast":
        cast = Tensor._make_wrapper_subclass(cls, source.shape, source.stride(), dtype=dtype)
        cast.source = source
        cast._is_param = isinstance(source, nn.Parameter)
        return cast

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:  # type: ignore[override]
        return op(*tree_map(realized, args), **tree_map(realized, kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return DeferredCast, (self.source, self.dtype)


def realized(value: Any) -> Any:
    """The values of a deferred cast. Anything else is given back as it is."""
    if type(value) is not DeferredCast:
        return value
    with without_dispatch_modes():
        return value.source.detach().to(value.dtype, copy=True)
