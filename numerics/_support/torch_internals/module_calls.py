"""Standing in for the call of every module, since torch's global pre-hook is not given the keywords."""

import contextlib
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

Interceptor = Callable[[nn.Module, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]
"""Gets a module, its arguments and a function that makes the call, and gives the result."""


@contextlib.contextmanager
def intercepting(interceptor: Interceptor) -> Iterator[None]:
    """Hand every module's call to `interceptor`. Compiled code runs eagerly, or it would hide its calls."""
    plain = nn.Module.__call__

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return plain(module, *args, **kwargs)
        return interceptor(module, args, kwargs, lambda: plain(module, *args, **kwargs))

    nn.Module.__call__ = call  # type: ignore[method-assign]
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        nn.Module.__call__ = plain  # type: ignore[method-assign]


def is_compiled_function(frame: FrameType) -> bool:
    """Whether it is the frame that `torch.compile` puts around a function."""
    return frame.f_globals.get("__name__") == "torch._dynamo.eval_frame" and (
        frame.f_code.co_name == "compile_wrapper"
    )


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that it is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base
