"""Runs an ONNX graph with torch's ops."""

import importlib
import itertools
import re
import weakref
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from numerics._support.errors import OpError
from numerics._support.time_limits import stage
from numerics.onnx.ops.dtypes import tensor_of
from numerics.onnx.ops.refusals import UnknownOp, Unsupported
from numerics.onnx.ops.registry import OPS, NodeCall, Translation, fixed_tensor
from numerics.onnx.ops.schemas import expansion, schema_of
from numerics.onnx.ops.unsigned import with_signed

__all__ = ["Cache", "Evaluator", "UnknownOp", "is_fixed"]

_FAMILIES = (
    "attention by_reference casts control fused fused_attention indexing integer_kernels movement noise "
    "norms pointwise pooling products quantize recurrent reductions resize sampling signals tensorrt"
)
for _family in _FAMILIES.split():
    importlib.import_module(f"numerics.onnx.ops.{_family}")

NEWEST_OPSET = 29
"""The last whose definitions the translations follow."""
_SMALL = 1024
Step = tuple[ir.Node, list[ir.Value]]
"""A node, and the values that it is the last to read."""


@dataclass(frozen=True)
class _Scope:
    opsets: Mapping[str, int]
    values: ChainMap[ir.Value, Any] = field(default_factory=ChainMap)
    attributes: Mapping[str, ir.Attr] = field(default_factory=dict)
    """Those of the function that is running."""
    hidden: bool = False
    """Whether this is ONNX's definition of an op, whose nodes are not the file's."""


class Cache:
    """What the runs of one model share. The model must not change meanwhile."""

    def __init__(self) -> None:
        self._plans: dict[ir.Graph, list[Step]] = {}
        self._small: dict[ir.Value, Tensor] = {}
        self._large: weakref.WeakValueDictionary[ir.Value, Tensor] = weakref.WeakValueDictionary()
        """Kept only while a trace holds them, since each is a copy of what the file holds."""

    def plan(self, graph: ir.Graph) -> list[Step]:
        if graph not in self._plans:
            self._plans[graph] = _plan(graph)
        return self._plans[graph]

    def constant(self, value: ir.Value) -> Tensor:
        if (tensor := self._small.get(value)) is None and (tensor := self._large.get(value)) is None:
            with torch.inference_mode(False):
                tensor = tensor_of(fixed_tensor(value))
            (self._small if tensor.numel() <= _SMALL else self._large)[value] = tensor
        return tensor


def is_fixed(node: ir.Node) -> bool:
    """Whether it is a `Constant` whose value is in the file as it stands."""
    return node.op_type == "Constant" and fixed_tensor(node.outputs[0]) is not None


