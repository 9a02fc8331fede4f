"""A `Program` from one run of an ONNX graph, with its shape arithmetic folded."""

import contextlib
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
from numerics.model.capture.trace import READ, ReadWatcher, Tracer, tidied
from numerics.model.casts.kept_ops import only_carries
from numerics.model.program.half_products import through_float32
from numerics.model.program.nodes import INFO, OnnxOrigin, float_dtypes, info, origin_of
from numerics.model.program.program import Program
from numerics.model.program.state import default_dtype, seeded
from numerics.model.sizing import can_be_held, sizing_decisions, suppresses
from numerics.onnx.cut import Traced, edges_of
from numerics.onnx.model import OnnxModel, narrowest
from numerics.onnx.ops.dtypes import CARRIERS, ONNX_DTYPES
from numerics.onnx.ops.evaluate import Evaluator, is_fixed
from numerics.onnx.ops.noise import NOISE, STREAM, is_unshared
from numerics.onnx.ops.refusals import UnknownOp

Choice = Callable[[dict[str, Tensor]], Mapping[str, str]]
"""From the file's outputs to the file's name for each of the program's."""
WEIGHT = "numerics.weight"
"""In a converted weight's `meta`, its name before the conversion."""
_RESOLVING = torch.ops.aten.resolve_conj.default, torch.ops.aten.resolve_neg.default
"""`tolist` calls these, which would make a node of every shape that is read."""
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
    model: OnnxModel,
    inputs: Sequence[Input],
    seed: int,
    choose: Choice | None = None,
    follow: Mapping[str, Tensor] | None = None,
) -> Program:
    """Raises `CaptureError` where the graph has no truth.

    `follow` has outcomes for some deciding nodes, by name. The program's sizes are those that they give.
    """
    tracer = _OnnxTracer(model)
    walk, feeds = _Walk(model, tracer, follow or {}), {}
    for other in inputs:
        tensor = copy_of(other.tensor)
        tracer.name(tracer.leaf(tensor, other.label, is_input=True), other.port)
        feeds.update({other.port: tensor} if other.port else {})
    try:
        with default_dtype(torch.float32), seeded(seed):
            with torch.inference_mode():
                results = walk.run(feeds)
            if walk.drew and not all(map(identical, tensors_in(results), tensors_in(model(**feeds)))):
                raise CaptureError(
                    f"the outputs depend on random numbers ({', '.join(walk.drew)}) that no runtime can be "
                    "given. Pass the noise in as an input, or give inputs that scale it to zero"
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
    edges, theirs = edges_of(program.graph), tuple(names[key] for key in outputs)
    file = Traced(model, edges, theirs, walk.known, bool(walk.drew), seed)
    sizing = (node for node in sizing_decisions(replace(program, file=file)) if node in walk.decided)
    file = replace(file, decided={origin_of(node).name: walk.decided[node] for node in sizing})
    return replace(program, dtype=narrowest({model.dtype, *used}), file=file, draws=tuple(walk.draws))


class _OnnxTracer(Tracer):
    def __init__(self, model: OnnxModel) -> None:
        super().__init__()
        self._model = model
        self.running: list[ir.Node] = []
        self._places: dict[ir.Node, int] = {}
        self._place: tuple[ir.Node, dict[str, Any]] | None = None
        self._fed: set[fx.Node] = set()
        """The nodes that depend on an input's values."""

    def compute(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        return through_float32(op, args, kwargs)

    def held(self, weight: Tensor) -> Tensor:
        return super().held(weight) if weight.is_inference() else weight

    def leaf(self, tensor: Tensor, label: str, is_input: bool) -> fx.Node:
        node = super().leaf(tensor, label, is_input)
        label = label or f"a constant of {self.running[-1].name if self.running else 'the model'}"
        node.meta[INFO] = replace(info(node), label=label, onnx=OnnxOrigin(), size=tensor.nbytes)
        self._fed.update([node] if is_input else [])
        return node

    def name(self, node: fx.Node, value: str | None) -> None:
        node.meta[INFO] = replace(info(node), onnx=replace(origin_of(node), value=value))

    def place(self) -> dict[str, Any]:
        node = self.running[-1]
        if self._place and self._place[0] is node:
            return self._place[1]
        details = self._model.info_of(node)
        outer = self.running[0]
        place = self._places.setdefault(node, len(self._places))
        origin = OnnxOrigin(str(node.name), node.op_type, str(outer.name), None, outer.op_type, place)
        stack = {details.module: (details.module, "")} if details.module else {}
        self._place = node, {INFO: replace(details, onnx=origin), "nn_module_stack": stack}
        return self._place[1]

    def add(self, target: Any, args: Args, kwargs: Kwargs, result: Any) -> fx.Node:
        if isinstance(result, Tensor) and result in self.nodes:  # As for a cast to the same dtype.
            return self.nodes[result]
        node = super().add(target, args, kwargs, result)
        if not self._fed.isdisjoint(node.all_input_nodes):
            self._fed.add(node)
        return node

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if op in _RESOLVING and not (args[0].is_conj() or args[0].is_neg()):
            return args[0]
        return super().__torch_dispatch__(op, types, args, kwargs)

    def read(self, tensor: Tensor, shape_only: bool = False) -> None:
        if self.nodes.get(tensor) in self._fed:
            super().read(tensor, shape_only)

    def is_constant(self, tensor: Tensor) -> bool:
        return tensor not in self.nodes or self.nodes[tensor].op == "get_attr"


class _Walk(Evaluator):
    """Tells the tracer which node is running, and keeps from it those whose results are constants."""

    def __init__(self, model: OnnxModel, tracer: _OnnxTracer, follow: Mapping[str, Tensor]) -> None:
        super().__init__(model.ir, model.cache)
        self._tracer, self._follow, self._watcher = tracer, follow, ReadWatcher(tracer)
        self.known: dict[str, Tensor] = {}
        self.decided: dict[fx.Node, Tensor] = {}
        self._noise: list[Tensor] = []
        """Labels go by ids, so these must stay alive."""
        self.draws: list[tuple[str, int]] = []
        self.drew: dict[str, None] = {}
        """The ops whose random numbers are not shared."""

    def constant(self, value: ir.Value) -> Tensor:
        tensor = super().constant(value)
        self._tracer.labels[id(tensor)] = value.meta.get(WEIGHT, value.name)
        return tensor

    def node(self, node: ir.Node, inputs: list[Any]) -> Sequence[Any]:
        tracer = self._tracer
        tracer.running.append(node)
        try:
            results = self._folded(node, inputs) or self._recorded(node, inputs)
        except (RuntimeError, IndexError, ValueError, TypeError, KeyError, ArithmeticError) as error:
            if is_out_of_memory(error):
                raise
            shapes = ", ".join(
                f"{name_of(tensor.dtype)}{list(tensor.shape)}" for tensor in tensors_in(inputs)
            )
            raise NodeError(f"{node.op_type} {node.name} refuses {shapes}: {summarize(error, 200)}") from None
        finally:
            tracer.running.pop()
        if STREAM in node.meta and not (inputs and results[0] is inputs[0]):
            self.draws.append((node.meta[STREAM].kind, results[0].numel()))
        for value, result in zip(node.outputs, results, strict=False):
            if isinstance(result, Tensor) and value.name:
                self._note(node, value, result, is_new=not any(result is item for item in inputs))
        return results

    def _recorded(self, node: ir.Node, inputs: list[Any]) -> Sequence[Any]:
        """The tracer is on only for a node of the main graph, and so for the nodes inside that."""
        if len(self._tracer.running) > 1:
            return super().node(node, inputs)
        with self._watcher, self._tracer:
            return super().node(node, inputs)

    def _folded(self, node: ir.Node, inputs: list[Any]) -> Sequence[Any] | None:
        """Noise is a constant too."""
        if is_fixed(node):
            return super().node(node, inputs)
        is_noise = node.op_type in NOISE or is_unshared(node)
        if not (is_noise or node.op_type in ("Shape", "Size")) and (
            any(is_inexact(tensor) or not self._tracer.is_constant(tensor) for tensor in tensors_in(inputs))
            or any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
        ):
            return None
        with without_dispatch_modes() if len(self._tracer.running) > 1 else contextlib.nullcontext():
            results = super().node(node, inputs)
        if is_noise:
            self.drew |= {node.op_type: None} if is_unshared(node) else {}
            self._tracer.labels[id(results[0])] = f"the noise of {node.name}"
            self._noise.append(results[0])
        return results if is_noise or not any(map(is_inexact, tensors_in(results))) else None

    def _note(self, maker: ir.Node, value: ir.Value, result: Tensor, is_new: bool) -> None:
        if (dtype := ONNX_DTYPES.get(result.dtype)) and value.dtype != dtype and value.dtype not in CARRIERS:
            value.type = ir.TensorType(dtype)  # A conversion needs it.
        if self._tracer.running:
            return
        node = self._tracer.nodes.get(result)
        if node and node.op == "call_function" and not origin_of(node).value:
            self._tracer.name(node, value.name)
            if can_be_held(node):
                self._decide(node, result)
        is_small = result.numel() <= (_SCALES_SIZE * is_new if is_inexact(result) else _SHAPE_SIZE)
        if is_small or maker.op_type in NOISE:
            self.known[str(value.name)] = result

    def _decide(self, node: fx.Node, result: Tensor) -> None:
        outcome = self._follow.get(origin_of(node).name)
        if outcome is not None and (outcome.shape == result.shape or suppresses(node)):
            result.set_(outcome.to(result.dtype, copy=True))  # type: ignore[call-overload]
            for read in (user for user in node.users if READ in user.meta):
                read.meta[READ] = replace(read.meta[READ], value=result)
        self.decided[node] = result
