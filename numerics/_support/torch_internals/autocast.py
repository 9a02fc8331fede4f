"""`torch.autocast`: steering its regions, giving the CPU the lists of CUDA, and exporting its casts."""

import ast
import contextlib
import functools
import inspect
import sys
import textwrap
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from numerics._support.torch_internals import (
    Args,
    DispatchMode,
    Kwargs,
    OpOverload,
    _is_composite,
    without_dispatch_modes,
)

_KEYS = torch._C.DispatchKey
_ASKED = "_numerics_asked"
_RECURRENT = {
    f"aten::{name}.{form}" for name in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")
}
"""CUDA lowers each as a whole, in cuDNN's kernel. The CPU does so to an LSTM, in oneDNN's."""


@dataclass(frozen=True)
class Region:
    """What one `torch.autocast` asks for, whether or not this machine can give it."""

    device: str
    dtype: torch.dtype | None
    enabled: bool | None
    """None where torch switched it off for want of a GPU, and its source does not say."""
    is_callers: bool = False


class CallersAutocast(torch.autocast):
    """The region around a whole call, which is no part of the model."""


@contextlib.contextmanager
def steering(enter: Callable[[Region], contextlib.AbstractContextManager[Any]]) -> Iterator[None]:
    """Have each `torch.autocast` of this thread enter `enter(region)` in place of its own state."""
    kind, thread, entered = torch.autocast, threading.get_ident(), list[Any]()
    own_init, own_enter, own_exit = kind.__init__, kind.__enter__, kind.__exit__

    @functools.wraps(own_init)
    def init(self: Any, device_type: str, dtype: Any = None, enabled: bool = True, *a: Any, **k: Any) -> None:
        own_init(self, device_type, dtype, enabled, *a, **k)
        setattr(self, _ASKED, Region(device_type, dtype, bool(enabled), isinstance(self, CallersAutocast)))

    def on_enter(self: Any) -> Any:
        if threading.get_ident() != thread:
            return own_enter(self)
        entered.append(enter(getattr(self, _ASKED, None) or _made_earlier(self)))
        entered[-1].__enter__()
        return self

    def on_exit(self: Any, *exception: Any) -> Any:
        is_ours = threading.get_ident() == thread
        return entered.pop().__exit__(*exception) if is_ours else own_exit(self, *exception)

    with mock.patch.multiple(kind, __init__=init, __enter__=on_enter, __exit__=on_exit):
        yield


def _made_earlier(instance: Any) -> Region:
    """Such as a decorator. With no GPU, one for CUDA has forgotten whether it was enabled."""
    is_lost = instance.device == "cuda" and not instance._enabled and not torch.cuda.is_available()
    return Region(instance.device, instance.fast_dtype, _as_decorated() if is_lost else instance._enabled)


def _as_decorated() -> bool | None:
    """The `enabled` of the running decorator, as its source spells it."""
    frame: Any = sys._getframe(3)
    while frame.f_code.co_name == "__enter__":
        frame = frame.f_back
    try:
        function: Any = ast.parse(textwrap.dedent(inspect.getsource(frame.f_locals["func"]))).body[0]
        calls = (other for other in function.decorator_list if isinstance(other, ast.Call))
        (call,) = (other for other in calls if ast.unparse(other.func).endswith("autocast"))
        given = {keyword.arg: keyword.value for keyword in call.keywords}
        place = 2 if "device_type" in given or ast.unparse(call.args[:1]).startswith("'") else 0  # type: ignore[arg-type]
        value = given.get("enabled", call.args[place] if len(call.args) > place else None)
        return None if None in given else value is None or bool(ast.literal_eval(value))
    except (KeyError, OSError, TypeError, SyntaxError, AttributeError, ValueError):
        return None


@contextlib.contextmanager
def autocast_state(device: str, dtype: torch.dtype, enabled: bool) -> Iterator[None]:
    """Like `torch.autocast`, but it takes float32 too, needs no GPU, and leaves no node in an export."""
    before = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
    torch.set_autocast_dtype(device, dtype)
    torch.set_autocast_enabled(device, enabled)
    torch.autocast_increment_nesting()
    try:
        yield
    finally:
        if not torch.autocast_decrement_nesting() or (enabled and dtype != before[0]):
            torch.clear_autocast_cache()
        torch.set_autocast_dtype(device, before[0])
        torch.set_autocast_enabled(device, before[1])


def _listed(key: str) -> set[str]:
    return set(torch._C._dispatch_get_registrations_for_dispatch_key(key))


@contextlib.contextmanager
def cuda_lists() -> Iterator[None]:
    """Have the CPU's autocast cast what CUDA's does, and nothing else."""
    cuda, libraries = _listed("AutocastCUDA"), dict[str, torch.library.Library]()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That a kernel is overridden.
            for name in sorted(cuda | _listed("AutocastCPU") | _RECURRENT):
                space, _, rest = name.partition("::")
                packet, _, overload = rest.partition(".")
                op = getattr(getattr(getattr(torch.ops, space), packet, None), overload or "default", None)
                if op is not None:
                    library = libraries[space] = libraries.get(space) or torch.library.Library(space, "IMPL")
                    rule = _as_on_cuda if name in cuda else _lowered if name in _RECURRENT else None
                    kernel = functools.partial(rule, op) if rule else torch.library.fallthrough_kernel
                    library.impl(op, kernel, "AutocastCPU", allow_override=True)
        yield
    finally:
        for library in libraries.values():
            library._destroy()


