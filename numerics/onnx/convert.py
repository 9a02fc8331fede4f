"""An ONNX model in another dtype, with chosen nodes kept wide."""

import contextlib
from collections.abc import Callable, Mapping
from functools import cached_property

import onnx_ir as ir
import torch
from onnx_ir import DataType
from onnx_ir.passes.common import RemoveUnusedNodesPass, ShapeInferencePass

from numerics.onnx import ports
from numerics.onnx.model import OnnxModel
from numerics.onnx.ops.dtypes import TORCH_DTYPES, tensor_of
from numerics.onnx.ports import FLOAT_CODES, floats, is_constant, is_float
from numerics.onnx.reading import name_all
from numerics.onnx.tracing import WEIGHT

_BFLOAT16_OPSET, _BFLOAT16_IR = 22, 10
"""From these on, most ops take bfloat16."""
_NAMES: dict[DataType | None, str] = {code: name for name, code in FLOAT_CODES.items()}
Dtypes = dict[ir.Node, DataType]
_DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


class Converter:
    """Makes models that differ in their kept nodes, and share their weights.

    They have the model's own inputs and outputs. The model must have been traced, which finds its dtypes.
    """

    def __init__(
        self, model: OnnxModel, own: str, dtype: str, originals: Mapping[str, torch.Tensor] | None = None
    ) -> None:
        """The nodes that compute in `own` get `dtype`. `originals` has weights before they were rounded."""
        self._model, self._own, self._dtype = model, FLOAT_CODES[own], FLOAT_CODES[dtype]
        self._originals = originals or {}
        self._weights: dict[tuple[str, DataType], ir.TensorProtocol] = {}

    def _weight(self, name: str, tensor: ir.TensorProtocol, dtype: DataType) -> ir.TensorProtocol:
        if (name, dtype) not in self._weights:
            original = self._originals.get(name)
            self._weights[name, dtype] = _cast(tensor_of(tensor) if original is None else original, dtype)
        return self._weights[name, dtype]

    @cached_property
    def _base(self) -> ir.Model:
        """With a dtype for each value, also in branches that did not run."""
        model = self._model.ir.clone()
        for node in [item for item in model.graph if item.op_type == "Identity"]:
            # The tracing exporter stores equal weights once, and gives the others through these.
            if (weight := node.inputs[0]) and is_constant(weight) and not node.outputs[0].is_graph_output():
                node.outputs[0].replace_all_uses_with(weight)
        RemoveUnusedNodesPass()(model)
        if self._dtype == DataType.BFLOAT16 and model.opset_imports.get("", 0) < _BFLOAT16_OPSET:
            _upgrade(model)
        model.ir_version = max(model.ir_version, 4)
        model.graph.inputs[:] = [item for item in model.graph.inputs if item.const_value is None]
        if any(
            output.type is None and output.uses()
            for node in model.graph.all_nodes()
            for output in node.outputs
        ):
            ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
        for node in model.graph.all_nodes():
            for value in node.outputs:
                if value.type is None and value.name and (first := floats(node.inputs)):
                    value.type = first[0].type
        return model

    @cached_property
    def _for_indices(self) -> set[str | None]:
        return {node.name for node in ports.only_for_indices(self._base)}

    def __call__(self, kept: Mapping[str, str]) -> OnnxModel:
        """`kept` has a dtype for each of some nodes, by name."""
        model = self._base.clone()
        wanted, chosen = self._dtypes(model, kept)
        _Retyping(model, wanted | chosen, self._weight).run()
        name_all(model)
        made = OnnxModel(model, self._model.name)
        made.kept = {
            name: _NAMES[chosen[node]]
            for name, node in made.nodes.items()
            if node in chosen and node.op_type not in ports.CASTS
        }
        return made

    def _dtypes(self, model: ir.Model, kept: Mapping[str, str]) -> tuple[Dtypes, Dtypes]:
        """The nodes that are converted, and those that are kept."""
        nodes, opsets = list(model.graph.all_nodes()), model.opset_imports
        chosen = {node: FLOAT_CODES[kept[node.name]] for node in nodes if node.name in kept}
        wanted = {
            node: self._dtype
            for node in nodes
            if self._own != self._dtype
            and dtype_of(node) == self._own
            and node.name not in self._for_indices
            and ports.can_compute_in(node, self._dtype, opsets)
        }
        wide = {
            node
            for node in nodes
            if not ports.carries(node)
            and (wanted.get(node) or dtype_of(node) or self._dtype).bitwidth > self._dtype.bitwidth
        }
        if chosen:
            widest = max(chosen.values(), key=lambda value: value.bitwidth)
            between = ports.carried_between(model, chosen, wide)
            chosen = {node: widest for node in between if not self._stays_narrow(node)} | chosen
        return wanted, {
            node: dtype for node, dtype in chosen.items() if ports.can_compute_in(node, dtype, opsets)
        }

    def _stays_narrow(self, node: ir.Node) -> bool:
        """A plain fill does, and so does a deliberate rounding to a narrower dtype than the model's own."""
        if node.op_type == "ConstantOfShape":
            fill = node.attributes.get_tensor("value")
            return fill is None or float(tensor_of(fill)) in (0, 1)
        return (dtype_of(node) or self._own).bitwidth < self._own.bitwidth


def dtype_of(node: ir.Node) -> DataType | None:
    """That of its first floating output, or else input."""
    return next((value.dtype for value in floats((*node.outputs, *node.inputs))), None)


