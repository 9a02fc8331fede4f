"""A `Program` from one run of an ONNX graph, with its shape arithmetic folded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, fx

from numerics._support.errors import is_out_of_memory, summarize
from numerics._support.formats.floats import name_of
from numerics._support.tensors import copy_of, identical, is_inexact, named_leaves, tensors_in
from numerics._support.time_limits import stage
from numerics._support.torch_internals import Args, Kwargs, without_dispatch_modes
from numerics.model.capture.capture import CaptureError
from numerics.model.capture.trace import ReadWatcher, Tracer, tidied
from numerics.model.casts.kept_ops import only_carries
from numerics.model.program.nodes import INFO, OnnxOrigin, float_dtypes, info, origin_of
from numerics.model.program.program import Program
from numerics.model.program.state import default_dtype, seeded
from numerics.onnx.cut import Traced, edges_of
from numerics.onnx.model import OnnxModel, narrowest
from numerics.onnx.ops.dtypes import CARRIERS, ONNX_DTYPES
from numerics.onnx.ops.evaluate import Evaluator
from numerics.onnx.ops.refusals import UnknownOp

Choice = Callable[[dict[str, Tensor]], Mapping[str, str]]
"""From the file's outputs to the file's name for each of the program's."""
WEIGHT = "numerics.weight"
"""In a converted weight's `meta`, its name before the conversion."""
_RANDOM = (
    "RandomNormal",
    "RandomUniform",
    "RandomNormalLike",
    "RandomUniformLike",
    "Bernoulli",
    "Multinomial",
)
_SHAPE_SIZE, _SCALES_SIZE = 1024, 8
"""The most elements of integers, and of floats, that an op may take as plain numbers."""


class NodeError(CaptureError):
    """A node refuses what it is given."""


@dataclass(frozen=True)
class Input:
    """One input of a traced graph, with the target's name for it and the file's."""

    label: str
    tensor: Tensor
    port: str | None
    """The file's name for it, if the file takes it."""


@stage("running the ONNX graph", CaptureError)
def trace_model(
    model: OnnxModel, inputs: Sequence[Input], seed: int, choose: Choice | None = None
) -> Program:
    """Raises `CaptureError` where the graph has no truth."""
    tracer = _OnnxTracer(model)
    walk, feeds = _Walk(model, tracer), {}
    for other in inputs:
        tensor = copy_of(other.tensor)
        tracer.name(tracer.leaf(tensor, other.label, is_input=True), other.port)
        feeds.update({other.port: tensor} if other.port else {})
    try:
        with default_dtype(torch.float32), seeded(seed):
            with torch.inference_mode(), ReadWatcher(tracer), tracer:
                results = walk.run(feeds)
            if walk.drew and not all(map(identical, tensors_in(results), tensors_in(model(**feeds)))):
                raise CaptureError(
                    f"the outputs depend on random numbers ({', '.join(walk.drew)}), so no two runs agree. "
                    "Pass the noise in as an input, or give inputs that scale it to zero"
                )
    except UnknownOp as error:
        raise CaptureError(f"{error}, so there is no truth") from error
    outputs = dict(named_leaves(results, "output"))
    names = {key: name for name in results for key, _ in named_leaves({name: results[name]}, "output")}
    if choose:
        names = dict(choose({name: result for name, result in results.items() if isinstance(result, Tensor)}))
        outputs = {own: results[theirs] for own, theirs in names.items()}
    outputs = {key: output for key, output in outputs.items() if isinstance(output, Tensor)}
    tracer.graph.output(tuple(map(tracer.node_of, outputs.values())))
    program = tidied(Program(tracer.graph, tracer.weights, tuple(outputs), ""))
    used = {name for node in program.ops() if not only_carries(node) for name in float_dtypes(node)}
    file = Traced(
        model, edges_of(program.graph), tuple(names[key] for key in outputs), walk.known, bool(walk.drew)
    )
    return replace(program, dtype=narrowest({model.dtype, *used}), file=file)


