"""A `Program` from one real run, for a model that torch.export rejects.

It holds the path that the given inputs take. Whatever Python read from a tensor is a constant in it, so each
such read is marked, and can be checked later.
"""

import contextlib
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from numerics._support.tensors import copy_of, map_tensors, results_of, tensors_in
from numerics._support.torch_internals import (
    Args,
    DispatchMode,
    Kwargs,
    is_mutating,
    without_dispatch_modes,
    written_arguments,
)
from numerics._support.torch_internals.deferred import DeferredCast
from numerics.model.capture.flat import Flat
from numerics.model.program.interpreter import Interpreter
from numerics.model.program.locations import calling_line
from numerics.model.program.nodes import INFO, NodeInfo, info, op_of
from numerics.model.program.outputs import ValueKind, output_name
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.model.program.weights import Weights

aten = torch.ops.aten
READ = "read"
_READERS = frozenset(("numpy", "tolist", "__array__", "__dlpack__", "data_ptr"))
"""Methods that hand a tensor's values out with no op."""


@dataclass(frozen=True)
class Read:
    """What the model's Python code saw of a node, kept in the node's `meta`."""

    value: Tensor
    shape_only: bool = False


def trace(
    make: Callable[[], Flat], whole: bool = True, tracer: "type[ModuleTracer] | None" = None
) -> Program:
    """The graph of one run of a private copy that `make` gives.

    Unless `whole`, composite ops are taken apart, since autocast and autograd work on their parts.
    """
    try:  # In inference mode, composite ops arrive whole, as they stand in an exported graph.
        program, inputs = _trace(make(), tracer or ModuleTracer, inference=whole)
    except RuntimeError:  # The model uses autograd itself.
        program, inputs = _trace(make(), tracer or ModuleTracer, inference=False)
    if any(is_mutating(node.target) for node in program.nodes):
        program = _functional(program, inputs)
    return tidied(program)


class GraphRecorder(DispatchMode):
    """Adds each op that runs to a graph."""

    def __init__(self) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.weights = Weights()
        self.labels: dict[int, str] = {}
        self.nodes = WeakIdKeyDictionary()

    def place(self) -> dict[str, Any]:
        """The `meta` that says where the running op comes from."""
        raise NotImplementedError

    def compute(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        return op(*args, **kwargs)

    def held(self, weight: Tensor) -> Tensor:
        """A copy, since the run may still write to it."""
        with without_dispatch_modes(), torch.inference_mode(False):
            own = copy_of(weight)
        return nn.Parameter(own, requires_grad=False) if isinstance(weight, nn.Parameter) else own

    def leaf(self, tensor: Tensor, label: str, is_input: bool) -> fx.Node:
        if is_input:
            node = self.graph.placeholder(f"input_{len(self.graph.nodes)}")
        else:
            name = f"{'weight' if label else 'lifted_tensor'}_{_identifier(label) or len(self.weights)}"
            while name in self.weights:
                name += "_"
            self.weights[name] = self.held(tensor)
            node, label = self.graph.get_attr(name), label or name
        module = "" if is_input else label.rpartition(".")[0]
        node.meta[INFO] = NodeInfo((tensor.dtype,), module=module, label=label)
        self.nodes[tensor] = node
        return node

    def node_of(self, tensor: Tensor) -> fx.Node:
        return self.nodes.get(tensor) or self.leaf(tensor, self.labels.get(id(tensor), ""), False)

    def add(self, target: Any, args: Args, kwargs: Kwargs, result: Any) -> fx.Node:
        node, place = self.graph.call_function(target, tuple(args), dict(kwargs)), self.place()
        parts, several = results_of(result), isinstance(result, list | tuple)
        details = replace(
            place[INFO],
            dtypes=tuple(tensor.dtype if isinstance(tensor, Tensor) else None for tensor in parts),
            several=several,
            size=sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(result)),
        )
        node.meta.update({**place, INFO: details})
        if isinstance(result, Tensor):
            self.nodes[result] = node
        for index, part in enumerate(parts if several else ()):
            if isinstance(part, Tensor):
                self.add(operator.getitem, (node, index), {}, part)
        return node

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        operands, keywords = map_tensors(self.node_of, (args, kwargs or {}))
        result = self.compute(op, args, kwargs or {})
        if op is aten.lift_fresh.default:
            self.nodes[result] = operands[0]
        elif tensors_in(result) or is_mutating(op):
            self.add(op, operands, keywords, result)
        return result


