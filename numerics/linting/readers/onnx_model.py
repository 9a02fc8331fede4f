"""ONNX files, with their subgraphs, functions and external data."""

import functools
import math
import re
from collections import ChainMap
from collections.abc import Iterator, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx_ir
from onnx.external_data_helper import uses_external_data
from onnx.numpy_helper import from_array
from onnx.shape_inference import InferenceError, infer_shapes

from numerics._support.errors import TargetError, summarize
from numerics.linting.readers.arrays import pairs_of_array, span_of_array
from numerics.linting.readers.aten import add_result, kind_of
from numerics.linting.readers.builder import GraphBuilder
from numerics.linting.readers.onnx_ops import ATEN, FIRST_ONLY, RESULT_DTYPES
from numerics.linting.spans import Span, span_of_number
from numerics.linting.view import Graph, Node, Place, Shape, extent
from numerics.onnx.places import exported_from

Names = MutableMapping[str, Node]
_SMALL = 64
"""Tensors up to this size may be shapes or axes, which type inference reads."""
_EXPORT = "Export the model again."
_RENAMED = {"FLOAT": "float32", "DOUBLE": "float64"}


def read_onnx(path: Path) -> Graph:
    try:
        model = onnx.ModelProto.FromString(path.read_bytes())
    except Exception as error:
        raise TargetError(f"{path} is not a whole ONNX model ({summarize(error, 160)}). {_EXPORT}") from error
    if not (model.ir_version and model.opset_import and model.graph.output):
        raise TargetError(f"{path} is not a whole ONNX model: it lacks a graph or an opset. {_EXPORT}")
    try:
        reader = _Reader(path)
        return reader.finish("onnx", reader.graph(reader.prepared(model).graph, {}, None))
    except (IndexError, KeyError, TypeError, ValueError, RuntimeError, onnx.checker.ValidationError) as error:
        raise TargetError(f"{path} is not a valid ONNX model ({summarize(error, 240)}). {_EXPORT}") from error


@functools.cache
def _dtype(number: int) -> str | None:
    name = onnx.TensorProto.DataType.Name(number)
    return None if not number else _RENAMED.get(name) or name.lower().replace("float8e", "float8_e")


def _type_of(kind: Any) -> tuple[str | None, Shape | None]:
    return _parsed_type(kind.SerializeToString())


@functools.lru_cache(maxsize=4096)
def _parsed_type(data: bytes) -> tuple[str | None, Shape | None]:
    kind = onnx.TypeProto.FromString(data)
    which = kind.WhichOneof("value")
    if which in ("sequence_type", "optional_type"):
        return _type_of(getattr(kind, which).elem_type)[0], None
    if which not in ("tensor_type", "sparse_tensor_type"):
        return which, None
    tensor = getattr(kind, which)
    dims = tuple(value.dim_value if value.dim_value > 0 else None for value in tensor.shape.dim)
    return _dtype(tensor.elem_type), dims if tensor.HasField("shape") else None


def _place_of(node: Any) -> Place:
    metadata = {prop.key: prop.value for prop in node.metadata_props}
    return Place(*exported_from(node.name, node.doc_string, metadata))


def _graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from _graphs(attribute.g)


def _is_sorted(top: Any) -> bool:
    """Whether no node gives a name that was read already. ONNX Runtime's float16 converter leaves such."""
    read: set[str] = set()
    for node in top.node:
        read.update(node.input)
        for body in (value.g for value in node.attribute if value.type == onnx.AttributeProto.GRAPH):
            if not _is_sorted(body):
                return False
            read.update(name for graph in _graphs(body) for value in graph.node for name in value.input)
        if any(name in read for name in node.output if name):
            return False
    return True


def _fill_defaults(model: Any) -> None:
    """Write the default attributes of each function into its calls, since the inliner drops them."""
    defaults = {
        (function.domain, function.name, function.overload): function.attribute_proto
        for function in model.functions
    }
    for graph in (value for root in (model.graph, *model.functions) for value in _graphs(root)):
        for node in graph.node:
            given = {value.name for value in node.attribute}
            offered = defaults.get((node.domain, node.op_type, node.overload), ())
            node.attribute.extend(value for value in offered if value.name not in given)


