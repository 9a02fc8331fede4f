"""Trials of a quantised graph, on one graph whose weights are inputs and whose roundings have switches."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor

from numerics._support.logs import LOG
from numerics.model.program.nodes import info
from numerics.model.quantised.float_weights import FloatWeight, FloatWeights
from numerics.model.quantised.records import Operand, QuantisedOp
from numerics.onnx.model import OnnxModel
from numerics.onnx.ops.dtypes import ONNX_DTYPES, TORCH_DTYPES
from numerics.onnx.ops.evaluate import Evaluator
from numerics.onnx.quantised.constants import (
    QUANTISER,
)
from numerics.onnx.quantised.graph import (
    OPEN,
    Bounds,
    QuantisedGraph,
    QuantisedInput,
    channels_first,
    quantiser_of,
)
from numerics.onnx.quantised.runtime import Feeds, plain_session, runner
from numerics.onnx.reading import name_all

_ACTIVATIONS: tuple[Bounds, ...] = ((0.0, math.inf), (0.0, 6.0), OPEN)
_NO_ERROR = 1e-5
_WIDEST_STEP = {"int8": 1 / 32}
"""As a share of the largest weight. Any other format has a quarter."""


class GraphTrials:
    """Runs a quantised graph with any of its ops in float."""

    def __init__(self, graph: QuantisedGraph, weights: FloatWeights, shown: Collection[str] = ()) -> None:
        """The `shown` values are given beside the outputs."""
        self.graph, self._floats = graph, weights
        self._rounded: dict[QuantisedInput, Tensor] = {}
        self._restored: dict[QuantisedInput, Tensor] = {}
        self._found: dict[QuantisedInput, FloatWeight] = {}
        self.lost: set[str] = set()
        """The ops whose float weights were not found."""
        known: dict[ir.Value, tuple[Tensor, Tensor | None, FloatWeight | None]] = {}
        for reading in (reading for reading in graph.readings if reading.source is None):
            if (value := graph.value_at(reading)) not in known:
                known[value] = self._weight(value, graph.described(reading.node).module)
            self._rounded[reading], exact, found = known[value]
            self._restored[reading] = self._rounded[reading] if exact is None else exact
            self._found.update({reading: found} if found else {})
            self.lost.update(reading.owners if exact is None and self._rounded[reading].ndim > 1 else ())
        self.bounds = {
            str(reading.source): _ACTIVATIONS[0] for reading in graph.readings if self._may_activate(reading)
        }
        """A quantiser whose range starts at 0 may stand for a ReLU that was dropped, by its source."""
        self._model = self._switched()
        inner = (value for node in self._model.graph for value in node.outputs if not value.is_graph_output())
        self._model.graph.outputs.extend([value for value in inner if value.name in shown])
        self._run = _running(self._model)

    def _weight(self, value: ir.Value, module: str) -> tuple[Tensor, Tensor | None, FloatWeight | None]:
        """Its values, and what they were: in the float model, or in the file before a Q node."""
        constants, node = self.graph.constants, value.producer()
        rounded = constants[value].contiguous()
        if found := self._floats.find(rounded, module):
            return rounded, found.value.to(rounded.dtype).contiguous(), found
        if (rounding := quantiser_of(value)) and rounding.inputs[0]:
            return rounded, constants[rounding.inputs[0]].to(rounded.dtype).contiguous(), None
        if node and node.inputs[0] and constants.is_rounded(node.inputs[0]):
            _, exact, found = self._weight(node.inputs[0], module)
            if exact is not None:
                (moved,) = constants.evaluator.node(node, [exact, *constants.inputs_of(node)[1:]])
                return rounded, moved.contiguous(), found
        return rounded, None, None

    def _grid(self, reading: QuantisedInput) -> tuple[float, float] | None:
        """The ends of a fixed range of integers."""
        rounding, constants = quantiser_of(self.graph.value_at(reading)), self.graph.constants
        if (
            not rounding
            or rounding.op_type != QUANTISER
            or not all(value in constants for value in rounding.inputs[1:])
        ):
            return None
        scale, zero = [*(value and constants[value] for value in rounding.inputs[1:]), None][:2]
        zero = torch.zeros((), dtype=torch.uint8) if zero is None else zero
        if scale is None or scale.numel() > 1 or zero.is_floating_point():
            return None
        limits = torch.iinfo(zero.dtype)
        return (limits.min - int(zero)) * float(scale), (limits.max - int(zero)) * float(scale)

    def _may_activate(self, reading: QuantisedInput) -> bool:
        if reading.source is None or not (grid := self._grid(reading)) or grid[0]:
            return False
        rounding = quantiser_of(self.graph.value_at(reading))
        maker = rounding and rounding.inputs[0] and rounding.inputs[0].producer()
        return bool(
            maker
            and maker.op_type
            in (
                "Conv",
                "ConvTranspose",
                "Gemm",
                "MatMul",
                "Add",
                "BatchNormalization",
                "Mul",
                "InstanceNormalization",
            )
        )

    def settle_activations(self, error: Callable[[], float]) -> None:
        """Choose those with which the graph, all in float, comes nearest to the float model."""
        least = error() if self.bounds else 0.0
        for sources in ([*self.bounds], *([name] for name in self.bounds)):
            for bounds in _ACTIVATIONS:
                before = self.bounds
                self.bounds = before | dict.fromkeys(sources, bounds)
                if least > _NO_ERROR and self.bounds != before and (found := error()) < least:
                    least = found
                else:
                    self.bounds = before

    def _switched(self) -> ir.Model:
        model = self.graph.spelled.clone()
        nodes = {node.name: node for node in model.graph.all_nodes()}

        def fed(name: str, dtype: ir.DataType, shape: Sequence[int] = ()) -> ir.Value:
            model.graph.inputs.append(ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(shape)))
            return model.graph.inputs[-1]

        def before(node: ir.Node, kind: str, *inputs: ir.Value | None) -> ir.Value:
            assert node.graph is not None
            node.graph.insert_before(node, new := ir.node(kind, inputs))
            return new.outputs[0]

        for index, reading in enumerate(self.graph.readings):
            node, name = nodes[reading.node], _switch(index)
            value = node.inputs[reading.place]
            if reading.source is None:
                new = fed(name, ONNX_DTYPES[self._rounded[reading].dtype], self._rounded[reading].shape)
            else:
                rounding = quantiser_of(value)
                assert rounding is not None
                exact = rounding.inputs[0]
                if reading.source in self.bounds:
                    low, high = (fed(f"{name}_{end}", self._scale_type(reading)) for end in ("low", "high"))
                    exact = before(node, "Min", before(node, "Max", exact, low), high)
                new = before(node, "Where", fed(name, ir.DataType.BOOL), exact, value)
            node.replace_input_with(reading.place, new)
        RemoveUnusedNodesPass()(model)
        name_all(model)
        return model

    def _scale_type(self, reading: QuantisedInput) -> ir.DataType:
        rounding = quantiser_of(self.graph.value_at(reading))
        assert rounding is not None
        assert rounding.inputs[1] is not None
        return rounding.inputs[1].dtype or ir.DataType.FLOAT

    def run(self, feeds: Feeds, kept: Collection[str], coarse: Collection[str] = ()) -> dict[str, Any]:
        """The outputs with `kept` in float. Of those, the `coarse` ones keep their quantised weights."""
        return self._run(self._with_switches(feeds, kept, coarse))

    def _with_switches(self, feeds: Feeds, kept: Collection[str], coarse: Collection[str] = ()) -> Feeds:
        given, floats = dict(feeds), set(kept)
        for index, reading in enumerate(self.graph.readings):
            name, is_float = _switch(index), reading.owners <= floats
            if reading.source is None:
                given[name] = (
                    self._restored if is_float and reading.owners.isdisjoint(coarse) else self._rounded
                )[reading]
                continue
            given[name] = torch.tensor(is_float)
            for end, bound in zip(("low", "high"), self.bounds.get(reading.source, ()), strict=False):
                given[f"{name}_{end}"] = torch.tensor(bound, dtype=TORCH_DTYPES[self._scale_type(reading)])
        return given

    def unquantised(self, feeds: Feeds) -> dict[str, Any]:
        """The outputs with every op in float. An `altered` weight stays as it is."""
        return self.run(feeds, self.graph.ops, self.altered)

    @cached_property
    def altered(self) -> set[str]:
        """The ops with a weight that is further from the float model's than a step of the format."""
        step = _WIDEST_STEP.get(self.graph.format, 1 / 4)
        pairs = ((reading, rounded, self._restored[reading]) for reading, rounded in self._rounded.items())
        far = (
            reading
            for reading, own, exact in pairs
            if own.numel() and (own - exact).abs().max() > step * exact.abs().max()
        )
        return {name for reading in far for name in reading.owners}

    def fixed(self, kept: Collection[str]) -> OnnxModel:
        return self.graph.left_in_float(kept, self._restored, self.bounds)

    def described(self, name: str) -> QuantisedOp:
        """Where the file does not say which module an op is from, its weight in the float model does."""
        op = self.graph.ops[name]
        own = (info(found.reader) for reading, found in self._found.items() if reading.node == name)
        place = next(own, None)
        if place is None:
            return op
        file, line = (op.file, op.line) if op.file else (place.file, place.line)
        return replace(op, module=place.module or op.module, file=file, line=line)

    def operands(self, feeds: Feeds) -> dict[str, list[Operand]]:
        """Those of each op, with all in float, so that one op's loss does not disguise the next one's."""
        walk, names = (
            _Noting(self.graph, self._model),
            ir.convenience.create_value_mapping(self.graph.model.ir.graph),
        )
        walk.run(self._with_switches(feeds, self.graph.ops))
        found: dict[str, list[Operand]] = {}
        for reading in self.graph.readings:
            node, value = self.graph.nodes[reading.node], self.graph.value_at(reading)
            if reading.source is None:
                name = self._found[reading].name if reading in self._found else str(value.name)
                exact, rounded = (
                    channels_first(node, side[reading]) for side in (self._restored, self._rounded)
                )
                operand = Operand(name, exact, rounded, is_weight=True)
            elif reading.source in walk.seen and value.name in walk.seen:
                exact = walk.seen[reading.source].clamp(*self.bounds.get(reading.source, OPEN))
                rounding = quantiser_of(value)
                name = reading.source if reading.source in names or not rounding else rounding.outputs[0].name
                reach = max(map(abs, self._grid(reading) or [0]))
                operand = Operand(str(name), exact, walk.seen[str(value.name)], reach=reach)
            else:
                continue
            for owner in reading.owners:
                found.setdefault(owner, []).append(operand)
        return found


class _Noting(Evaluator):
    """Keeps what each quantiser takes and each dequantiser gives."""

    def __init__(self, graph: QuantisedGraph, model: ir.Model) -> None:
        super().__init__(model)
        self._wanted = {
            name
            for reading in graph.readings
            if reading.source
            for name in (reading.source, graph.value_at(reading).name)
        }
        self.seen: dict[str, Tensor] = {}

    def node(self, node: ir.Node, inputs: list[Any]) -> Sequence[Any]:
        results = super().node(node, inputs)
        for value, tensor in (
            *zip(node.inputs, inputs, strict=True),
            *zip(node.outputs, results, strict=False),
        ):
            if value is not None and value.name in self._wanted:
                self.seen[str(value.name)] = tensor
        return results


def _switch(index: int) -> str:
    return f"numerics_switch_{index}"


def _running(model: ir.Model) -> Callable[[Feeds], dict[str, Any]]:
    """ONNX Runtime is ten times as fast as our own ops, but lacks formats that TensorRT has."""
    try:
        return runner(plain_session(model))
    except Exception as error:
        LOG.debug("the trials run on our own ops: %s", error)
        return Evaluator(model).run