class Tracer(GraphRecorder):
    """Also records the values that Python reads."""

    def read(self, tensor: Tensor, shape_only: bool = False) -> None:
        with without_dispatch_modes():
            value = copy_of(tensor)
            self.add(aten.clone.default, (self.node_of(tensor),), {}, value).meta[READ] = Read(
                value, shape_only
            )

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if any(isinstance(value, bool | int | float | complex) for value in results_of(result)):
            if op in (aten.equal.default, aten.allclose.default):  # Only the answer matters, not the values.
                with self:
                    same = args[0].shape == args[1].shape or op is aten.allclose.default
                    test = torch.isclose if op is aten.allclose.default else torch.eq
                    answer = test(*args, **(kwargs or {})).all() if same else torch.tensor(False)
                self.read(answer)
            elif not _is_about_layout(str(op)):
                for tensor in tensors_in(args):
                    self.read(tensor)
        elif torch.Tag.dynamic_output_shape in op.tags and _sized_by_data(op, args):
            self.read(tensors_in(result)[0], shape_only=True)
        return result


class ModuleTracer(Tracer):
    """Records a model's own run, with the module and line of each op."""

    def __init__(self, flat: Flat) -> None:
        super().__init__()
        paths = flat.named_modules(remove_duplicate=False)
        self._names = {
            id(value): flat.module_names[path] for path, value in paths if path in flat.module_names
        }
        self._stack: list[tuple[str, str]] = []
        self._outside, self._shared = calling_line(), flat.shared
        for module in flat.modules():
            for name, tensor in (
                *module.named_parameters(recurse=False),
                *module.named_buffers(recurse=False),
            ):
                self.labels[id(tensor)] = f"{self._names.get(id(module), '')}.{name}".removeprefix(".")

    def held(self, weight: Tensor) -> Tensor:
        return weight if self._is_shared(weight) else super().held(weight)

    def _is_shared(self, tensor: Tensor) -> bool:
        """Whether its values are in the user's own memory."""
        if isinstance(tensor, DeferredCast):
            return True
        return tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() in self._shared

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if self._shared and any(map(self._is_shared, tensors_in(written_arguments(op, args, kwargs or {})))):
            raise RuntimeError("the model writes to a parameter, which its first run left alone")
        return super().__torch_dispatch__(op, types, args, kwargs)

    @contextlib.contextmanager
    def following_modules(self) -> Iterator[None]:
        def enter(module: nn.Module, _: Any) -> None:
            if id(module) in self._names:
                self._stack.append((self._names[id(module)], type(module).__qualname__))

        def leave(module: nn.Module, *_: Any) -> None:
            if id(module) in self._names:
                self._stack.pop()

        with register_module_forward_pre_hook(enter), register_module_forward_hook(leave, always_call=True):
            yield

    def place(self) -> dict[str, Any]:
        found = calling_line()
        file, line = (None, None) if found == self._outside else found
        return {
            INFO: NodeInfo((), module=self._stack[-1][0] if self._stack else "", file=file, line=line),
            "nn_module_stack": {path: (path, kind) for path, kind in self._stack},
            "stack_trace": file and f'File "{file}", line {line}',
        }


def _is_about_layout(op: str) -> bool:
    return op.startswith(("aten.sym_", "aten.is_", "aten._has_", "prim.")) and op != "aten.is_nonzero.default"


def _sized_by_data(op: Any, args: Args) -> bool:
    return op is not aten.index.Tensor or any(tensor.dtype == torch.bool for tensor in tensors_in(args[1]))


