"""Every value of a program in float64, within a budget of memory."""

import contextlib
import operator
import tempfile
from collections import ChainMap, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.errors import call_op
from numerics._support.tensors import tensors_in
from numerics._support.torch_internals import Args, Kwargs
from numerics._support.torch_internals.deferred import realized
from numerics.model.program.nodes import info
from numerics.model.program.program import Program, fed_by_inputs
from numerics.reference.truth import WideInterpreter
from numerics.runners.sessions.traced import OPAQUE


class Store(contextlib.ExitStack):
    """Holds the values that were used last in memory, and the others in temporary files."""

    def __init__(self, budget: int) -> None:
        super().__init__()
        self._room, self._folder, self._written = budget, "", 0
        self._held: OrderedDict[Hashable, Any] = OrderedDict()
        self._files: dict[Hashable, Path] = {}
        self._cached: set[Hashable] = set()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._held or key in self._files

    def __getitem__(self, key: Hashable) -> Any:
        if key not in self._held:
            self._hold(key, torch.load(self._files[key], weights_only=True))
        self._held.move_to_end(key)
        return self._held[key]

    def __setitem__(self, key: Hashable, value: Any) -> None:
        self.discard(key)
        self._hold(key, value)

    def cache(self, key: Hashable, value: Any) -> None:
        """Hold a value that can be made again, and so is never written out."""
        self._cached.add(key)
        self._hold(key, value)

    def discard(self, key: Hashable) -> None:
        self._room += _bytes(self._held.pop(key, None))
        self._cached.discard(key)
        if file := self._files.pop(key, None):
            file.unlink()

    def _hold(self, key: Hashable, value: Any) -> None:
        self._held[key] = value
        self._room -= _bytes(value)
        while self._room < 0 and len(self._held) > 1:
            oldest, old = self._held.popitem(last=False)
            self._room += _bytes(old)
            if oldest not in self._files and oldest not in self._cached:
                self._folder = self._folder or self.enter_context(
                    tempfile.TemporaryDirectory(prefix="numerics-")
                )
                self._written += 1
                self._files[oldest] = Path(self._folder, str(self._written))
                torch.save(old, self._files[oldest])


def _bytes(value: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(value))


class Values:
    """A program on one sample. A view that is no longer held is made again from what it views."""

    def __init__(self, program: Program, inputs: Sequence[Tensor], store: Store) -> None:
        self.program, self.inputs, self.store = program, inputs, store
        self.wide = WideInterpreter(program)
        self.fed = fed_by_inputs(program)
        """The nodes that depend on an input."""
        for node in program.nodes[:-1]:
            if node in self.fed or info(node).backward or node.meta.get(OPAQUE):
                self.fed.update((node, *node.users))
        self._inputs = dict(zip(program.placeholders, inputs, strict=True))
        self.shapes: dict[fx.Node, torch.Size] = {}
        """Those of the tensors so far."""

    def __getitem__(self, node: fx.Node) -> Any:
        if node in self.store:
            return self.store[node]
        if node.op == "get_attr":
            value = self.program.weights[str(node.target)]
            return (
                (lambda *inputs: self.wide.run(value, inputs))
                if isinstance(value, Program)
                else realized(value)
            )
        if node in self._inputs:
            return self._inputs[node]
        value = self.computed(node)
        if node in self.fed and is_view(node):
            self.store.cache(node, value)
        return value

    def computed(self, node: fx.Node, changed: Mapping[fx.Node, Any] | None = None) -> Any:
        """The node's result, with the values in `changed` in the place of those that it has read."""
        return self.call(node, *self.arguments(node, changed or {}))

    def call(self, node: fx.Node, args: Args, kwargs: Kwargs) -> Any:
        """Raises `OpError` for arguments that the op refuses, as those of a trial may be."""
        return call_op(self.wide.call, (node, args, kwargs), {})

    def arguments(self, node: fx.Node, changed: Mapping[fx.Node, Any]) -> Any:
        return fx.node.map_arg((node.args, node.kwargs), lambda n: changed[n] if n in changed else self[n])

    def advance(self, node: fx.Node) -> Any:
        """Compute a node whose inputs are there, and keep its value."""
        self.store.discard(node)
        value = self[node]
        if node.op == "call_function" and not is_view(node):
            self.store[node] = value
        if isinstance(value, Tensor) and value.numel() and value.layout == torch.strided:
            self.shapes[node] = value.shape
        return value

    def replayed(
        self,
        nodes: Iterable[fx.Node],
        changed: Mapping[fx.Node, Any],
        edits: Mapping[fx.Node, Callable[..., Any]],
    ) -> Mapping[fx.Node, Any]:
        """What follows among `nodes` from other values, or from other functions of some nodes' arguments."""
        found = ChainMap[fx.Node, Any]({}, dict(changed))
        for node in nodes:
            if node in edits:
                found[node] = edits[node](*self.arguments(node, found))
            elif node not in changed and any(source in found for source in node.all_input_nodes):
                found[node] = self.computed(node, found)
        return found


def is_view(node: fx.Node) -> bool:
    return node.target is operator.getitem or getattr(node.target, "is_view", False)


def viewed(node: fx.Node) -> fx.Node:
    """The node behind any views."""
    return viewed(node.all_input_nodes[0]) if is_view(node) else node


def ancestors(start: fx.Node, is_last: Callable[[fx.Node], bool], most: int) -> list[fx.Node]:
    """The node and up to `most` that it is computed from, nearest first, and none behind a last one."""
    found, seen = [start], {start}
    for node in found:
        if len(found) > most:
            break
        new = (
            [] if node is not start and is_last(node) else [n for n in node.all_input_nodes if n not in seen]
        )
        seen.update(new)
        found += new
    return found[: most + 1]
