"""The stack of function modes, and the other insides of torch that a patched module needs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import _pop_mode_temporarily


def function_modes() -> list[Any]:
    """The innermost comes last."""
    return [torch._C._get_function_stack_at(index) for index in range(torch._C._len_torch_function_stack())]


def without_innermost_mode() -> contextlib.AbstractContextManager[Any]:
    return _pop_mode_temporarily()


def put_parameter(module: torch.nn.Module, path: str, tensor: Any) -> None:
    """Put any tensor in a parameter's place, which `setattr` refuses."""
    owner, _, name = path.rpartition(".")
    module.get_submodule(owner)._parameters[name] = tensor


@contextlib.contextmanager
def global_forward_hook(hook: Callable[..., Any]) -> Iterator[None]:
    """One that takes keywords. torch leaves a mark of such a hook behind, of which torch.compile warns."""
    with torch.nn.modules.module.register_module_forward_hook(hook, with_kwargs=True) as handle:
        try:
            yield
        finally:
            torch.nn.modules.module._global_forward_hooks_with_kwargs.pop(handle.id, None)