class ReadWatcher(TorchFunctionMode):
    """Tells the tracer when Python reads a tensor's values."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if getattr(func, "__name__", None) in _READERS and args and isinstance(args[0], Tensor):
            self._tracer.read(args[0])
        return func(*args, **(kwargs or {}))


def _identifier(label: str) -> str:
    return "".join(name if name.isalnum() and name.isascii() else "_" for name in label)


def _trace(flat: Flat, kind: type[ModuleTracer], inference: bool) -> tuple[Program, Sample]:
    tracer, inputs = kind(flat), Sample(tuple(map(copy_of, flat.inputs())))
    for tensor, name in zip(flat.inputs(), flat.input_names, strict=True):
        tracer.leaf(tensor, name, is_input=True)
    with (
        torch.inference_mode(inference),
        torch.no_grad(),
        tracer.following_modules(),
        ReadWatcher(tracer),
        tracer,
    ):
        outputs = flat(*flat.inputs())
    tracer.graph.output(tuple(map(tracer.node_of, outputs)))
    names = tuple(flat.output_names())
    return Program(tracer.graph, tracer.weights, names, "", torch.get_default_dtype()), inputs


class _Retracer(GraphRecorder):
    """Records a graph as functionalization rewrites it. A write to a leaf becomes one more output."""

    def __init__(self) -> None:
        super().__init__()
        self.meta: Mapping[str, Any] = {}
        self.written: dict[fx.Node, fx.Node] = {}

    def place(self) -> dict[str, Any]:
        return {key: value for key, value in self.meta.items() if key != READ}

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if op is not aten.copy_.default:
            return super().__torch_dispatch__(op, types, args, kwargs)
        self.written[self.node_of(args[0])] = self.node_of(args[1])
        return args[0]


class _Retracing(Interpreter):
    """Tells the tracer which node each op stands for."""

    def __init__(self, tracer: _Retracer) -> None:
        self._tracer = tracer

    def call(self, node: fx.Node, args: Args, kwargs: Kwargs) -> Any:
        self._tracer.meta = node.meta
        value = _windows(*args) if node.target is aten.unfold.default else super().call(node, args, kwargs)
        if READ in node.meta:
            next(iter(reversed(self._tracer.graph.nodes))).meta[READ] = node.meta[READ]
        return value


def _windows(tensor: Tensor, dim: int, size: int, step: int) -> Tensor:
    """`unfold`. A write through the op itself would be functionalized with zeros between the windows."""
    shape, strides = list(tensor.shape or [1]), list(tensor.stride() or [1])
    stride = strides[dim]
    shape[dim], strides[dim] = (shape[dim] - size) // step + 1, stride * step
    return tensor.as_strided([*shape[: tensor.dim()], size], [*strides[: tensor.dim()], stride])


def _functional(program: Program, inputs: Sample) -> Program:
    """The same program with no op that works in place."""
    tracer, leaves = _Retracer(), {node: item.detach() for node, item in program.leaves(inputs).items()}
    for node, tensor in leaves.items():
        tracer.nodes[tensor] = tracer.graph.node_copy(node)

    def run(*tensors: Tensor) -> Any:
        weights = Weights((str(node.target), part) for node, part in zip(leaves, tensors, strict=True))
        return _Retracing(tracer).run(replace(program, weights=weights), tensors)

    with tracer:
        results = torch.func.functionalize(run)(*leaves.values())
    outputs = dict(zip(program.output_names, map(tracer.node_of, results), strict=True))
    for leaf, value in tracer.written.items():
        if not str(leaf.target).startswith("lifted_tensor"):
            kind = ValueKind.INPUT if leaf.op == "placeholder" else ValueKind.BUFFER
            outputs[output_name(kind, str(info(leaf).label))] = value
    tracer.graph.output(tuple(outputs.values()))
    weights = Weights(tracer.weights | program.weights)
    return replace(program, graph=tracer.graph, weights=weights, output_names=tuple(outputs))


def tidied(program: Program) -> Program:
    """Without what nothing uses, and with each op numbered within its module."""
    graph, counts = program.graph, Counter[tuple[str, str]]()
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output") or READ in node.meta)
    for node in graph.nodes:
        if node.op == "call_function":
            key = info(node).module, ".".join(op_of(node).split(".")[:2])
            node.meta[INFO] = replace(info(node), occurrence=counts[key])
            counts[key] += 1
    return replace(program, weights=program.weights.read_by(graph))
