"""A quantised graph's ops, the places at which each reads quantised values, and how to leave it in float."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor

from numerics._support.formats.quantised import QUANTISED, quantised_name
from numerics.model.quantised.records import QuantisedOp
from numerics.onnx.model import OnnxModel
from numerics.onnx.ops.registry import fixed_tensor
from numerics.onnx.quantised.constants import (
    DEQUANTISER,
    DEQUANTISERS,
    QUANTISER,
    QUANTISERS,
    TENSORRT_FORMATS,
    Constants,
)
from numerics.onnx.quantised.spelling import INTEGERS, KERNEL, MOVERS, SPELLED, Grids, Speller
from numerics.onnx.reading import name_all

Bounds = tuple[float, float]
OPEN: Bounds = (-math.inf, math.inf)
_RESULT = "numerics.result"
"""In the `meta` of the node that we put between a DQ node and the graph's output."""
_CLIP_INPUTS = 11
"""The opset in which Clip's bounds became inputs."""


@dataclass(frozen=True)
class QuantisedInput:
    """One input of one node, which is quantised unless all its `owners` are left in float."""

    node: str
    place: int
    owners: frozenset[str]
    source: str | None
    """The value before its quantiser. None for a weight."""


class QuantisedGraph:
    """A quantised file, also spelled out as float ops between Q and DQ nodes."""

    def __init__(self, model: OnnxModel) -> None:
        self.model = model
        self._grids: Grids = {}
        self.spelled = self._spelled(None)[0]
        """The same arithmetic, with float ops between Q and DQ nodes."""
        self.constants = Constants(self.spelled)
        self.nodes = {str(node.name): node for node in self.spelled.graph.all_nodes()}

    def _spelled(self, names: Collection[str] | None) -> tuple[ir.Model, Constants]:
        model = self.model.ir.clone()
        model.ir_version = max(model.ir_version, _ir_version_for(model))
        model.graph.inputs[:] = [item for item in model.graph.inputs if item.const_value is None]
        speller = Speller(model, self._grids)
        for node in reversed(list(model.graph.all_nodes())):
            if names is None or node.name in names:
                speller.spell(node)
        for graph in list(model.graphs()):
            for place, value in enumerate(graph.outputs):
                maker = value.producer()
                if (
                    maker
                    and maker.op_type in DEQUANTISERS
                    and (names is None or _result_name(value) in names)
                ):
                    last = ir.node("Identity", [value], name=_result_name(value))
                    last.meta[_RESULT], (result,) = True, last.outputs
                    graph.append(last)
                    graph.outputs[place] = result
                    result.name, result.type, result.shape = value.name, value.type, value.shape
                    value.name = f"{value.name}_rounded"
        if names is None:
            _tidy(model)
        return model, speller.constants

    @cached_property
    def readings(self) -> list[QuantisedInput]:
        found = []
        for node in self.nodes.values():
            if node.op_type in (*QUANTISERS, *DEQUANTISERS) or node.outputs[0] in self.constants:
                continue
            for place, value in enumerate(node.inputs):
                if self.constants.is_rounded(value):
                    found.append(QuantisedInput(str(node.name), place, frozenset([self._owner(node)]), None))
                elif rounding := quantiser_of(value):
                    assert rounding.inputs[0] is not None
                    found.append(
                        QuantisedInput(
                            str(node.name), place, self._owners(node, rounding), rounding.inputs[0].name
                        )
                    )
        return found

    def _owners(self, reader: ir.Node, rounding: ir.Node) -> frozenset[str]:
        """A Q/DQ pair is its reader's. A kernel's own rounding is its own, and the next kernel needs it."""
        if kernel := rounding.meta.get(KERNEL):
            needed = ([self._owner(reader)]) if (SPELLED in reader.meta) else []
            return frozenset([self._owner(self.nodes[kernel]), *needed])
        maker = rounding.inputs[0] and rounding.inputs[0].producer()
        return frozenset([self._owner(maker if maker and _RESULT in reader.meta else reader)])

    def _owner(self, node: ir.Node) -> str:
        """An op that only moves values belongs to the one op that reads them."""
        while node.op_type in (*MOVERS, "Cast") and len(readers := list(_readers(node))) == 1:
            if _RESULT in readers[0].meta:
                break
            node = readers[0]
        return str(node.name)

    @cached_property
    def ops(self) -> dict[str, QuantisedOp]:
        owners = {name for reading in self.readings for name in reading.owners}
        return {name: self.described(name) for name in self.nodes if name in owners}

    def described(self, name: str) -> QuantisedOp:
        node = self.model.nodes.get(name) or self.nodes[name]
        module, file, line, _ = self.model.place_of(node)
        return QuantisedOp(name, f"onnx.{node.op_type}", module or "", file, line, node.op_type)

    @cached_property
    def format(self) -> str:
        """The coarsest. Integers of 16 bits go by the gate of 8, and those of 2 by that of 4."""
        found = {"int4" for node in self.model.nodes.values() if _bits_of(node) <= 4}
        for node in self.model.nodes.values():
            found.update(name for start, name in TENSORRT_FORMATS.items() if node.op_type.startswith(start))
            if node.op_type in (DEQUANTISER, "GatherBlockQuantized") and node.inputs[0]:
                name = _stored_type(node.inputs[0]).name.lower()
                found.add(
                    quantised_name(re.sub(r"(float\d)e", r"\1_e", name).replace("int2", "int4")) or "int8"
                )
        return next((text for text in QUANTISED if text in found), "int8")

    def closed(self) -> list[str]:
        """The type and the name of each integer kernel that has no float form here."""
        return [
            f"{kind} {name}"
            for name, node in self.nodes.items()
            if (kind := node.op_type) not in (*QUANTISERS, *DEQUANTISERS)
            and ("Integer" in kind or "Quant" in kind or kind.startswith("QLinear"))
        ]

    def value_at(self, reading: QuantisedInput) -> ir.Value:
        value = self.nodes[reading.node].inputs[reading.place]
        assert value is not None
        return value

    def integers_of(self, node: ir.Node) -> Tensor | None:
        """A product's integer weights, with the terms of each sum along the last axis."""
        if node.op_type not in ("MatMul", "Gemm", "Conv", "Attention", "LSTM") or not quantiser_of(
            node.inputs[0]
        ):
            return None
        value = node.inputs[1]
        if value is None or not self.constants.is_rounded(value):
            return None
        maker, is_turned = value.producer(), False
        if maker and maker.op_type == "Transpose" and maker.inputs[0]:
            maker, is_turned = maker.inputs[0].producer(), True
        whole = self.constants[maker.inputs[0]] if maker and maker.inputs[0] else value.meta.get(INTEGERS)
        if whole is None or whole.ndim < 2:
            return None
        return channels_first(node, whole.mT if is_turned else whole).movedim(1, -1).flatten(1)

    def left_in_float(
        self, kept: Collection[str], weights: Mapping[QuantisedInput, Tensor], bounds: Mapping[str, Bounds]
    ) -> OnnxModel:
        """The file, but for `kept`. `bounds` has the activations folded into quantisers, by source."""
        bypassed = [reading for reading in self.readings if reading.owners <= set(kept)]
        names = {name for name, node in self.nodes.items() if self._owner(node) in kept}
        model, constants = self._spelled(
            names | {reading.node for reading in bypassed if reading.node not in self.model.nodes}
        )
        nodes, made = (
            {node.name: node for node in reversed(list(model.graph.all_nodes()))},
            dict[object, ir.Value](),
        )
        for reading in bypassed:
            node = nodes[reading.node]
            value = node.inputs[reading.place]
            assert value is not None
            if reading.source is None:
                if (key := id(weights[reading])) not in made:
                    made[key] = constants.add(f"{value.name}_restored", weights[reading])
                node.replace_input_with(reading.place, made[key])
            elif (rounding := quantiser_of(value)) and (source := rounding.inputs[0]):
                if source not in made:
                    made[source] = _bounded(
                        source, bounds.get(reading.source, OPEN), rounding, constants, model
                    )
                node.replace_input_with(reading.place, made[source])
        _tidy(model)
        return OnnxModel(model, self.model.name)


