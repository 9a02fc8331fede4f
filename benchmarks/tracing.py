"""A `Program` from one eager run. It stands in for torch.export where that would take hours."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from numerics._tensors import copy_of, map_tensors, named_leaves, results_of
from numerics._torch import Args, DispatchMode, Kwargs, is_mutating, out_of_place
from numerics.program.graph import INFO, NodeInfo, Program
from numerics.program.running import Runner


class _Recorder(DispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.graph, self.constants, self.pure = fx.Graph(), dict[str, Tensor](), True
        self.nodes: dict[Tensor, fx.Node] = {}
        for index, tensor in enumerate(inputs):
            self.note(self.graph.placeholder(f"input{index}"), tensor)

    def note(self, node: fx.Node, value: Any) -> None:
        several = isinstance(value, list | tuple)
        dtypes = tuple(getattr(each, "dtype", None) for each in results_of(value))
        node.meta[INFO] = NodeInfo(dtypes, several)
        if isinstance(value, Tensor):
            self.nodes[value] = node
        elif several:
            for index, part in enumerate(value):
                self.note(self.graph.call_function(operator.getitem, (node, index)), part)
        elif isinstance(value, float | complex):
            self.pure = False  # Python code has read a result, which the graph would hold as a constant.

    def node_of(self, tensor: Tensor) -> fx.Node:
        if tensor not in self.nodes:
            name = f"constant{len(self.constants)}"
            self.constants[name] = tensor
            self.note(self.graph.create_node("get_attr", name), tensor)
        return self.nodes[tensor]

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        plain = (out_of_place(op) or op) if is_mutating(op) else op
        node = self.graph.call_function(plain, *map_tensors(self.node_of, (tuple(args), dict(kwargs or {}))))
        result = op(*args, **(kwargs or {}))
        self.pure &= not is_mutating(plain)
        self.note(node, result)
        return result


def recorded(function: Callable[..., Any], inputs: Sequence[Tensor], dtype: str) -> Program | None:
    """The program of `function(*inputs)`, or None if it has an effect that one run cannot show."""
    # In inference mode, composite ops arrive whole, as torch.export keeps them.
    with torch.inference_mode():
        copies = [copy_of(each) for each in inputs]
        with _Recorder(copies) as recorder:
            result = function(*copies)
    leaves = named_leaves(result, "output")
    outputs = {name: leaf for name, leaf in leaves if isinstance(leaf, Tensor)}
    recorder.graph.output(tuple(map(recorder.node_of, outputs.values())))
    recorder.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    program = Program(recorder.graph, recorder.constants, tuple(inputs), tuple(outputs), dtype)
    if not recorder.pure or not all(map(_same, copies, inputs)):
        return None
    # An in-place op became its plain form, which is wrong if it wrote through a view.
    return program if all(map(_same, Runner().run(program), outputs.values())) else None


def _same(first: Tensor, second: Tensor) -> bool:
    alike = first.shape == second.shape and first.dtype == second.dtype
    return alike and bool(((first == second) | (first.isnan() & second.isnan())).all())
