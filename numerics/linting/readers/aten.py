"""ATen ops as nodes. Exported programs, TorchScript and MLIR's torch dialect all come through here."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from numerics._support.formats.floats import FORMATS, format_of, is_wider
from numerics.linting.readers.builder import GraphBuilder, nodes_in, plain_options
from numerics.linting.spans import Span, span_of_number, unit_of
from numerics.linting.view import Node, Shape, count_of, extent
from numerics.policy.ops import family, op_class

SCALAR_TYPES = dict(
    enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "complex32"))
) | {9: "complex64", 10: "complex128", 11: "bool", 15: "bfloat16", 23: "float8_e5m2", 24: "float8_e4m3fn"}
"""torch's numbers for dtypes."""

_FORMS = {
    "view": """_reshape_alias _unsafe_view alias atleast_1d atleast_2d atleast_3d broadcast_in_dim
        broadcast_to clone collapse_view contiguous cpu cuda detach expand expand_as flatten flip lift
        lift_fresh mT movedim numpy_T permute ravel repeat repeat_interleave reshape reshape_as rev roll
        split_dim squeeze swapaxes t tile transpose unflatten unsqueeze view view_as view_of""",
    "select": """_unsafe_index as_strided chunk diagonal embedding gather index index_select masked_select
        narrow select slice split split_with_sizes take take_along_dim tensor_split unbind unfold""",
    "to": "convert_element_type copy to",
    "full": "NumToTensor as_tensor fill full full_like new_full scalar_tensor tensor",
    "item": "Float FloatImplicit Int IntImplicit ScalarImplicit _local_scalar_dense item",
    "size": "_shape_as_tensor dim len numel size sym_numel sym_size",
    "argmax": "argmax argmin argsort",
    "arange": "arange iota",
    "clamp": "clamp clamp_max clamp_min clip",
    "floor_divide": "floordiv",
    "mul": "multiply",
    "sub": "subtract",
}
_KINDS = {name: kind for kind, names in _FORMS.items() for name in names.split()}
_FILLED = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_OPERANDS = frozenset({"self", "other", "input", "value", "fill_value", "s", "a", "b", "t", "min", "max"})
_POSITIONS = frozenset({"index", "indices", "offsets", "out", "size", "shape", "repeats"})
_GIVES_POSITIONS = frozenset({"max", "min", "topk", "sort", "median", "mode", "kthvalue", "cummax", "cummin"})
_DIMS = ("dim", "dims")
_ENDS = (None, 2**63 - 1)


@functools.cache
def kind_of(aten: str) -> str:
    namespace, _, rest = aten.partition(".")
    if namespace not in ("aten", "prim", "prims"):
        return aten
    name = family(f"aten.{rest}")
    if name in _FILLED or name in _KINDS:
        return _KINDS.get(name, "full")
    is_joining = op_class(f"aten.{rest}") == "movement" and name not in ("where", "masked_fill")
    return "join" if is_joining else name


def add_op(builder: GraphBuilder, node: Node, given: Mapping[str, Any]) -> Node:
    """Complete `node`, which has its name, type and place, from the op's arguments by name."""
    node.kind = kind = kind_of(node.aten)
    node.options = {**node.options, **plain_options(given)}
    name = family(node.aten)
    values = data_arguments(node.aten, given)
    reference = next(nodes_in(list(given.values())), None)
    shape = reference.shape if reference else None
    if kind == "size":
        dims = given.get("dim")
        size = extent(shape, dims) if dims is not None or "numel" in name else None
        node.span = span_of_number(size) if size is not None else None
        return builder.add(node)
    node.terms = _terms(node, kind, shape, given)

    # A number is rounded to the dtype that the op computes in, which for a comparison is its operand's.
    inner = reference.dtype if reference and node.dtype == "bool" else node.dtype
    inner = None if node.scalar else inner

    def operand(value: Any, dtype: str | None = inner) -> Node:
        if not isinstance(value, Node):
            return builder.literal(value, dtype)
        wide = value.format and (form := format_of(dtype)) and is_wider(value.format.name, form.name)
        return (
            builder.literal(value.value, dtype)
            if wide and value.value is not None and kind != "to"
            else value
        )

    def optional(key: str, default: Any = None, dtype: str | None = inner) -> Any:
        value = given.get(key)
        value = value if isinstance(value, Node | int | float) else default
        return None if value is None else operand(value, dtype)

    if kind == "arange":
        start, step = optional("start", 0, None), optional("step", 1, None)
        end = optional("end", None, None) or builder.add(Node("", "end", "end", [], None, (), scalar=True))
        node.inputs = [start, end, step]
    elif kind == "linspace" and (ramp := _as_range(given)):
        node.span = ramp
    elif kind == "clamp" and reference:
        return builder.clamp(node, reference, optional("min"), optional("max"))
    elif name in _FILLED:
        node.inputs = [operand(_FILLED[name])]
    else:
        node.inputs = [operand(value) for value in values]
        if (
            kind == "pow"
            and (exponent := given.get("exponent")) is not None
            and not isinstance(exponent, Node)
        ):
            node.inputs.append(builder.literal(exponent))
    _normalize(node, given)
    return builder.add(node)