def quantiser_of(value: ir.Value | None) -> ir.Node | None:
    """The first Q node of the Q/DQ pairs that give a value."""
    maker = value and value.producer()
    rounding = maker and maker.op_type in DEQUANTISERS and maker.inputs[0] and maker.inputs[0].producer()
    if not rounding or rounding.op_type not in QUANTISERS:
        return None
    return quantiser_of(rounding.inputs[0]) or rounding


def channels_first(node: ir.Node, weight: Tensor) -> Tensor:
    if node.op_type == "LSTM" and weight.ndim == 3:
        return weight.flatten(0, 1)
    is_last = node.op_type in ("MatMul", "Attention", "Gemm") and not node.attributes.get_int("transB")
    return weight.movedim(-1, 0) if is_last and weight.ndim > 1 else weight


def _ir_version_for(model: ir.Model) -> int:
    """Quantisers raise the opset for 4-bit types and leave this behind, which `onnx.checker` refuses."""
    opset = onnx.helper.make_opsetid("", model.opset_imports.get("", 9))
    return max(4, onnx.helper.find_min_ir_version_for([opset], ignore_unknown=True))


def _bits_of(node: ir.Node) -> int:
    return node.attributes.get_int("bits", 4) if node.op_type in ("MatMulNBits", "MatMulBnb4") else 8


def _stored_type(value: ir.Value) -> ir.DataType:
    """A tensor cannot tell, if it is narrower than a byte, so what makes the value does."""
    node = value.producer()
    if (fixed := fixed_tensor(value)) is not None:
        return fixed.dtype
    if node and node.op_type == QUANTISER:
        zero = node.inputs[2] if len(node.inputs) > 2 else None
        return (
            _stored_type(zero)
            if zero
            else ir.DataType(node.attributes.get_int("output_dtype") or ir.DataType.UINT8)
        )
    return value.dtype or ir.DataType.INT8


def _result_name(value: ir.Value) -> str:
    return f"{value.name}_returned"


def _readers(node: ir.Node) -> Iterator[ir.Node]:
    for item in dict.fromkeys(reader for value in node.outputs for reader in value.consumers()):
        if item.op_type in (*QUANTISERS, *DEQUANTISERS):
            yield from _readers(item)
        elif item.op_type != "Shape":
            yield item


def _bounded(
    source: ir.Value, bounds: Bounds, rounding: ir.Node, constants: Constants, model: ir.Model
) -> ir.Value:
    if bounds == OPEN:
        return source
    name = f"{source.name}_activated"
    if bounds[1] == math.inf:
        node = ir.node("Relu", [source], name=name)
    elif model.opset_imports[""] < _CLIP_INPUTS:
        node = ir.node("Clip", [source], {"min": bounds[0], "max": bounds[1]}, name=name)
    else:
        assert rounding.inputs[1] is not None
        like = constants[rounding.inputs[1]]
        ends = [
            constants.add(f"{name}_{number:g}", torch.tensor(number, dtype=like.dtype)) for number in bounds
        ]
        node = ir.node("Clip", [source, *ends], name=name)
    assert rounding.graph is not None
    rounding.graph.insert_before(rounding, node)
    node.outputs[0].name = name
    return node.outputs[0]


def _tidy(model: ir.Model) -> None:
    RemoveUnusedNodesPass()(model)
    name_all(model)