def _upgrade(model: ir.Model) -> None:
    """Where that fails, the ops that lack bfloat16 in the model's opset stay as they are."""
    from onnxscript.version_converter import convert_version

    before = {node.name: node for node in model.graph.all_nodes()}
    types = {output.name: output.type for node in before.values() for output in node.outputs}
    with contextlib.suppress(RuntimeError, ValueError, AssertionError):
        convert_version(model, _BFLOAT16_OPSET, fallback=True)
        model.ir_version = max(model.ir_version, _BFLOAT16_IR)
    for node in model.graph.all_nodes():
        node.metadata_props.update(before.get(node.name, node).metadata_props)
        for value in node.outputs:
            value.type = value.type or types.get(value.name)
    name_all(model)


class _Retyping:
    def __init__(
        self,
        model: ir.Model,
        wanted: Mapping[ir.Node, DataType],
        weight: Callable[[str, ir.TensorProtocol, DataType], ir.TensorProtocol],
    ) -> None:
        self._model, self._wanted, self._weight = model, wanted, weight
        self._was: dict[ir.Value, DataType | None] = {}
        self._made: dict[tuple[ir.Value, DataType | None, object], ir.Value] = {}

    def run(self) -> None:
        for node in list(self._model.graph.all_nodes()):
            self._retype(node)
        for graph in list(self._model.graphs()):
            for place, value in enumerate(graph.outputs):
                if value.dtype != self._was.get(value, value.dtype):
                    graph.outputs[place] = restored = self._at(value, self._was[value], graph, None)
                    if value.graph is graph and value not in graph.outputs:
                        restored.name, value.name = value.name, _suffixed(value, value.dtype)
        self._drop_idle_casts()
        self._drop_unread()

    def _retype(self, node: ir.Node) -> None:
        dtype, opsets = self._wanted.get(node), self._model.opset_imports
        assert node.graph is not None
        for place, value in enumerate(node.inputs):
            if value is not None and is_float(value) and not ports.reads_any_dtype(node, place):
                is_open = dtype and ports.takes(node, "inputs", place, dtype, opsets)
                needed = dtype if is_open else self._was.get(value, value.dtype)
                node.replace_input_with(place, self._at(value, needed, node.graph, node))
        if dtype is None:
            return
        for place, value in enumerate(node.outputs):
            if is_float(value) and ports.takes(node, "outputs", place, dtype, opsets):
                self._was[value], value.type = value.dtype, ir.TensorType(dtype)
        if not floats(node.outputs):
            return
        named = [key for key in _DTYPE_ATTRIBUTES if node.attributes.get_int(key) in FLOAT_CODES.values()]
        for key in named or (["dtype"] if node.op_type in ("RandomNormal", "RandomUniform") else []):
            node.attributes[key] = ir.AttrInt64(key, dtype)
        if node.op_type == "ConstantOfShape":
            fill = node.attributes.get_tensor("value") or ir.tensor([0.0], DataType.FLOAT)
            node.attributes["value"] = ir.AttrTensor("value", _cast(tensor_of(fill), dtype))

    def _at(
        self, value: ir.Value, dtype: DataType | None, graph: ir.Graph, reader: ir.Node | None
    ) -> ir.Value:
        """The value in `dtype`: a weight converted from the original, or a cast before its first reader."""
        if dtype is None or value.dtype == dtype:
            return value
        tensor = ir.convenience.get_const_tensor(value) if is_constant(value) else None
        key = value, dtype, graph if tensor is None else None
        if key in self._made:
            return self._made[key]
        name = _suffixed(value, dtype)
        made = self._made[key] = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
        if tensor is None:
            cast = ir.node("Cast", [value], {"to": int(dtype)}, outputs=[made], name=f"{name}_cast")
            maker = value.producer() or reader
            cast.metadata_props.update(maker.metadata_props if maker else {})
            graph.insert_before(reader, cast) if reader else graph.append(cast)
            return made
        made.const_value = shared = self._weight(str(value.name), tensor, dtype)
        made.shape = ir.Shape(shared.shape.dims)
        # A mask's fill means the same in each dtype, so it does not count as a rounded weight.
        made.meta[WEIGHT] = name if _is_fill(tensor) else value.name
        while made.name in self._model.graph.initializers:
            made.name = f"{made.name}_"
        self._model.graph.register_initializer(made)
        return made

    def _drop_idle_casts(self) -> None:
        """Such as a converter's own, where both of its sides are now kept."""
        for node in [
            value for value in self._wanted if value.op_type in ports.CASTS and value.graph is not None
        ]:
            given, (result,) = node.inputs[0], node.outputs
            if given is None or given.dtype != result.dtype or node.graph is None:
                continue
            if not result.is_graph_output():
                result.replace_all_uses_with(given)
                node.graph.remove(node, safe=True)

    def _drop_unread(self) -> None:
        """A weight that is left in one dtype only keeps its name."""
        for (value, _, graph), made in self._made.items():
            if graph is None and value.graph is not None and not value.uses() and not value.is_graph_output():
                if node := value.producer():
                    value.graph.remove(node, safe=True)
                else:
                    del value.graph.initializers[str(value.name)]
                made.name = value.name


def _suffixed(value: ir.Value, dtype: DataType | None) -> str:
    return f"{value.name}_{_NAMES[dtype]}"


def _is_fill(tensor: ir.TensorProtocol) -> bool:
    values = tensor_of(tensor)
    return bool(values.numel()) and float(values.min()) == torch.finfo(values.dtype).min


def _cast(values: torch.Tensor, dtype: DataType) -> ir.TensorProtocol:
    """As in a model that is cast before its export, the ends of one range become those of the other."""
    cast = values.to(target := TORCH_DTYPES[dtype]).contiguous()
    if target.itemsize < values.itemsize:
        limit = torch.finfo(target).max
        cast = torch.where(values.abs() == torch.finfo(values.dtype).max, cast.clamp(-limit, limit), cast)
    bits = cast.view(torch.uint16) if target == torch.bfloat16 else cast
    return ir.Tensor(bits.numpy(), dtype)
