"""Every use of torch's private APIs is in this package. This module has those on ops and dispatch."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_unflatten

__all__ = [
    "HigherOrderOperator",
    "OpOverload",
    "tree_flatten",
    "tree_unflatten",
]

Args = Sequence[Any]
Kwargs = Mapping[str, Any]
_FAKE = torch._C._TorchDispatchModeKey.FAKE


@functools.cache
def _arguments(op: OpOverload) -> tuple[tuple[str, bool, Any], ...]:
    return tuple(
        (argument.name, argument.kwarg_only, argument.default_value) for argument in op._schema.arguments
    )


def named_arguments(op: OpOverload, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    """A call's arguments by their names in the op's schema, with defaults filled in."""
    return {
        name: args[index] if index < len(args) else kwargs.get(name, default)
        for index, (name, _, default) in enumerate(_arguments(op))
    }


def with_arguments(op: OpOverload, args: Args, kwargs: Kwargs, /, **changes: Any) -> tuple[Args, Kwargs]:
    """The same call with some arguments replaced by name."""
    positional, keywords = list(args), dict(kwargs)
    for index, (name, _, _) in enumerate(_arguments(op)):
        if name in changes and index < len(positional):
            positional[index] = changes[name]
        elif name in changes:
            keywords[name] = changes[name]
    return tuple(positional), keywords


def is_mutating(op: object) -> bool:
    return isinstance(op, OpOverload) and op._schema.is_mutable


def may_alias(op: object) -> bool:
    """Whether the result may share memory with an argument."""
    if not isinstance(op, OpOverload):
        return True
    declared = any(result.alias_info is not None for result in op._schema.returns)
    return declared or getattr(torch.Tag, "maybe_aliasing_or_mutating", None) in op.tags


@functools.cache
def out_of_place(op: OpOverload) -> OpOverload | None:
    """`aten.add.Tensor` for `aten.add_.Tensor`: the overload that takes the same arguments."""
    name = op._schema.name.partition("::")[2]
    plain = "__" + name.removeprefix("__i") if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), plain, None) if plain != name else None

    def signature(other: OpOverload) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in other._schema.arguments]

    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((overload for overload in overloads if signature(overload) == signature(op)), None)


@functools.cache
def pure_form(op: OpOverload) -> OpOverload | None:
    """The overload that returns what `op` writes in place or to `out`."""
    outs = [argument.name for argument in op._schema.arguments if argument.is_out]
    if not outs:
        return out_of_place(op) or (None if op._schema.name.endswith("_") else op)
    wanted = [(argument.name, str(argument.type)) for argument in op._schema.arguments if not argument.is_out]
    for overload in (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()):
        if [(argument.name, str(argument.type)) for argument in overload._schema.arguments] == wanted:
            return overload
    return None


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that leaves control flow and `torch.compile` working."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Wrapping each op in `torch._dynamo.disable` costs an import and a third of the time.


@functools.cache
def _is_composite(op: OpOverload) -> bool:
    keys = torch._C.DispatchKey
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has(keys.CompositeImplicitAutograd) and not has(keys.CPU)


@functools.cache
def is_view(op: OpOverload) -> bool:
    """Whether the op never does more than give another view of an argument's memory."""
    return op.is_view and not _is_composite(op)


def has_default_device() -> bool:
    """Whether `torch.set_default_device` or `with torch.device(...)` is in force, for the CPU too."""
    from torch.utils import _device

    return _device.CURRENT_DEVICE is not None


def decomposed(mode: TorchDispatchMode, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """A composite op's result, with its parts run under `mode`. NotImplemented for any other op."""
    if not _is_composite(op):
        return NotImplemented
    with mode:
        return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def through_shared_kernel(mode: TorchDispatchMode, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """For an op with a gradient of its own, whose kernel calls other ops: these run under `mode`."""
    with mode:
        return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


def is_tracing() -> bool:
    """Whether tensors have no values, or `torch.jit.trace` would record a dispatch mode's own ops."""
    return torch._C._get_dispatch_mode(_FAKE) is not None or torch._C._is_tracing()


def traced(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """A dispatch mode hides its ops from `torch.jit.trace`, which would make a convolution a constant."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C._dispatch_key_parse("Tracer"), False):
        return op(*args, **kwargs)


def is_watched() -> bool:
    """Whether a dispatch mode sees each op, as a tracer does."""
    return bool(torch._C._len_torch_dispatch_stack())


def without_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    return _disable_current_modes()


def find_op(name: str) -> Any:
    """The op object for `aten.mean.dim`."""
    return functools.reduce(getattr, name.split("."), torch.ops)


def defining_function(op: OpOverload) -> Callable[..., Any] | None:
    """The Python function behind an op made with `torch.library.custom_op`."""
    from torch._library.custom_ops import OPDEFS

    return getattr(OPDEFS.get(op._schema.name), "_init_fn", None)


def annotate_values(module: torch.fx.GraphModule, inputs: Args) -> None:
    """Give each node the fake `meta["val"]` that an exported graph carries."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv
    from torch.fx.passes.fake_tensor_prop import FakeTensorProp

    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    with contextlib.suppress(Exception):  # A graph that branches on data keeps the values found so far.
        FakeTensorProp(module, mode).propagate(*inputs)


@contextlib.contextmanager
def fresh_dynamo() -> Iterator[None]:
    """Compile from a clean slate, and raise where Dynamo would fall back to eager."""
    import torch._dynamo

    torch._dynamo.reset()
    with torch._dynamo.config.patch(
        suppress_errors=False, capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True
    ):
        yield


def dynamo_backend(name: str) -> Callable[..., Any]:
    from torch._dynamo import lookup_backend

    return lookup_backend(name)


def written_arguments(op: object, args: Args, kwargs: Kwargs) -> list[Any]:
    """The arguments that the op's schema says it writes to."""
    if not isinstance(op, OpOverload) or not op._schema.is_mutable:
        return []
    given = named_arguments(op, args, kwargs)
    return [
        given[argument.name]
        for argument in op._schema.arguments
        if argument.alias_info and argument.alias_info.is_write
    ]


def write_count(tensor: Tensor) -> int:
    """How often an op has written to the tensor's memory."""
    return tensor._version
