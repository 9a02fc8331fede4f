"""Which tensors a run on a GPU would leave on the CPU, in a test that names its device.

Here that device is the CPU, so `x.to(device)` does nothing, and only a function mode can see it.
"""

import linecache
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from numerics._support.torch_internals import Args, Kwargs, has_default_device
from numerics.model.program.locations import calling_frame, calling_line
from numerics.pytest_plugin.portability.marks import ON_HOST, PLAIN, memory_of

LIFT = torch.ops.aten.lift_fresh.default
"""It brings in a tensor that no op made, as from NumPy."""
_LITERAL = re.compile(r"""(?:\(|device ?= ?)["']cpu["']""")
_DEVICE_WORDS = frozenset(("cpu", "cuda", "is_cpu", "is_cuda"))
_SCRIPTED = (torch.jit.ScriptFunction, torch.jit.ScriptModule)
_FACTORY_NAMES = """
tensor as_tensor asarray scalar_tensor empty empty_strided zeros ones full eye arange linspace logspace rand
randn randint randperm normal tril_indices triu_indices bartlett_window blackman_window hamming_window
hann_window kaiser_window
"""
_FACTORIES = {
    torch.fft.fftfreq,
    torch.fft.rfftfreq,
    *(getattr(torch, part) for part in _FACTORY_NAMES.split()),
}
_DEVICE_OF = Tensor.device.__get__
_OF_INTEREST = {*_FACTORIES, _DEVICE_OF, Tensor.cpu, Tensor.to, Tensor.type_as}


def caller_may_choose_device() -> bool:
    """Whether the running op's caller names a device, or holds TorchScript, which may do so out of sight."""
    frame = calling_frame()
    code = frame.f_code
    words = (word for word in (*code.co_names, *code.co_consts) if type(word) is str)
    held = (*frame.f_locals.values(), *map(frame.f_globals.get, code.co_names))
    return not _DEVICE_WORDS.isdisjoint(words) or any(issubclass(type(value), _SCRIPTED) for value in held)


def _is_on_host(tensor: Tensor) -> bool:
    return getattr(memory_of(tensor), ON_HOST, False)


class Placement(TorchFunctionMode):
    """A tensor is on the host if it was made with no device, or from such tensors, or sent to `cpu` by name.

    One that is older than the mode counts as on the device.
    """

    def __init__(self, is_the_tests: Callable[[str], bool]) -> None:
        super().__init__()
        self._is_the_tests = is_the_tests
        self._borrowed: dict[int, tuple[torch.device, bool]] = {}
        """Each value of `x.device`, and whether `x` was on the host."""
        self._to_host: bool | None = None
        self.is_named = False
        """Whether the test's own code put a tensor on a device that it was given."""

    def runs_on_host(self, op: object, memories: Sequence[UntypedStorage | None]) -> bool:
        if self._to_host is not None:
            return self._to_host
        if op is LIFT:
            return not has_default_device()
        return bool(memories) and all(getattr(memory, ON_HOST, False) for memory in memories)

    def __torch_function__(
        self, function: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not ("device" in kwargs or function in _OF_INTEREST) or torch.compiler.is_compiling():
            return function(*args, **kwargs)
        if function == _DEVICE_OF:
            device = function(*args)
            self._borrowed[id(device)] = device, _is_on_host(args[0])
            return device
        to_host = self._destination(function, args, kwargs)
        if to_host is None:
            return function(*args, **kwargs)
        self._to_host = to_host
        try:
            result = function(*args, **kwargs)
            moved = args and type(result) in PLAIN and isinstance(args[0], Tensor)
            if moved and memory_of(result) is memory_of(args[0]) and _is_on_host(result) != to_host:
                return result.clone()  # The original stays where it is.
            return result
        finally:
            self._to_host = None

    def _destination(self, function: Any, args: Args, kwargs: Kwargs) -> bool | None:
        """Whether the call puts its result on the host. None where that follows from its tensors."""
        device = kwargs.get("device")
        if function is Tensor.cpu:
            return True
        if (function is Tensor.to or function is Tensor.type_as) and len(args) > 1 and device is None:
            device = args[1]
        if isinstance(device, Tensor):
            return _is_on_host(device)
        if isinstance(device, str | torch.device):
            return self._means_host(device)
        return not has_default_device() if function in _FACTORIES and not _has_tensor(args) else None

    def _means_host(self, device: str | torch.device) -> bool:
        if id(device) in self._borrowed:
            return self._borrowed[id(device)][1]
        file, line = calling_line()
        text = linecache.getline(file, line)
        if _LITERAL.search(text) and "cuda" not in text:
            return True
        self.is_named = self.is_named or (str(device) == "cpu" and self._is_the_tests(file))
        return False


def _has_tensor(args: Args) -> bool:
    return bool(args) and isinstance(args[0], Tensor)
