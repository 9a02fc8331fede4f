"""TorchScript modules and functions. A saved graph has few types, so the reader works the dtypes out."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from numerics._support.errors import TargetError, summarize
from numerics._support.formats.floats import FLOATS, FORMATS, format_of, name_of
from numerics._support.saved_frames import frames_in, users_frame
from numerics._support.torch_internals.torchscript import load_script, script_graph, script_schema
from numerics.linting.readers.aten import SCALAR_TYPES, add_op, add_result, data_arguments, kind_of, promoted
from numerics.linting.readers.builder import GraphBuilder, nodes_in
from numerics.linting.readers.tensors import span_of_example, span_of_tensor
from numerics.linting.view import Graph, Node, Place, Shape
from numerics.policy.ops import family, op_class

_SAME_VALUE = ("prim::unchecked_cast", "aten::_unwrap_optional", "prim::data", "aten::list")
_NUMBERS = {"IntType": "int64", "BoolType": "bool", "FloatType": None, "NumberType": None}
_BOOLEAN = re.compile(r"eq|ne|lt|le|gt|ge|all|any|is(nan|inf|finite|close|in)|logical_.*")
_WHOLE = ("argmax", "size", "nonzero", "count_nonzero", "one_hot", "bucketize", "searchsorted", "randint")
_KEEPS_INTEGERS = re.compile(r"add|r?sub|mul|neg|abs|pow|square|floor_divide|remainder|fmod")
_ELEMENTWISE = ("pointwise", "cast", "integer")


def is_script(model: object) -> bool:
    return isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction | torch.Graph)


def read_script_file(path: Path, dtype: str | None, inputs: Path | None) -> Graph:
    try:
        script = load_script(path)
    except Exception as error:
        raise TargetError(
            f"{path} is not a whole TorchScript module ({summarize(error, 160)}). "
            "Save it with torch.jit.save."
        ) from error
    if inputs is None:
        return read_script(script, (), {}, dtype)
    from numerics.model.inputs.input_files import with_inputs
    from numerics.model.program.sample import Sample
    from numerics.model.target import Target

    target = with_inputs(Target(script, Sample()), inputs, replace_all=True)
    return read_script(script, target.sample.args, target.sample.kwargs, dtype)


def read_script(script: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dtype: str | None) -> Graph:
    is_module = isinstance(script, torch.nn.Module)
    if is_module and not hasattr(script, "graph"):
        raise TargetError("the TorchScript module has no forward method. Lint one that has.")
    graph, reader = script_graph(script), _Reader(dtype)
    ports = list(graph.inputs())
    if is_module:
        reader.values[ports.pop(0).unique()] = _Held(script, "")
    elif ports and ports[0].type().kind() == "ClassType" and ports.pop(0).uses():
        raise TargetError("the graph reads from its module, which is not in it. Lint the module itself.")
    weights = [
        value for value in (script.parameters() if is_module else ()) if name_of(value.dtype) in FLOATS
    ]
    assumed = dtype or (name_of(max(weights, key=Tensor.numel).dtype) if weights else None)
    for index, port in enumerate(ports):
        name = port.debugName().partition(".")[0]
        example = args[index] if index < len(args) else kwargs.get(name)
        reader.values[port.unique()] = reader.input(name, port.type(), example, assumed)
    return reader.finish("torchscript", reader.block(graph))


class _Held:
    """A submodule, with its name."""

    def __init__(self, module: Any, path: str) -> None:
        self.module, self.path = module, path


class _DtypeOf:
    def __init__(self, dtype: str | None) -> None:
        self.dtype = dtype


def _recorded(kind: Any) -> tuple[str | None, Shape | None]:
    if kind.kind() != "TensorType":
        return None, None
    dtype, sizes = kind.dtype(), kind.sizes()
    return None if dtype is None else name_of(dtype), None if sizes is None else tuple(sizes)


def _place_of(node: Any) -> Place:
    frames = frames_in(node.sourceRange())
    scope = node.scopeName().rpartition("/")[2].removeprefix("__module").removeprefix(".")
    path = ".".join(re.findall(r"(\w+)\([^)]*\)", node.getModuleHierarchy())).removeprefix("SELF.")
    return Place(scope or (path if "UNKNOWN" not in path and path != "SELF" else ""), *users_frame(frames))


class _Reader(GraphBuilder):
    def __init__(self, dtype: str | None) -> None:
        super().__init__()
        self.values: dict[int, Any] = {}
        self._dtype = dtype

    def _cast(self, dtype: str | None) -> str | None:
        return self._dtype if self._dtype and dtype in FLOATS else dtype

    def input(self, name: str, kind: Any, example: Any, assumed: str | None) -> Any:
        if isinstance(example, list | tuple):
            return [self.input(name, torch.TensorType.get(), value, assumed) for value in example]
        if isinstance(example, Tensor):
            dtype, shape = name_of(example.dtype), tuple(example.shape)
            node = Node(name, "input", "input", [], self._cast(dtype), shape, label=name)
            node.span = span_of_example(example)
            return self.add(node)
        if "Tensor" not in str(kind):
            return self.add(Node(name, "input", "input", [], _NUMBERS.get(kind.kind()), (), scalar=True))
        found, sizes = _recorded(kind)
        if found is None:
            taken = f"taken to be {assumed}" if assumed else "unknown"
            self.notes.append(
                f"the dtype of the input {name} is {taken}. Give --inputs or --dtype to set it."
            )
        return self.add(Node(name, "input", "input", [], self._cast(found) or assumed, sizes, label=name))

    def block(self, block: Any) -> list[Any]:
        for node in block.nodes():
            results = self._results(node, [self.values.get(item.unique()) for item in node.inputs()])
            for port, value in zip(node.outputs(), results, strict=False):
                self.values[port.unique()] = value
        return [self.values.get(output.unique()) for output in block.outputs()]

    def _results(self, node: Any, operands: list[Any]) -> Sequence[Any]:
        op, first = node.kind(), next(iter(operands), None)
        if op == "prim::Constant":
            is_data = node.output().type().kind() not in ("FunctionType", "ClassType")
            return [self._held(node.output().toIValue() if is_data else None, None)]
        if op == "prim::GetAttr" and isinstance(first, _Held):
            name = node.s("name")
            return [self._held(getattr(first.module, name, None), f"{first.path}.{name}".removeprefix("."))]
        if op in ("prim::ListConstruct", "prim::TupleConstruct"):
            return [operands]
        if op.endswith("Unpack") and isinstance(first, list) and len(first) == node.outputsSize():
            return first
        indexes = op in ("aten::__getitem__", "prim::TupleIndex") and isinstance(operands[1], int)
        if indexes and isinstance(first, list) and -len(first) <= operands[1] < len(first):
            return [first[operands[1]]]
        if op == "aten::append" and isinstance(first, list):
            first.append(operands[1])
            return [first]
        if op in _SAME_VALUE:
            return [first]
        if op == "prim::dtype":
            return [_DtypeOf(first.dtype if isinstance(first, Node) else None)]
        if op == "prim::If":
            return self.either(op, [self.block(value) for value in node.blocks()], _place_of(node))
        if op == "prim::Loop":
            return self._loop(node, operands)
        for inner in node.blocks():
            self.block(inner)
        return self._call(node, operands) if node.outputsSize() else []

    def _held(self, value: Any, label: str | None) -> Any:
        if isinstance(value, torch.nn.Module):
            return _Held(value, label or "")
        if isinstance(value, list | tuple):
            return [self._held(item, label) for item in value]
        if not isinstance(value, Tensor):
            return value if isinstance(value, bool | int | float | str) else None
        # A trace stores each Python number as a 0-D tensor, which no cast of the module would change.
        dtype = name_of(value.dtype) if label is None and not value.ndim else self._cast(name_of(value.dtype))
        constant = Node(label or "", "constant", "constant", [], dtype, tuple(value.shape), label=label)
        constant.span = span_of_tensor(value)
        return self.add(constant)

    def _loop(self, node: Any, operands: list[Any]) -> list[Any]:
        (body,), trips = node.blocks(), operands[0]
        given = [self.carried(node.kind(), number) for number in (0, *operands[2:])]
        self.values.update({port.unique(): value for port, value in zip(body.inputs(), given, strict=True)})
        start = len(self.nodes)
        returned = self.block(body)[1:]
        trips = trips.value if isinstance(trips, Node) else trips
        self.close_loop(start, given[1:], returned, int(trips) if trips and trips < 2**62 else None)
        return returned

    def _call(self, old: Any, operands: list[Any]) -> list[Any]:
        op, ports = old.kind(), list(old.outputs())
        overload, names = script_schema(old) or (None, [])
        aten = op.replace("::", ".") + (f".{overload}" if overload else "")
        given = dict(zip(names, operands, strict=False)) if len(names) == len(operands) else None
        given = given or {"self": operands}
        kind = ports[0].type()
        recorded, shape = _recorded(kind)
        scalar = "Tensor" not in str(kind)
        node = Node(ports[0].debugName(), aten, aten, [], None, shape, _place_of(old), aten, scalar=scalar)
        if not op.startswith(("aten::", "prim::")) or op in (
            "prim::PythonOp",
            "prim::CallMethod",
            "prim::fork",
        ):
            node.unknown = f"{op} is not an ATen op"
        data = data_arguments(aten, given)
        if node.place.file is None and kind_of(aten) == "item":  # The tracer adds these with no source.
            places = (other.place for other in nodes_in(data) if other.place.file)
            node.place = next(places, node.place)
        if scalar:
            node.dtype, node.shape = _NUMBERS.get(kind.kind()), ()
        else:
            node.dtype = _stated_dtype(aten, given) or _inferred_dtype(aten, given, data) or recorded
            node.shape = shape if shape is not None else _inferred_shape(aten, given, data)
            if "dtype" in given and given["dtype"] is not None:
                given["dtype"] = node.dtype
            if node.dtype == "float64" and any(
                other.dtype is None and not other.scalar for other in nodes_in(data)
            ):
                node.unknown = "data of unknown dtype goes into float64; give --inputs or --dtype"
        node = add_op(self, node, given)
        return [node] if len(ports) == 1 else list(self._several(node, ports))

    def _several(self, node: Node, ports: list[Any]) -> Iterator[Node]:
        for index, port in enumerate(ports):
            recorded, shape = _recorded(port.type())
            positions = index == 1 and op_class(node.aten) == "comparison"
            result = add_result(self, node, index, "int64" if positions else node.dtype or recorded, shape)
            result.scalar = "Tensor" not in str(port.type())
            yield result


def _stated_dtype(aten: str, given: Mapping[str, Any]) -> str | None:
    stated = given.get("dtype")
    if isinstance(stated, _DtypeOf | int):
        return stated.dtype if isinstance(stated, _DtypeOf) else SCALAR_TYPES.get(stated)
    giver = _dtype_giver(aten, given)
    return giver.dtype if giver else None


def _dtype_giver(aten: str, given: Mapping[str, Any]) -> Node | None:
    """The argument whose dtype the result takes, whatever the others are."""
    name = family(aten)
    in_place = aten.split(".")[1].endswith("_") and not name.endswith("__")
    giver = given.get("self") if in_place or name.startswith("new_") or name.endswith("_like") else None
    giver = giver or (given.get("other") if name == "to" else None)
    return giver if isinstance(giver, Node) else None


def _inferred_dtype(aten: str, given: Mapping[str, Any], data: list[Any]) -> str | None:
    name, kind = family(aten), kind_of(aten)
    if _BOOLEAN.fullmatch(name):
        return "bool"
    if kind in _WHOLE:
        return "int64"
    if isinstance(given.get("dtype"), _DtypeOf | Node) or _dtype_giver(aten, given):
        return None
    if kind == "arange":
        data = [given[key] for key in ("start", "end", "step") if key in given]
    tensors = [node for node in nodes_in(data) if not node.scalar]
    fractional = any(
        isinstance(value, float) or (isinstance(value, Node) and value.scalar and value.dtype is None)
        for value in data
    )
    if not tensors:
        whole = "int64" if data and not fractional else "float32"
        return "float64" if name == "NumToTensor" and fractional else whole
    sized = [tensor.dtype for tensor in tensors if tensor.shape != () and tensor.dtype != "bool"]
    dtype = promoted([text for text in sized if text])
    if None in sized and not format_of(dtype):
        return None
    if not format_of(dtype):  # A 0-D tensor counts only where it is of a higher category than the rest.
        small = promoted([tensor.dtype for tensor in tensors if tensor.dtype])
        wrapped = small == "float64" and any(
            tensor.dtype == small and tensor.kind == "constant" for tensor in tensors
        )
        dtype = "float32" if wrapped and dtype else small if small in FORMATS or not dtype else dtype
    if dtype is None or format_of(dtype):
        return dtype
    category = op_class(aten)
    stays_whole = category != "pointwise" or _KEEPS_INTEGERS.fullmatch(name) or given.get("rounding_mode")
    if category == "pointwise" and (fractional or not stays_whole):
        return "float32"
    return "int64" if category in ("reduction", "scan") else dtype


def _inferred_shape(aten: str, given: Mapping[str, Any], data: list[Any]) -> Shape | None:
    name = family(aten)
    if name in ("NumToTensor", "scalar_tensor", "tensor", "as_tensor"):
        return None if any(isinstance(value, list) for value in given.values()) else ()
    shapes = {node.shape for node in nodes_in(data) if not node.scalar}
    is_elementwise = op_class(aten) in _ELEMENTWISE or name in ("softmax", "detach", "contiguous", "clamp")
    shapes = shapes - {()} or shapes
    return shapes.pop() if is_elementwise and len(shapes) == 1 else None
