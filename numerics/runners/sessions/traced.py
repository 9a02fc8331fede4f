"""The graph of one call of a candidate that runs eagerly, with the modules and lines behind each op."""

import bisect
import contextlib
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from numerics._support.torch_internals import Args, Kwargs
from numerics._support.torch_internals.autograd import last_made, running_node
from numerics._support.torch_internals.dynamo import unwrapped, wrapping_of
from numerics._support.torch_internals.whole_ops import without_autograd
from numerics.model.capture.copier import Copier
from numerics.model.capture.devices import CPU
from numerics.model.capture.flat import Flat, with_assigned
from numerics.model.capture.trace import ModuleTracer, trace
from numerics.model.program.nodes import INFO, info, move_graph, op_of
from numerics.model.program.program import Program
from numerics.model.target import Target

CALLS = "module_calls"
"""In a node's `meta`, the `ModuleCall`s that were running, outermost first."""
OPAQUE = "opaque"
"""In a node's `meta`, set if its value came from outside PyTorch, so that a replay cannot work it out."""


@dataclass(frozen=True)
class ModuleCall:
    """One call of a module, at the line that its code had reached."""

    module: str
    number: int
    file: str | None
    line: int | None


class _Uncopied(Copier):
    def model(self, model: Any, name: str = "model") -> Any:
        return model


class _Call(Flat):
    """The candidate itself, with whatever state it has. Only the inputs are copies."""

    def __init__(self, target: Target, built: Any, made_from: Any) -> None:
        super().__init__(target, _Uncopied(device=None))
        self._parts = lambda: (target, built, made_from)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        target, built, made_from = self._parts()
        with contextlib.nullcontext() if target.gradients else without_autograd():
            leaves = list(with_assigned(replace(target, sample=self.sample(*tensors)), built, made_from))
        outputs = {name: leaf for name, leaf in leaves if isinstance(leaf, Tensor)}
        self.output_names()[:] = outputs
        return tuple(outputs.values())


class _CallTracer(ModuleTracer):
    """Finds the running modules on Python's stack, so that a module's hooks and methods count as its own."""

    def __init__(self, flat: Flat) -> None:
        super().__init__(flat)
        self._flat, self._counts = flat, Counter[int]()
        self._forward: list[tuple[int, dict[str, Any]]] = []
        self._unwritten, self._has_left = WeakIdKeyDictionary(), False

    @contextlib.contextmanager
    def following_modules(self) -> Iterator[None]:
        with register_module_forward_pre_hook(lambda module, _: self._counts.update([id(module)])):
            yield

    def held(self, weight: Tensor) -> Tensor:
        return weight if isinstance(weight, nn.Parameter) and weight.is_cpu else super().held(weight)

    def leaf(self, tensor: Tensor, label: str, is_input: bool) -> fx.Node:
        node = super().leaf(tensor, label, is_input)
        node.meta["identity"] = id(tensor)
        return node

    def read(self, tensor: Tensor, shape_only: bool = False) -> None:
        node = self.nodes.get(tensor)
        self._has_left |= node is not None and tensor.is_floating_point() and tensor.numel() > 1
        if node is not None and "empty" in op_of(node):  # An extension is about to fill it.
            self._unwritten[tensor] = self.place()

    def node_of(self, tensor: Tensor) -> fx.Node:
        if (place := self._unwritten.pop(tensor, None)) is not None:
            self._from_outside(tensor, place)
        return super().node_of(tensor)

    def _from_outside(self, tensor: Tensor, place: dict[str, Any]) -> None:
        node = self.add(torch.ops.aten.clone.default, (self.leaf(tensor, "", False),), {}, tensor)
        node.meta.update({**place, OPAQUE: True, INFO: replace(place[INFO], dtypes=(tensor.dtype,))})
        self._has_left = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # The subclass turns it into ops on plain tensors, which come back here.
        has_left = self._has_left or running_node()  # No read is seen while a backward runs.
        if op is torch.ops.aten.lift_fresh.default and has_left and args[0].is_floating_point():
            self._from_outside(args[0], self.place())
            return args[0]
        return super().__torch_dispatch__(op, types, args, kwargs)

    def place(self) -> dict[str, Any]:
        if (running := running_node()) and self._forward:
            at = bisect.bisect_left(self._forward, running[1], key=lambda entry: entry[0])
            origin = self._forward[min(at, len(self._forward) - 1)][1]
            own = super().place()[INFO]  # A backward that the user wrote has lines of its own.
            return {**origin, INFO: replace(own if own.file else origin[INFO], backward=running[0])}
        place = {**super().place(), CALLS: self._running()}
        if not self._forward or self._forward[-1][0] != last_made():
            self._forward.append((last_made(), place))
        return place

    def _running(self) -> list[tuple[nn.Module, ModuleCall]]:
        found: list[tuple[nn.Module, ModuleCall]] = []
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code is not _Call.forward.__code__:
            code = frame.f_code
            module = frame.f_locals.get("self") if code.co_varnames[:1] == ("self",) else None
            if isinstance(module, nn.Module) and not (found and found[-1][0] is module):
                is_own = not frame.f_globals.get("__name__", "").startswith("torch.")
                file, line = (code.co_filename, frame.f_lineno) if is_own else (None, None)
                found.append((module, ModuleCall("", max(self._counts[id(module)] - 1, 0), file, line)))
            frame = frame.f_back
        return found[::-1]


def trace_call(target: Target, built: Any, made_from: Any, modules: Mapping[str, nn.Module]) -> Program:
    """Call `built` on the target's sample. `modules` are those of it that have names already."""
    with torch.compiler.set_stance("force_eager"):
        program = trace(lambda: _Call(target, built, made_from), whole=False, tracer=_CallTracer)
    move_graph(program.graph, CPU)
    names = _module_names(program, modules)
    labels = {
        id(tensor): f"{name}.{own}".removeprefix(".")
        for module, name in names.items()
        for own, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    }
    for node in program.nodes[:-1]:
        running = node.meta.get(CALLS, ())
        calls = [replace(call, module=names[module]) for module, call in running if module in names]
        label = info(node).label if node.op == "placeholder" else labels.get(node.meta.get("identity", 0))
        module = calls[-1].module if calls else (label or "").rpartition(".")[0]
        node.meta.update({CALLS: calls, INFO: replace(info(node), module=module, label=label)})
    return program


def _module_names(program: Program, known: Mapping[str, nn.Module]) -> dict[nn.Module, str]:
    """A module that only a function holds is the root if it is the only one, and else goes by its class."""
    named = (
        pair for name, module in reversed([*known.items()]) for pair in module.named_modules(prefix=name)
    )
    names = {module: name for name, module in named}  # A builder may have put in others since.
    outermost = dict.fromkeys(calls[0][0] for node in program.nodes if (calls := node.meta.get(CALLS)))
    roots = [unwrapped(root) if wrapping_of(root) else root for root in outermost if root not in names]
    for number, root in enumerate(roots):
        prefix = f"{type(root).__name__}.{number}" if len(roots) > 1 else ""
        names |= {module: name for name, module in root.named_modules(prefix=prefix)}
    return names
