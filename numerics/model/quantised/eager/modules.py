"""Which module and which function is running, in a callable whose modules may be out of reach."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from numerics._support.torch_internals import OpOverload
from numerics._support.torch_internals.function_modes import global_forward_hook

_PACKET = type(torch.ops.aten.add)
After = Callable[[nn.Module, tuple[Any, ...], dict[str, Any], Any], Any]


def name_of_function(func: Any) -> str:
    """`quantized.linear` for that op, and `aten.linear` for any spelling of torch's own."""
    if isinstance(func, OpOverload):
        return str(func).rpartition(".")[0]
    if isinstance(func, _PACKET):
        return str(func)
    name = getattr(func, "__name__", "")
    is_view = name == "__get__" and getattr(func.__self__, "__name__", "") in ("T", "mT", "data")
    return f"aten.{func.__self__.__name__ if is_view else name}"


class RunningModules:
    """Tracks the path of the module that is being called."""

    def __init__(self) -> None:
        self._paths: dict[nn.Module, str] = {}
        self._stack: list[nn.Module] = []

    @property
    def path(self) -> str:
        """Within the outermost module. A fake quantiser counts as part of the module that holds it."""
        own = (module for module in reversed(self._stack) if not hasattr(module, "fake_quant_enabled"))
        return self._paths.get(next(own, nn.Identity()), "")

    @property
    def is_observing(self) -> bool:
        """Whether an observer is gathering statistics, which is no op of the model's."""
        last = self._stack[-1] if self._stack else None
        return hasattr(last, "calculate_qparams") and not hasattr(last, "fake_quant_enabled")

    @contextlib.contextmanager
    def followed(self, after: After) -> Iterator[None]:
        """`after` sees each module's call, and may give another result for it."""

        def enter(module: nn.Module, args: Any) -> None:
            if module not in self._paths:
                for path, value in module.named_modules(prefix=self.path):
                    self._paths.setdefault(value, path.replace("_orig_mod.", "").removesuffix("_orig_mod"))
            self._stack.append(module)

        def leave(module: nn.Module, args: Any, kwargs: Any, result: Any) -> Any:
            try:
                return after(module, args, kwargs, result)
            finally:
                self._stack.pop()

        self._stack.clear()
        with register_module_forward_pre_hook(enter), global_forward_hook(leave):
            yield


def is_ao_module(module: nn.Module) -> bool:
    home = type(module).__module__
    return home.startswith("torch.ao.nn.") and ".quantized." in home and ".reference." not in home


def closed_weights(module: nn.Module) -> list[Tensor]:
    """The weights of a recurrent layer or an embedding, whose kernels take them in a closed form."""
    if not is_ao_module(module):
        return []
    if callable(getter := getattr(module, "get_weight", None)):
        return list(getter().values())
    return [module.weight()] if hasattr(module, "num_embeddings") else []  # type: ignore[operator]
