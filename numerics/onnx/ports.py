"""Which of a node's floating inputs and outputs may take another dtype, and which nodes should."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping

import onnx
import onnx_ir as ir
from onnx_ir import DataType

FLOAT_CODES = {
    "float16": DataType.FLOAT16,
    "bfloat16": DataType.BFLOAT16,
    "float32": DataType.FLOAT,
    "float64": DataType.DOUBLE,
}
CASTS = ("Cast", "CastLike")
_CARRYING = frozenset(
    "Cast CastLike Compress Concat ConstantOfShape DepthToSpace Dropout Expand Flatten Gather GatherElements "  # noqa: SIM905
    "GatherND Identity OneHot Pad Reshape ReverseSequence ScatterElements ScatterND Slice SpaceToDepth Split "
    "Squeeze Tile Transpose Trilu Unsqueeze Where".split()
)
_SIZING = ("Shape", "Size")
_SMALL = 4
"""A floating constant of at most this many elements is a factor, and no data."""
LARGE_TABLE = 2**20
"""A table of more elements is not kept wide only so that a kept node gets its rows unrounded."""


def is_float(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype in FLOAT_CODES.values()


def floats(values: Iterable[ir.Value | None]) -> list[ir.Value]:
    return [value for value in values if value is not None and is_float(value)]


def is_constant(value: ir.Value) -> bool:
    node = value.producer()
    return node.op_type == "Constant" if node else value.const_value is not None


def carries(node: ir.Node) -> bool:
    """Whether the node hands floating values on unchanged."""
    combines = node.attributes.get_string("reduction", "none") != "none"
    return node.op_type in _CARRYING and not combines and bool(floats(node.outputs))


def reads_any_dtype(node: ir.Node, place: int) -> bool:
    return node.op_type in _SIZING or (node.op_type in CASTS and place == 0)


def takes(node: ir.Node, side: str, place: int, dtype: DataType, opsets: Mapping[str, int]) -> bool:
    """Whether one of the node's `inputs` or `outputs` may have `dtype`. Other domains are trusted."""
    allowed = _allowed(node.op_type, node.domain, opsets.get(node.domain, 1), side)
    return not allowed or f"tensor({dtype.name.lower()})" in allowed[min(place, len(allowed) - 1)]


@functools.cache
def _allowed(op_type: str, domain: str, opset: int, side: str) -> list[set[str]]:
    if not onnx.defs.has(op_type, opset, domain):
        return []
    return [set(value.types) for value in getattr(onnx.defs.get_schema(op_type, opset, domain), side)]


def can_compute_in(node: ir.Node, dtype: DataType, opsets: Mapping[str, int]) -> bool:
    """Branches, loops and sequences keep their dtypes at their edges, and quantised products their scales."""
    values = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]
    has_bodies = any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
    if has_bodies or node.op_type in ("Constant", *_SIZING) or not floats(values):
        return False
    if any(value.type is not None and not isinstance(value.type, ir.TensorType) for value in values):
        return False
    if node.domain and any(value.dtype in (DataType.INT8, DataType.UINT8) for value in values):
        return False
    sides = {"inputs": node.inputs, "outputs": node.outputs}
    firsts = {
        side: next((at for at, value in enumerate(held) if is_float(value)), None)
        for side, held in sides.items()
    }
    return all(place is None or takes(node, side, place, dtype, opsets) for side, place in firsts.items())


def only_for_indices(model: ir.Model) -> set[ir.Node]:
    """The nodes whose floats come from integers and end in integers or in scales, as T5's buckets do.

    Their rounding is part of the model's meaning, so a conversion leaves them alone.
    """
    nodes, data = list(model.graph.all_nodes()), set[ir.Node]()

    def is_data(value: ir.Value) -> bool:
        if is_constant(value):
            return getattr(ir.convenience.get_const_tensor(value), "size", 0) > _SMALL
        return value.producer() is None or value.producer() in data

    for node in nodes:
        if any(map(is_data, floats(node.inputs))) or node.op_type in ("If", "Loop", "Scan"):
            data.add(node)
    found: set[ir.Node] = set()
    for node in reversed(nodes):
        results = floats(node.outputs)
        if node not in data and not any(result.is_graph_output() for result in results):
            uses = (use for result in results for use in result.uses())
            if all(
                user in found or not takes(user, "inputs", place, DataType.FLOAT16, model.opset_imports)
                for user, place in uses
            ):
                found.add(node)
    return found


def _looks_up_large_table(node: ir.Node) -> bool:
    table = node.inputs[0] if node.op_type == "Gather" else None
    tensor = ir.convenience.get_const_tensor(table) if table and is_constant(table) else None
    return tensor is not None and tensor.size > LARGE_TABLE


def carried_between(model: ir.Model, kept: Collection[ir.Node], wide: Collection[ir.Node]) -> set[ir.Node]:
    """The casts and moves through which a kept node's values come from, or go to, somewhere that is wide."""
    nodes = [node for node in model.graph.all_nodes() if carries(node)]

    def makers(node: ir.Node) -> Iterator[ir.Node | None]:
        """None for an input, a weight or an integer."""
        yield from (None if is_constant(value) else value.producer() for value in floats(node.inputs))
        yield from [] if floats(node.inputs) else [None]

    def readers(node: ir.Node) -> set[ir.Node]:
        return {
            use.node
            for value in floats(node.outputs)
            for use in value.uses()
            if use.node.op_type not in _SIZING
        }

    after_kept, after_wide, before_kept, before_wide = (
        set(collection) for collection in (kept, wide, kept, wide)
    )
    for node in nodes:
        after_kept.update(([node]) if (any(maker in after_kept for maker in makers(node))) else [])
        if not _looks_up_large_table(node):
            after_wide.update(
                ([node]) if (any(maker is None or maker in after_wide for maker in makers(node))) else []
            )
    for node in reversed(nodes):
        before_kept.update(([node]) if (not before_kept.isdisjoint(readers(node))) else [])
        leaves = any(output.is_graph_output() for output in node.outputs)
        before_wide.update(([node]) if (leaves or not before_wide.isdisjoint(readers(node))) else [])
    return (after_kept & (before_kept | before_wide)) | (after_wide & before_kept)