class _OnnxTracer(Tracer):
    def __init__(self, model: OnnxModel) -> None:
        super().__init__()
        self._model = model
        self.running: list[ir.Node] = []
        self._places: dict[ir.Node, int] = {}
        self._fed: set[fx.Node] = set()
        """The nodes that depend on an input's values."""

    def held(self, weight: Tensor) -> Tensor:
        return super().held(weight) if weight.is_inference() else weight

    def leaf(self, tensor: Tensor, label: str, is_input: bool) -> fx.Node:
        node = super().leaf(tensor, label, is_input)
        label = label or f"a constant of {self.running[-1].name if self.running else 'the model'}"
        node.meta[INFO] = replace(info(node), label=label, onnx=OnnxOrigin(), size=tensor.nbytes)
        self._fed.update(([node]) if (is_input) else [])
        return node

    def name(self, node: fx.Node, value: str | None) -> None:
        node.meta[INFO] = replace(info(node), onnx=replace(origin_of(node), value=value))

    def place(self) -> dict[str, Any]:
        node = self.running[-1]
        details = self._model.info_of(node)
        outer = self.running[0]
        place = self._places.setdefault(node, len(self._places))
        origin = OnnxOrigin(str(node.name), node.op_type, str(outer.name), None, outer.op_type, place)
        return {
            INFO: replace(details, onnx=origin),
            "nn_module_stack": {details.module: (details.module, "")} if details.module else {},
        }

    def add(self, target: Any, args: Args, kwargs: Kwargs, result: Any) -> fx.Node:
        if isinstance(result, Tensor) and result in self.nodes:  # As for a cast to the same dtype.
            return self.nodes[result]
        node = super().add(target, args, kwargs, result)
        if not self._fed.isdisjoint(node.all_input_nodes):
            self._fed.add(node)
        return node

    def read(self, tensor: Tensor, shape_only: bool = False) -> None:
        if self.nodes.get(tensor) in self._fed:
            super().read(tensor, shape_only)

    def is_constant(self, tensor: Tensor) -> bool:
        return tensor not in self.nodes or self.nodes[tensor].op == "get_attr"


class _Walk(Evaluator):
    """Tells the tracer which node is running, and keeps from it those whose results are constants."""

    def __init__(self, model: OnnxModel, tracer: _OnnxTracer) -> None:
        super().__init__(model.ir)
        self._tracer, self._weights = tracer, model.weights
        self._constants.update(model.weights)
        self.known: dict[str, Tensor] = {}
        self.drew: dict[str, None] = {}

    def constant(self, value: ir.Value) -> Tensor:
        with without_dispatch_modes(), torch.inference_mode(False):
            tensor = self._weights[value] = super().constant(value)
        self._tracer.labels[id(tensor)] = value.meta.get(WEIGHT, value.name)
        return tensor

    def node(self, node: ir.Node, inputs: list[Any]) -> Sequence[Any]:
        tracer = self._tracer
        tracer.running.append(node)
        try:
            results = self._folded(node, inputs) or super().node(node, inputs)
        except (RuntimeError, IndexError, ValueError, TypeError, KeyError, ArithmeticError) as error:
            if is_out_of_memory(error):
                raise
            shapes = ", ".join(
                f"{name_of(tensor.dtype)}{list(tensor.shape)}" for tensor in tensors_in(inputs)
            )
            raise NodeError(f"{node.op_type} {node.name} refuses {shapes}: {summarize(error, 200)}") from None
        finally:
            tracer.running.pop()
        for value, result in zip(node.outputs, results, strict=False):
            if isinstance(result, Tensor) and value.name:
                self._note(value, result, is_new=not any(result is item for item in inputs))
        return results

    def _folded(self, node: ir.Node, inputs: list[Any]) -> Sequence[Any] | None:
        """Random numbers are constants too, since they are refused if an output depends on them."""
        given, is_random = tensors_in(inputs), node.op_type in _RANDOM
        if is_random:
            self.drew[node.op_type] = None
        elif any(is_inexact(tensor) or not self._tracer.is_constant(tensor) for tensor in given) or any(
            attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values()
        ):
            return None
        with without_dispatch_modes():
            results = super().node(node, inputs)
        return results if is_random or not any(map(is_inexact, tensors_in(results))) else None

    def _note(self, value: ir.Value, result: Tensor, is_new: bool) -> None:
        if value.dtype not in CARRIERS and result.dtype in ONNX_DTYPES:
            value.type = ir.TensorType(ONNX_DTYPES[result.dtype])  # A conversion needs it.
        if self._tracer.running:
            return
        if (
            (node := self._tracer.nodes.get(result))
            and node.op == "call_function"
            and not origin_of(node).value
        ):
            self._tracer.name(node, value.name)
        if result.numel() <= (_SCALES_SIZE * is_new if is_inexact(result) else _SHAPE_SIZE):
            self.known[str(value.name)] = result
