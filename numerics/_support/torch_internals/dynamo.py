"""`torch.compile`: telling what is compiled, watching what it does, and leaving parts to eager PyTorch."""

import contextlib
import dis
import inspect
import operator
import sys
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import nn

from numerics._support.torch_internals.split_graphs import withholding

Wrapping = Callable[[Any], Any]
"""Compiles a module or a function, with the options that the user gave."""
_Function = TypeVar("_Function", bound=Callable[..., Any])


def constant_for_dynamo(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second and a half that importing Dynamo takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def wrapping_of(value: Any) -> Wrapping | None:
    """How `value` was compiled, if it is a module or a function that `torch.compile` returned."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    if frames is None:
        return None
    if isinstance(value, frames.OptimizedModule):
        context = value.dynamo_ctx
    elif isinstance(value, types.FunctionType) and value.__globals__ is vars(frames):
        cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        context = cells["self"].cell_contents if "self" in cells else None
    else:
        return None
    return context if isinstance(context, frames.OptimizeContext) else None


def unwrapped(value: Any) -> Any:
    """The module or the function inside a compiled one."""
    return value._orig_mod if isinstance(value, nn.Module) else value._torchdynamo_orig_callable


def carry_compiles(old: nn.Module, new: nn.Module, keep: bool) -> bool:
    """Have `new`, a deep copy of `old`, compiled as that is, or not at all. Says whether `old` is."""
    if wrapping_of(old):
        if not keep:
            new.forward = unwrapped(new).__call__
        return True
    if wrap := wrapping_of(old._compiled_call_impl):
        new._compiled_call_impl = wrap(new._call_impl) if keep else None
    members = {**vars(type(old)), **vars(old)}.items()
    methods = [
        (name, other) for name, other in members if type(other) is types.FunctionType and wrapping_of(other)
    ]
    for name, method in methods:
        inner = inspect.unwrap(method, stop=inspect.ismethod)
        if name not in vars(old) or getattr(inner, "__self__", None) is old:
            inner = types.MethodType(getattr(inner, "__func__", inner), new)
        if name != "_compiled_call_impl":
            vars(new)[name] = (wrapping_of(method) or _as_it_is)(inner) if keep else inner
    return bool(methods)


def _as_it_is(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class CompileExclusions:
    """What is taken away from every `torch.compile`, to find which part is at fault or to mend it."""

    lines: frozenset[tuple[str, int]] = frozenset()
    """Source lines whose ops run in eager PyTorch."""
    modules: frozenset[str] = frozenset()
    """Modules that do."""
    backend: str | None = None
    """A backend to use in place of the one that was asked for. `off` compiles nothing."""
    withheld: frozenset[tuple[str, int]] = frozenset()
    """Source lines that Dynamo captures, and whose ops the backend does not get."""


def restrain(modules: Mapping[str, nn.Module], exclusions: CompileExclusions) -> None:
    """Leave the restraint's modules to eager PyTorch, and keep the others compiled.

    A break in a loop, as in `nn.Sequential`, ends that frame's compile, and torch's own code starts none.
    """
    for name, module in modules.items() if exclusions.lines or exclusions.modules else ():
        if name in exclusions.modules:
            module.forward = torch.compiler.disable(module.forward)
        elif type(module).__module__.startswith("torch.nn.") and not wrapping_of(module.forward):
            module.forward = _in_a_frame(module.forward)


def _in_a_frame(forward: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    call.__code__ = call.__code__.replace()  # Dynamo gives up on code, and so on all that share it.
    return call


@dataclass(frozen=True)
class Activity:
    """What Dynamo has done in this process."""

    frames: int = 0
    graphs: int = 0
    breaks: Counter[str] = field(default_factory=Counter)
    inductor: int = 0
    """Above zero once Inductor has had a graph."""

    @classmethod
    def now(cls) -> "Activity":
        counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", defaultdict(Counter))
        frames, graphs = counters["frames"]["total"], counters["stats"]["unique_graphs"]
        return cls(frames, graphs, Counter(counters["graph_break"]), sum(counters["inductor"].values()))

    def __add__(self, other: "Activity") -> "Activity":
        return Activity(*map(operator.add, vars(self).values(), vars(other).values()))

    def since(self, before: "Activity") -> "Activity":
        return Activity(*map(operator.sub, vars(self).values(), vars(before).values()))


def forget_compiles() -> None:
    """Drop what Dynamo has compiled and learnt, so that a compile shows, and goes the same way each time."""
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset()


@contextlib.contextmanager
def compiling(exclusions: CompileExclusions) -> Iterator[None]:
    """Compile under the restraint, and never fall back to eager PyTorch for having compiled too often."""
    import torch._dynamo

    with contextlib.ExitStack() as stack:
        stack.enter_context(
            torch._dynamo.config.patch(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize)
        )
        if exclusions.backend == "off":
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        elif exclusions.backend:
            stack.enter_context(torch.compiler.set_stance("default", force_backend=exclusions.backend))
        if exclusions.lines:
            stack.enter_context(_breaking_at(exclusions.lines))
            stack.enter_context(_breaking_before_regions())
            stack.enter_context(_resuming_after_operators(exclusions.lines))
        if exclusions.withheld:
            stack.enter_context(withholding(exclusions.withheld))
        yield


def _breaking_before_regions() -> contextlib.AbstractContextManager[Any]:
    """A break inside a `nested_compile_region` is otherwise an error."""
    from torch._dynamo.variables.higher_order_ops import TorchHigherOrderOperatorVariable
    from torch._higher_order_ops import invoke_subgraph

    region = type(TorchHigherOrderOperatorVariable.make(invoke_subgraph))
    return mock.patch.object(region, "_ALLOW_FALLBACK_TO_EAGER", True, create=True)


def _breaking_at(lines: Collection[tuple[str, int]]) -> contextlib.AbstractContextManager[Any]:
    """Break the graph wherever Dynamo would record an op for one of these lines."""
    from torch._dynamo.exc import unimplemented
    from torch._dynamo.output_graph import OutputGraph

    record = OutputGraph.create_proxy

    def unless_left_eager(graph: Any, kind: str, *args: Any, **kwargs: Any) -> Any:
        frame = graph.current_tx
        while frame and kind.startswith("call_") and not graph.should_exit:
            if (frame.f_code.co_filename, frame.lineno) in lines:
                unimplemented(
                    gb_type="Left to eager PyTorch", context="", explanation="A rule says so.", hints=[]
                )
            frame = frame.parent
        return record(graph, kind, *args, **kwargs)

    return mock.patch.object(OutputGraph, "create_proxy", unless_left_eager)


def _resuming_after_operators(lines: Collection[tuple[str, int]]) -> contextlib.AbstractContextManager[Any]:
    """Go on compiling after a break at an operator on one of these lines, as Dynamo does after a call.

    Otherwise the rest of the function runs in eager PyTorch, which hides a fault on any later line.
    """
    from torch._dynamo.symbolic_convert import InstructionTranslator, break_graph_if_unsupported

    def resuming(plain: Callable[..., None]) -> Callable[..., None]:
        resumes = break_graph_if_unsupported(push=True, msg_prefix="Left to eager PyTorch")(plain)

        def step(frame: Any, instruction: Any) -> None:
            (resumes if (frame.f_code.co_filename, frame.lineno) in lines else plain)(frame, instruction)

        return step

    table: list[Any] = list(InstructionTranslator.dispatch_table)
    for name in ("BINARY_OP", "COMPARE_OP", "UNARY_NEGATIVE", "UNARY_INVERT"):
        table[dis.opmap[name]] = resuming(table[dis.opmap[name]])
    return mock.patch.object(InstructionTranslator, "dispatch_table", table)


def with_recurrent_layers() -> contextlib.AbstractContextManager[Any]:
    """Have Dynamo put `nn.RNN`, `nn.GRU` and `nn.LSTM` in its graphs, and not leave them to eager PyTorch."""
    import torch._dynamo

    return torch._dynamo.config.patch(allow_rnn=True)


def outside_the_compile() -> contextlib.AbstractContextManager[Any]:
    """Hide the running compile from a trace, which would add symbols and guards to it that have no source."""
    from torch._guards import tracing

    return tracing(None)
