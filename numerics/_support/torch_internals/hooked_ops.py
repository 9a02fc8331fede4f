"""Intercepting a few ops while the others run at full speed. A dispatch mode makes each four times slower."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch

from numerics._support.torch_internals import Args, Kwargs, OpOverload, _is_composite

Hook = Callable[[OpOverload, Args, Kwargs], Any]
_NAME = "TESTING_ONLY_GenericMode"
"""A dispatch key that torch leaves free. It is off, and so are its kernels, until a thread includes it."""
_KEY = torch._C._dispatch_key_parse(_NAME)


class HookedOps:
    """Some ATen ops that can be handed to a hook. A process can have only one of these."""

    def __init__(self, ops: Iterable[OpOverload]) -> None:
        self._hook: Hook
        self._others, self._own = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
        self._others.fallback(torch.library.fallthrough_kernel, _NAME)
        for op in ops:
            if not _is_composite(op):
                self._own.impl(op, functools.partial(self._kernel, op), _NAME)

    def _kernel(self, op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEY)):
            return self._hook(op, args, kwargs)

    def through(self, hook: Hook) -> Self:
        """Inside a `with` block, `hook` is called in place of each op of this thread, before autograd."""
        self._hook = hook
        return self

    def __enter__(self) -> None:
        torch._C._dispatch_tls_set_dispatch_key_included(_KEY, True)

    def __exit__(self, *exception: object) -> None:
        torch._C._dispatch_tls_set_dispatch_key_included(_KEY, False)
