"""One graph for a call's forward and backward, traced from a real run.

An export would lose what only autograd sees: a custom backward, a hook, a region under `no_grad`.
"""

import bisect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, fx

from numerics._support.torch_internals import Args, Kwargs
from numerics._support.torch_internals.autocast import LoweredLstm
from numerics._support.torch_internals.autograd import last_made, running_node
from numerics.model.capture.flat import Flat
from numerics.model.capture.gradients import LABEL
from numerics.model.capture.trace import READ, ModuleTracer, tidied, trace
from numerics.model.program.nodes import INFO, info
from numerics.model.program.program import Program

aten: Any = torch.ops.aten
T = TypeVar("T")
STEP = "step"
"""In a node's `meta`, a number that a forward op shares with the ops of its backward."""


def trace_joint(make: Callable[[], Flat]) -> Program:
    # oneDNN's LSTM has no float64 form, and hands its backward an opaque workspace.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None), LoweredLstm():
        program = trace(make, whole=False, tracer=_JointTracer)
    for node in program.nodes:
        if node.target in (aten.detach.default, aten.alias.default) and READ not in node.meta:
            node.replace_all_uses_with(node.all_input_nodes[0])
        # ReLU saves its result, which does not show how near to zero a negative input was.
        elif node.target is aten.threshold_backward.default and node.args[2] == 0:
            saved: Any = node.args[1]
            node.update_arg(1, saved.args[0] if saved.target is aten.relu.default else saved)
    return tidied(program)


class _JointTracer(ModuleTracer):
    """Gives each op of the backward the module and line of the forward op that it comes from."""

    def __init__(self, flat: Flat) -> None:
        super().__init__(flat)
        self._numbers: list[int] = []
        self._places: list[dict[str, Any]] = []

    def node_of(self, tensor: Tensor) -> fx.Node:
        if hasattr(tensor, LABEL) and tensor not in self.nodes:
            return self.leaf(tensor, getattr(tensor, LABEL), is_input=False)
        return super().node_of(tensor)

    def add(self, target: Any, args: Args, kwargs: Kwargs, result: Any) -> fx.Node:
        if target is aten.native_batch_norm.default and args[3] is not None and args[5]:
            target = aten._native_batch_norm_legit.default  # Only this form says that it writes statistics.
        return super().add(target, args, kwargs, result)

    def place(self) -> dict[str, Any]:
        if running := running_node():
            origin = self._places[min(bisect.bisect_left(self._numbers, running[1]), len(self._places) - 1)]
            return {**origin, INFO: replace(origin[INFO], backward=running[0])}
        place = super().place()
        if not self._numbers or self._numbers[-1] != last_made():
            self._numbers.append(last_made())
            self._places.append(place := {**place, STEP: len(self._places)})
        return place


def with_backwards(program: Program, chosen: Mapping[fx.Node, T]) -> dict[fx.Node, T]:
    """The choice for each forward op, also for the ops of its backward."""
    steps = {
        node.meta[STEP]: value
        for node, value in chosen.items()
        if STEP in node.meta and not info(node).backward
    }
    following = (node for node in program.ops() if info(node).backward and node.meta[STEP] in steps)
    return {**{node: steps[node.meta[STEP]] for node in following}, **chosen}
