"""Copies of a graph for a runtime, in which draws and decisions come out as they do in the truth."""

from collections.abc import Iterable, Mapping
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir import DataType
from torch import Tensor

from numerics.model.program.draws import POOL_SIZE
from numerics.onnx.ops.dtypes import ONNX_DTYPES
from numerics.onnx.ops.noise import NOISE, number_draws, pool_of


def held_name(value: str) -> str:
    """The name of what stands in for the outcome of a decision."""
    return f"{value}_as_in_the_truth"


def with_shared_draws(whole: ir.Model, seed: int) -> ir.Model:
    """Each random node still runs, so that the runtime must support it, but gives only its shape."""
    model = whole.clone()
    for node in number_draws(model):
        result, add = node.outputs[0], _Additions(node)
        shape = add("Shape", result)
        places = add("Range", add.constant(0), add("ReduceProd", shape, keepdims=0), add.constant(1))
        places = add("Mod", places, add.constant(POOL_SIZE))
        numbers = add("Reshape", add("Gather", add.constant(pool_of(node, seed)), places), shape)
        if node.op_type == "Dropout":
            add.replace(_dropped(node, numbers, add))
            continue
        if node.op_type not in NOISE:
            numbers = add("Less", numbers, add("Cast", node.inputs[0], to=DataType.FLOAT))
        add.replace([add.like(numbers, result)])
    return model


def _dropped(node: ir.Node, numbers: ir.Value, add: "_Additions") -> list[ir.Value]:
    data, ratio, training = node.inputs
    ratio = add("Cast", ratio, to=DataType.FLOAT) if ratio else add.constant(0.5)
    rate = add("Sub", add.constant(1.0), add("Mul", ratio, add("Cast", training, to=DataType.FLOAT)))
    kept = add("Less", numbers, rate)
    masked = add("Mul", add("Cast", data, to=DataType.FLOAT), add("Cast", kept, to=DataType.FLOAT))
    return [add.like(add("Div", masked, rate), node.outputs[0]), kept]


def with_held_decisions(whole: ir.Model, outcomes: Mapping[str, Tensor], shown: Iterable[str]) -> ir.Model:
    """What reads the values that `outcomes` names gets those. The `shown` values become outputs."""
    model = whole.clone()
    graph = model.graph
    values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    for name, outcome in outcomes.items():
        node, uses = values[name].producer(), list(values[name].uses())
        assert node is not None
        add = _Additions(node)
        values[held_name(name)] = held = add("Identity", add.constant(outcome))
        held.name, held.type = held_name(name), ir.TensorType(ONNX_DTYPES[outcome.dtype])
        for reader, place in uses:
            reader.replace_input_with(place, held)
    graph.outputs.extend(values[name] for name in dict.fromkeys(shown) if not values[name].is_graph_output())
    return model


class _Additions:
    """Adds nodes after one node."""

    def __init__(self, node: ir.Node) -> None:
        self._node, self._last, self._count = node, node, 0
        self._uses = [list(result.uses()) for result in node.outputs]

    def __call__(self, op_type: str, /, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        assert self._node.graph is not None
        name, self._count = f"{self._node.name}_pinned_{self._count}", self._count + 1
        new = ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=name)], name=name)
        self._node.graph.insert_after(self._last, new)
        self._last = new
        return new.outputs[0]

    def constant(self, value: Tensor | float) -> ir.Value:
        tensor = value if isinstance(value, Tensor) else torch.tensor(value).to(_DTYPES[type(value)])
        return self("Constant", value=ir.tensor(tensor.contiguous()))

    def like(self, value: ir.Value, other: ir.Value) -> ir.Value:
        """A value in a branch that has not run may have no known dtype."""
        return self("Cast", value, to=other.dtype) if other.dtype else self("CastLike", value, other)

    def replace(self, results: list[ir.Value]) -> None:
        """Have these stand for the node's own results, under their names."""
        assert self._node.graph is not None
        outputs = self._node.graph.outputs
        for old, new, uses in zip(self._node.outputs, results, self._uses, strict=False):
            if old.name:
                old.name, new.name, new.type, new.shape = new.name, old.name, old.type, old.shape
            for reader, place in uses:
                reader.replace_input_with(place, new)
            for place in [at for at, output in enumerate(outputs) if output is old]:
                outputs[place] = new


_DTYPES = {int: torch.int64, float: torch.float32}