class _ArrivedError(Exception):
    """Holds the call that an autocast kernel makes once it has cast the arguments."""


class _OnCuda(Tensor):
    """Has a dtype and CUDA's dispatch keys, and stands for a tensor that is elsewhere."""

    stands_for: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(real: Tensor, dtype: torch.dtype) -> "_OnCuda":
        empty, device = torch.empty(0, dtype=dtype, device="meta"), torch.device("cuda", 0)
        made: Any = Tensor._make_subclass(
            _OnCuda, empty, dispatch_device=True, device_for_backend_keys=device
        )
        made.stands_for = real
        return made

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:  # type: ignore[override]
        if op is torch.ops.prim.device.default:
            return torch.device("cuda", 0)
        if op is torch.ops.aten.to.dtype:
            return cls.of(args[0].stands_for, args[1])
        raise _ArrivedError(op, args, kwargs or {})


def _as_on_cuda(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Let CUDA's own autocast kernel rewrite the call, and make that call on the CPU."""
    try:
        with (
            without_dispatch_modes(),
            torch._C.DisableTorchFunction(),
            torch._C._DisablePythonDispatcher(),
            torch.inference_mode(),
            autocast_state("cuda", torch.get_autocast_dtype("cpu"), True),
        ):
            stand_ins = tree_map_only(Tensor, lambda tensor: _OnCuda.of(tensor, tensor.dtype), (args, kwargs))
            op._op_dk(_KEYS.AutocastCUDA, *stand_ins[0], **stand_ins[1])
    except _ArrivedError as arrived:
        op, *call = arrived.args
        args, kwargs = tree_map_only(Tensor, _cast_like, tuple(call))
    with torch._C._DisableAutocast():
        return op(*args, **kwargs)


def _lowered(op: OpOverload, *args: Any) -> Any:
    def lower(tensor: Tensor) -> Tensor:
        is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(torch.get_autocast_dtype("cpu")) if is_eligible else tensor

    with torch._C._DisableAutocast():
        return op(*tree_map_only(Tensor, lower, args))


class LoweredLstm(TorchFunctionMode):
    """With oneDNN off, lowers an LSTM as a whole, as autocast does with it on."""

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        is_fused = func is torch.lstm and isinstance(args[1], tuple) and args[1][0].shape == args[1][1].shape
        if is_fused and torch.is_autocast_enabled("cpu"):
            return _lowered(func, *args)
        return func(*args, **(kwargs or {}))


def _cast_like(stand_in: Any) -> Tensor:
    real = stand_in.stands_for
    return real if real.dtype == stand_in.dtype else real.to(stand_in.dtype)


def _tensors(args: Args) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]


class _Parts(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Any] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        self.seen += [(op, [tensor.dtype for tensor in _tensors(args)])] if op.namespace != "prim" else []
        return op(*args, **(kwargs or {}))


def _casts_inside(op: OpOverload, args: Args, kwargs: Kwargs) -> bool:
    """Whether autocast changes the parts of an op that it does not list, as it does `einsum`'s on the CPU."""
    if (
        not _is_composite(op)
        or op._schema.is_mutable
        or any(argument.alias_info for argument in op._schema.returns)
    ):
        return False
    runs = []
    for enabled in (True, False):
        with (
            contextlib.suppress(RuntimeError),
            autocast_state("cpu", torch.get_autocast_dtype("cpu"), enabled),
        ):
            with _Parts() as parts:
                op(*args, **kwargs)
            runs.append(parts.seen)
    return len(runs) == 1 or (bool(runs) and runs[0] != runs[1])


@contextlib.contextmanager
def exporting_casts() -> Iterator[None]:
    """Have torch.export record each cast that autocast makes. By itself it records ops before that."""
    from torch._higher_order_ops.wrap import WrapWithAutocast
    from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode

    record, is_listed = (
        ProxyTorchDispatchMode.__torch_dispatch__,
        torch._C._dispatch_has_kernel_for_dispatch_key,
    )

    def dispatch(mode: Any, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        is_on = mode.pre_dispatch and torch.is_autocast_enabled("cpu")
        if is_on and isinstance(op, OpOverload) and op.namespace != "prim" and _tensors(args):
            if op is torch.ops.aten.lstm.input and args[1][0].shape == args[1][1].shape:  # No projection.
                with mode:
                    return _lowered(op, *args)
            listed = is_listed(op.name(), "AutocastCPU") and not _falls_through(op)
            if listed or _casts_inside(op, args, kwargs or {}):
                key = _KEYS.AutocastCPU if listed else _KEYS.CompositeImplicitAutograd
                with mode:
                    return op._op_dk(key, *args, **(kwargs or {}))
        return record(mode, op, types, tuple(args), dict(kwargs or {}))

    def region(_: Any, device: str, dtype: Any, enabled: bool, cache: Any, body: Any, *args: Any) -> Any:
        with torch.autocast(
            device, dtype, enabled, cache
        ):  # Node by node, each op keeps its module and line.
            return fx.Interpreter(body).run(*args)

    with (
        mock.patch.object(ProxyTorchDispatchMode, "__torch_dispatch__", dispatch),
        mock.patch.object(WrapWithAutocast, "__call__", region),
    ):
        yield


def _falls_through(op: OpOverload) -> bool:
    return bool(torch._C._dispatch_kernel_for_dispatch_key_is_fallthrough(op.name(), _KEYS.AutocastCPU))