class Evaluator:
    """Computes the nodes that reach an output. The model must be sorted.

    A sequence is a list, and an empty optional is None.
    """

    def __init__(self, model: ir.Model, cache: "Cache | None" = None) -> None:
        self.model, self._cache = model, cache or Cache()
        self._scope = _Scope(model.opset_imports)
        self._constants: dict[ir.Value, Tensor] = {}

    def run(self, feeds: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The outputs by name. A feed may override an initializer."""
        graph = self.model.graph
        given = {
            value: feeds[value.name]
            for value in (*graph.inputs, *graph.initializers.values())
            if value.name in feeds
        }
        with stage("running the ONNX graph", OpError):
            results = self._graph(graph, _Scope(self.model.opset_imports, ChainMap(given)))
        return {output.name: result for output, result in zip(graph.outputs, results, strict=True)}

    def constant(self, value: ir.Value) -> Tensor:
        """An initializer, or the output of a `Constant` node."""
        if value not in self._constants:
            self._constants[value] = self._cache.constant(value)
        return self._constants[value]

    def node(self, node: ir.Node, inputs: list[Any]) -> Sequence[Any]:
        """The outputs of one node, in any body or function. Trailing ones that go unread may be missing."""
        try:
            return self._compute(node, inputs)
        except Unsupported as obstacle:
            raise UnknownOp(node, str(obstacle)) from None

    def _compute(self, node: ir.Node, inputs: list[Any]) -> Sequence[Any]:
        scope = self._scope
        if not scope.hidden and is_fixed(node):
            return [self.constant(node.outputs[0])]
        found = {
            name: scope.attributes.get(attribute.ref_attr_name) if attribute.is_ref() else attribute
            for name, attribute in node.attributes.items()
        }
        attributes = {name: value for name, value in found.items() if value and value.value is not None}
        if function := self.model.functions.get(node.op_identifier()):
            return self._call(function, inputs, attributes, scope.hidden)
        name = f"{node.domain}::{node.op_type}".removeprefix("ai.onnx::").removeprefix("::")
        at = NodeCall(node, scope.opsets.get(node.domain, 1), self._body)
        if name in OPS:
            options = {key: attribute.value for key, attribute in attributes.items()}
            results = _translated(OPS[name], inputs, options, at)
        elif function := expansion(node, at.opset, inputs, attributes):
            results = self._call(function, inputs, attributes, hidden=True)
        else:
            raise Unsupported(f"{name} in its definition" if scope.hidden else "")
        if missing := [index for index in range(len(results), len(node.outputs)) if at.wants(index)]:
            raise Unsupported(f"output {missing[0]}")
        return results[: len(node.outputs)]

    def _call(
        self, function: ir.Function, inputs: list[Any], attributes: Mapping[str, ir.Attr], hidden: bool
    ) -> Sequence[Any]:
        values = ChainMap(dict(itertools.zip_longest(function.inputs, inputs)))
        opsets = {**self._scope.opsets, **function.opset_imports}
        return self._graph(
            function.graph, _Scope(opsets, values, {**function.attributes, **attributes}, hidden)
        )

    def _body(self, graph: ir.Graph, inputs: Sequence[Any]) -> list[Any]:
        values = self._scope.values.new_child(dict(zip(graph.inputs, inputs, strict=False)))
        return self._graph(graph, replace(self._scope, values=values))

    def _graph(self, graph: ir.Graph, scope: _Scope) -> list[Any]:
        outer, self._scope = self._scope, scope
        try:
            for node, spent in _plan(graph) if scope.hidden else self._cache.plan(graph):
                try:
                    inputs = [self._read(item) for item in node.inputs]
                except Unsupported as obstacle:
                    raise UnknownOp(node, str(obstacle)) from None
                results = self._compute(node, inputs) if scope.hidden else self.node(node, inputs)
                scope.values.maps[0].update(zip(node.outputs, results, strict=False))
                for value in spent:
                    scope.values.maps[0].pop(value, None)
            return [self._read(output) for output in graph.outputs]
        finally:
            self._scope = outer

    def _read(self, value: ir.Value | None) -> Any:
        if value is None:
            return None
        for values in self._scope.values.maps:
            if value in values:
                return values[value]
        if value.const_value is None:
            raise KeyError(f"nothing gives the value {value.name}")
        return self.constant(value)


def _translated(how: Translation, inputs: list[Any], options: dict[str, Any], at: NodeCall) -> Sequence[Any]:
    schema = schema_of(at.node.domain, at.node.op_type, at.opset)
    if schema and not schema.domain and at.opset > NEWEST_OPSET:
        known = onnx.defs.onnx_opset_version() >= at.opset
        if not known or schema.since_version > NEWEST_OPSET:
            raise Unsupported(f"opset {at.opset}")
    if "at" in how.parameters:
        options["at"] = at

    def compute(*given: Any) -> tuple[Any, ...]:
        try:
            result = how.compute(*given, **options)
        except TypeError as error:
            if strange := re.search(r"unexpected keyword argument '(\w+)'", str(error)):
                raise Unsupported(f"the attribute {strange[1]}") from None
            if "positional argument" in str(error):
                raise Unsupported("these inputs and attributes") from error
            raise
        except NotImplementedError as error:  # torch has no kernel.
            dtypes = sorted(
                {str(tensor.dtype).removeprefix("torch.") for tensor in given if isinstance(tensor, Tensor)}
            )
            raise Unsupported(f"inputs of {' and '.join(dtypes)}") from error
        return result if isinstance(result, tuple) else (result,)

    if not how.open_ended and (strange := options.keys() - how.parameters):
        raise Unsupported(f"the attribute {min(strange)}")
    return with_signed(compute, inputs, at)


def _reads(node: ir.Node) -> Iterator[ir.Value]:
    yield from (value for value in node.inputs if value is not None)
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            yield from attribute.value.outputs
            for inner in attribute.value:
                yield from _reads(inner)


def _plan(graph: ir.Graph) -> list[Step]:
    needed, steps = set(graph.outputs), []
    for node in reversed(graph):
        if needed.intersection(node.outputs):
            steps.append((node, [value for value in (*_reads(node), *node.outputs) if value not in needed]))
            needed.update(_reads(node))
    return steps[::-1]