class _Reader(GraphBuilder):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._summaries: dict[str, tuple[Span | None, dict[str, Any]]] = {}
        self._lists: dict[Node, list[int]] = {}
        self._sizes: dict[Node, Shape] = {}

    def prepared(self, model: Any) -> Any:
        """The model with its functions inlined, its weights summed up and dropped, and its types inferred."""
        self._drop_weights(model.graph)
        if not all(_is_sorted(item) for item in (model.graph, *model.functions)):
            whole = onnx_ir.from_proto(model)
            for value in (whole.graph, *whole.functions.values()):
                value.sort()
            model = onnx_ir.to_proto(whole)
        if model.functions:
            _fill_defaults(model)
            model = onnx.inliner.inline_local_functions(model)
        if model.functions:  # Those of another opset are left, and converting them needs types.
            try:
                model = onnx.inliner.inline_local_functions(infer_shapes(model), convert_version=True)
            except (RuntimeError, InferenceError):
                self.notes.append("some functions could not be converted to the model's opset.")
        try:
            return infer_shapes(model, check_type=True, strict_mode=True, data_prop=True)
        except InferenceError as error:
            if re.search("inconsistent type|elem type differs", str(error)):
                raise ValueError(str(error)) from None
        try:
            return infer_shapes(model)
        except InferenceError as error:
            raise ValueError(str(error)) from None

    def _drop_weights(self, top: Any) -> None:
        for tensor in (value for graph in _graphs(top) for value in graph.initializer):
            if math.prod(tensor.dims) > _SMALL:
                # The key rides in the tensor, since names repeat between subgraphs and inlining changes them.
                key, array = str(len(self._summaries)), self._array(tensor)
                self._summaries[key] = span_of_array(array), pairs_of_array(array)
                hollow = {"name": tensor.name, "dims": tensor.dims, "data_type": tensor.data_type}
                tensor.CopyFrom(onnx.TensorProto(doc_string=f"span {key}", **hollow))
            elif uses_external_data(tensor):
                tensor.CopyFrom(from_array(self._array(tensor), tensor.name))

    def _array(self, tensor: Any) -> Any:
        try:
            return onnx_ir.serde.deserialize_tensor(tensor, self._path.parent).numpy()
        except Exception as error:
            if not uses_external_data(tensor):
                raise
            raise TargetError(
                f"{self._path}: the external data of {tensor.name} cannot be read ({summarize(error, 240)}). "
                "Put the whole data file beside the model."
            ) from error

    def _constant(self, name: str, tensor: Any, label: str | None, dims: Sequence[int] | None = None) -> Node:
        shape = tuple(dims or tensor.dims)
        node = Node(name, "constant", "constant", [], _dtype(tensor.data_type), shape, label=label)
        if (key := tensor.doc_string.removeprefix("span ")) in self._summaries and not tensor.raw_data:
            node.span, node.options = self._summaries[key]
        else:
            array = self._array(tensor)
            node.span, node.options = span_of_array(array), pairs_of_array(array)
            if array.size <= _SMALL and array.dtype.kind == "i":
                self._lists[node] = array.reshape(-1).tolist()
        return self.add(node)

    def graph(self, graph: Any, outer: Names, given: Sequence[Node | None] | None) -> list[Node]:
        names: Names = ChainMap({}, outer) if outer else {}
        types = {value.name: value.type for value in (*graph.output, *graph.value_info)}
        for tensor in graph.initializer:
            is_made_up = re.fullmatch(r"(val|scalar_tensor\w*?|onnx::\w+?)_?\d*", tensor.name)
            names[tensor.name] = self._constant(tensor.name, tensor, None if is_made_up else tensor.name)
        for sparse in graph.sparse_initializer:
            names[sparse.values.name] = self._constant(
                sparse.values.name, sparse.values, sparse.values.name, sparse.dims
            )
        weights = set(names.maps[0] if isinstance(names, ChainMap) else names)
        for index, port in enumerate(graph.input):
            if port.name not in weights:
                bound = given[index] if given and index < len(given) else None
                names[port.name] = bound or self.add(
                    Node(port.name, "input", "input", [], *_type_of(port.type), label=port.name)
                )
        for node in graph.node:
            operands = [self._named(names, name) if name else None for name in node.input]
            names.update(zip(node.output, self._results(node, operands, names, types), strict=False))
        return [self._named(names, port.name) for port in graph.output]

    def _named(self, names: Names, name: str) -> Node:
        if name not in names:
            raise ValueError(f'the value "{name}" is read before any node makes it')
        return names[name]

    def _results(self, old: Any, operands: list[Node | None], names: Names, types: Any) -> Sequence[Node]:
        kind, domain, outputs = old.op_type, old.domain, list(old.output)
        options = {value.name: onnx.helper.get_attribute_value(value) for value in old.attribute}
        standard = domain in ("", "ai.onnx")
        if standard and kind == "Constant":
            return [self._inline_constant(outputs[0], *next(iter(options.items())))]
        typed = [_type_of(types[name]) if name in types else (None, None) for name in outputs or [""]]
        op = f"{'onnx' if standard else domain}.{kind}"
        inputs = [operand for operand in operands if operand]
        node = Node(old.name or "".join(outputs[:1]), op, op, inputs, *typed[0], _place_of(old))
        if "Gemm" in kind or "Conv" in kind:
            node.options = {key: options[key] for key in ("transB", "group") if key in options}
        if standard and kind in ("If", "Loop", "Scan"):
            return self._control_flow(node, kind, operands, options, names)
        for body in (option for option in options.values() if isinstance(option, onnx.GraphProto)):
            node.inputs += self.graph(body, names, None)
        if not onnx.defs.has(kind, "" if standard else domain):
            node.unknown = f"{op} is not a standard ONNX op"
        elif standard:
            self._describe(node, kind, operands, options)
            self._follow_size(node, kind, operands, options)
        if node.dtype is None:
            self._assume_dtype(node, kind)
        if node.kind == "clamp":
            bounds = [
                self.literal(options[key], node.dtype) if key in options else None for key in ("min", "max")
            ]
            low, high, *_ = *operands[1:], None, None
            return [self.clamp(node, inputs[0], low or bounds[0], high or bounds[1])]
        self.add(node)
        if len(outputs) == 1 or node.kind not in ("select", "topk"):
            return [node, *(add_result(self, node, index, *typed[index]) for index in range(1, len(outputs)))]
        node.shape = None
        dtypes = [node.dtype, "int64"] if node.kind == "topk" else [node.dtype] * len(typed)
        return [add_result(self, node, index, dtypes[index], entry[1]) for index, entry in enumerate(typed)]

    def _assume_dtype(self, node: Node, kind: str) -> None:
        """Inference stops at an op of another domain, and what follows it must still be checked."""
        given = node.inputs[kind == "Where" :][:1]
        node.dtype = RESULT_DTYPES.get(kind) or (given[0].dtype if given else None)
        if node.dtype is None:
            node.unknown = node.unknown or "the dtype of this op's result cannot be inferred"
        elif node.unknown:
            self.notes.append(f"{node.op} is taken to give the dtype of its first input.")

    def _inline_constant(self, name: str, key: str, value: Any) -> Node:
        if key == "sparse_value":
            return self._constant(name, value.values, None, value.dims)
        if key != "value":
            dtype = np.float32 if "float" in key else np.int64 if "int" in key else object
            value = from_array(np.array(value, dtype))
        return self._constant(name, value, None)

    def _describe(self, node: Node, kind: str, operands: list[Node | None], options: dict[str, Any]) -> None:
        name = ATEN.get(kind)
        reduces = kind.startswith("Reduce")
        node.inputs = node.inputs[:1] if reduces or (name or kind) in FIRST_ONLY else node.inputs
        if kind == "Cast":
            node.dtype = _dtype(options["to"])
        elif kind == "CastLike":
            node.dtype = node.dtype or (operands[1].dtype if operands[1] else None)
        if name is None:
            return
        node.aten = f"aten.{name}"
        node.kind = kind_of(node.aten)
        first = node.inputs[0]
        if len(node.inputs) < {"where": 3, "arange": 3, "sub": 2, "div": 2}.get(node.kind, 1):
            raise ValueError(f"the {kind} node {node.name} lacks an input")
        if reduces or name in ("cumsum", "argmax", "argmin", "topk", "softmax", "log_softmax"):
            default = None if reduces else 0 if name.startswith("arg") else -1
            axes = options.get("axes", options.get("axis", default))
            if len(operands) > 1 and operands[1] and name != "topk":
                axes = self._lists.get(operands[1], "unknown")
            node.terms = extent(first.shape, axes)
            if reduces and first.size and node.size:
                node.terms = first.size // node.size
        if kind == "ReduceSumSquare":
            node.inputs = [self.derived(node, "mul", [first, first], "aten.mul")]
        elif kind == "ConstantOfShape":
            fill = options.get("value") or from_array(np.zeros(1, np.float32))
            node.inputs = [self._constant(node.name, fill, None)]
        elif name == "size":
            node.inputs = []
        elif kind == "Pad":
            node.inputs = [first, *filter(None, operands[2:3])]
        elif kind.startswith("Scatter"):
            node.inputs = node.inputs[::2]
            reduction = options.get("reduction", b"none").decode(errors="replace")
            node.options = {"reduce": reduction}
            node.kind = node.kind if reduction in ("add", "mul") else "join"
            node.accumulator = node.dtype if reduction in ("add", "mul") else None
        elif kind == "Attention" and "softmax_precision" in options:
            node.accumulator = _dtype(options["softmax_precision"])
        elif name.endswith("_norm") and not reduces:
            node.options = {"eps": options.get("epsilon", 1e-5), "stash_type": True}
            if kind in ("LayerNormalization", "RMSNormalization") or "stash_type" in options:
                stash = _dtype(options.get("stash_type", onnx.TensorProto.FLOAT))
                if stash == "float64" != node.dtype:  # The op widens its data, as a pair of casts would.
                    wide = self.derived(node, "to", [first], "aten._to_copy")
                    wide.dtype, node.inputs[0] = stash, wide
                node.accumulator = None if node.dtype == "float64" and "stash_type" not in options else stash

    def _follow_size(
        self, node: Node, kind: str, operands: list[Node | None], options: dict[str, Any]
    ) -> None:
        """One fixed size that is read from a shape is a known number, such as the end of a `Range`."""
        source, *places = operands or [None]
        if kind == "Shape" and source and source.shape is not None:
            picked = self._sizes[node] = source.shape[options.get("start", 0) : options.get("end")]
        elif kind in ("Gather", "Slice") and source in self._sizes:
            sizes, known = self._sizes[source], [self._lists.get(place, []) for place in places if place]
            if not known or any(len(group) != 1 for group in known) or known[3:] not in ([], [[1]]):
                return
            start = known[0][0]
            picked = sizes[start : known[1][0] if kind == "Slice" else start + 1 or None]
        else:
            return
        if len(picked) == 1 and picked[0]:
            node.span = span_of_number(picked[0])

    def _control_flow(
        self, node: Node, kind: str, operands: list[Node | None], options: dict[str, Any], names: Names
    ) -> Sequence[Node]:
        if kind == "If":
            arms = [self.graph(options[key], names, None) for key in ("then_branch", "else_branch")]
            return self.either(node.op, arms, node.place)
        skipped = 2 if kind == "Loop" else 0
        states = operands[skipped : len(operands) - options.get("num_scan_inputs", 0)]
        carried = [self.carried(node.op, state) for state in states]
        slices = [
            operand and add_result(self, operand, 0, operand.dtype, None)
            for operand in operands[skipped + len(states) :]
        ]
        counters = [
            self.add(Node("", node.op, "carry", [], dtype, ())) for dtype in ("int64", "bool")[:skipped]
        ]
        start = len(self.nodes)
        returned = self.graph(options["body"], names, [*counters, *carried, *slices])[skipped // 2 :]
        first, last = operands[0], operands[-1]
        trips = (first and first.value) if kind == "Loop" else (last and last.shape and last.shape[0])
        self.close_loop(start, carried, returned, int(trips) if trips and trips < 2**62 else None)
        return returned
