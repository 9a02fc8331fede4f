"""The part of an ONNX graph that a piece of its program stands for."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor, fx

from numerics.model.program.files import CutError, OnnxFile, OnnxJob
from numerics.model.program.nodes import info, origin_of
from numerics.model.program.program import Program
from numerics.onnx.model import OnnxModel
from numerics.onnx.ops.dtypes import ONNX_DTYPES
from numerics.onnx.pinning import held_name, with_held_decisions

_INITIALIZERS_APART = 4
"""The first IR version in which a weight need not be an input too."""


@dataclass(frozen=True, eq=False)
class Traced:
    """What ties a program to the model that it was read from."""

    model: OnnxModel
    edges: tuple[tuple[str, ...], tuple[str, ...]]
    """The program's inputs and outputs."""
    outputs: tuple[str, ...]
    """The file's name for each of those outputs."""
    known: Mapping[str, Tensor]
    """Shapes, other small values and noise, which the program holds as constants."""
    drew: bool
    """Whether it also holds random numbers that are not shared, which these inputs keep from the outputs."""
    seed: int = field(default_factory=torch.initial_seed)
    """That of the shared ones."""
    decided: Mapping[str, Tensor] = field(default_factory=dict)
    """The outcomes from which the program's sizes follow, by the name of each deciding node."""

    def is_same(self, other: OnnxFile | None) -> bool:
        return isinstance(other, Traced) and (other.model, other.outputs) == (self.model, self.outputs)

    def job(self, graph: fx.Graph) -> OnnxJob:
        model, outputs = (self.model, self.outputs) if edges_of(graph) == self.edges else self.cut(graph)
        fed = [origin_of(node).value for node in graph.find_nodes(op="placeholder")]
        inputs = {name: fed.index(name) for name in model.input_names}
        model = model.sharing_draws(self.seed)
        return OnnxJob(Path(model), inputs, outputs, model.data, model)

    def holding(self, graph: fx.Graph, outcomes: Mapping[str, Tensor], further: Sequence[str]) -> "Traced":
        outputs = (*(held_name(name) if name in outcomes else name for name in self.outputs), *further)
        model = OnnxModel(with_held_decisions(self.model.ir, outcomes, outputs), self.model.name)
        known = {name: value for name, value in self.known.items() if name not in outcomes}
        return replace(self, model=model, edges=edges_of(graph), outputs=outputs, known=known)

    def cut(self, graph: fx.Graph) -> tuple[OnnxModel, tuple[str, ...]]:
        """A model of the piece, and its name for each output. Raises `RuntimeError` where there is none."""
        fed = [node for node in graph.find_nodes(op="placeholder") if node.users]
        given: list[fx.Node] = list(graph.output_node().args[0])  # type: ignore[arg-type]
        if inner := next((node for node in (*fed, *given) if origin_of(node).value is None), None):
            raise CutError(f"a runtime cannot show a step inside the node {origin_of(inner).outer}")
        inputs, outputs = (
            {str(origin_of(n).value): info(n).dtypes[0] for n in side} for side in (fed, given)
        )
        own = {origin_of(node).outer for node in graph.nodes if node.op == "call_function"}
        piece = OnnxModel(_between(self.model.ir, inputs, outputs, own, self.known), self.model.name)
        return piece, tuple(str(origin_of(node).value) for node in given)


def traced_of(program: Program) -> Traced:
    assert isinstance(program.file, Traced)
    return program.file


def edges_of(graph: fx.Graph) -> tuple[tuple[str, ...], tuple[str, ...]]:
    outputs: list[fx.Node] = list(graph.output_node().args[0])  # type: ignore[arg-type]
    return tuple(node.name for node in graph.find_nodes(op="placeholder")), tuple(
        node.name for node in outputs
    )


def _between(
    whole: ir.Model,
    inputs: Mapping[str, torch.dtype | None],
    outputs: Mapping[str, torch.dtype | None],
    own: Collection[str],
    known: Mapping[str, Tensor],
) -> ir.Model:
    model = whole.clone()
    graph, model.ir_version = model.graph, max(model.ir_version, _INITIALIZERS_APART)
    values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    for name, dtype in (*inputs.items(), *outputs.items()):
        values[name].type = ir.TensorType(ONNX_DTYPES[dtype or torch.float32])
    kept: set[ir.Node] = set()
    edge: dict[ir.Value, None] = {}
    pending = [values[name] for name in outputs]
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is None or value.name in inputs or (value.name in known and node.name not in own):
            edge[value] = None
        elif node not in kept:
            kept.add(node)
            pending += (read for read in _reads(node) if read.graph is graph)
    fed, weights = [], []
    for value in edge:
        name, new = str(value.name), ir.Value(name=value.name, type=value.type, shape=value.shape)
        if name in inputs:
            fed.append(new)
        elif value.const_value is not None or name in known:
            new.const_value = tensor = value.const_value or ir.tensor(known[name].contiguous(), name=name)
            new.type, new.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.dims)
            weights.append(new)
        else:
            raise CutError(f"the piece needs the input {name}, which it is not given")
        for node, place in value.uses():
            node.replace_input_with(place, new)
        value.name, values[name] = f"{name}_unused", new
    nodes = [node for node in graph if node in kept]
    graph.outputs.clear()
    graph.remove(list(graph))
    results = [values[name] for name in outputs]
    model.graph = ir.Graph(
        fed, results, nodes=nodes, initializers=weights, opset_imports=graph.opset_imports, name=graph.name
    )
    return model


def _reads(node: ir.Node) -> Iterator[ir.Value]:
    yield from filter(None, node.inputs)
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield from (read for inner in attribute.value for read in _reads(inner))