def _as_range(given: Mapping[str, Any]) -> Span | None:
    """The values of a `linspace` that counts in whole steps."""
    start, end, steps = (given.get(key) for key in ("start", "end", "steps"))
    if not (isinstance(start, int | float) and isinstance(end, int | float) and isinstance(steps, int)):
        return None
    if steps < 2 or start == end or not math.isfinite(end - start):
        return None
    unit = min(unit_of(start), unit_of((end - start) / (steps - 1)))
    return Span(min(start, end), max(start, end), unit, steps) if unit else None


def data_arguments(aten: str, given: Mapping[str, Any]) -> list[Any]:
    """The tensors and numbers whose values the op reads."""
    name, kind = family(aten), kind_of(aten)
    ignored = set(_POSITIONS)
    if name.endswith("_like") or name.startswith("new_") or name in ("copy", "fill"):
        ignored.add("self")
    if kind in ("view", "to") and name != "copy":
        ignored.add("other")
    values: list[Any] = []
    for key, value in given.items():
        if key not in ignored:
            is_operand = key in _OPERANDS or (key == "data" and kind == "full")
            found = [node for node in nodes_in(value) if is_operand or not node.scalar]
            values += [value] if is_operand and isinstance(value, int | float) else found
    return values


def _normalize(node: Node, given: Mapping[str, Any]) -> None:
    kind, inputs = node.kind, node.inputs
    if kind == "masked_fill" and len(inputs) == 3:
        node.kind, node.inputs = "where", [inputs[1], inputs[2], inputs[0]]
    elif kind == "rsub":
        node.kind, node.inputs = "sub", inputs[::-1]
    elif kind == "square":
        node.kind, node.inputs = "mul", inputs * 2
    elif kind in ("max", "min") and len(inputs) == 2:
        node.kind = f"{kind}imum"
    elif kind == "div" and given.get("rounding_mode"):
        node.kind = "floor_divide"
    elif kind == "embedding_bag" and given.get("mode") == 2:
        node.options = {**node.options, "reduce": "amax"}
    elif kind == "select" and given.get("step") == 1 and not given.get("start") and given.get("end") in _ENDS:
        node.kind, node.inputs = "view", inputs[:1]
    elif kind in ("select", "view"):
        node.inputs = inputs[:1]
    arity = {"where": 3, "sub": 2, "to": 1, "view": 1, "select": 1, "full": 1}.get(node.kind)
    if arity and len(node.inputs) != arity:
        node.kind = f"other {node.kind}"


def _terms(node: Node, kind: str, shape: Shape | None, given: Mapping[str, Any]) -> int | None:
    dims = next((given[key] for key in _DIMS if given.get(key) is not None), None)
    if kind == "argmax" or kind in _GIVES_POSITIONS:
        return extent(shape, dims) if dims is not None or kind == "argmax" else None
    category = op_class(node.aten)
    if category in ("reduction", "scan", "softmax"):
        return extent(shape, dims)
    if kind in ("matmul", "linear") and shape:
        return count_of(shape[-1:])
    return None


def add_result(builder: GraphBuilder, op: Node, index: int, dtype: str | None, shape: Shape | None) -> Node:
    """One of the several results of `op`."""
    gives_positions = op.kind in _GIVES_POSITIONS and index == 1
    kind = "argmax" if gives_positions else "select" if dtype == op.dtype else "result"
    terms = op.terms if gives_positions else None
    return builder.add(Node(op.name, op.op, kind, [op], dtype, shape, op.place, terms=terms))


def promoted(dtypes: list[str]) -> str | None:
    """The dtype that PyTorch gives an op on tensors of these dtypes."""
    floats = sorted({dtype for dtype in dtypes if dtype in FORMATS}, key=lambda name: FORMATS[name].precision)
    if floats[-2:] == ["bfloat16", "float16"]:
        return "float32"
    order = ["bool", "uint8", "int8", "int16", "int32", "int64"]
    whole = sorted(dtypes, key=lambda name: order.index(name) if name in order else len(order))
    return next(iter(floats[-1:] or whole[-1:]), None)
