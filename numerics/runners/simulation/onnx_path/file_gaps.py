"""The nodes of an ONNX file that TensorRT refuses."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from numerics.model.program.nodes import origin_of
from numerics.model.program.program import Program
from numerics.onnx.cut import Traced, edges_of, traced_of
from numerics.runners.simulation.onnx_path import operators as ops

_COORDINATES = ("half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn", "asymmetric", "align_corners")
_REDUCTIONS = tuple(op for op in ops.SUPPORTED if op.startswith("Reduce"))


def lacked_in_file(program: Program, shapes: Mapping[str, Sequence[int]]) -> Iterator[tuple[str, str]]:
    """What the parser lacks, and for which node. It reads nodes that the program holds as constants too.

    `shapes` are those that a run showed, since a file need not declare any.
    """
    file = traced_of(program)
    is_whole = edges_of(program.graph) == file.edges
    own, graph = {origin_of(node).outer for node in program.nodes[:-1]}, file.model.ir.graph
    fed = {value: {value} for value in file.model.inputs.values()}
    for value in fed if is_whole else ():
        if (dtype := _dtype(value)) and dtype not in ops.DTYPES and not value.uses():
            yield dtype.lower(), f"input {value.name}"
    for node in graph:
        if node.op_type not in ("Shape", "Size"):
            sources = set[ir.Value]().union(*(fed.get(value, ()) for value in node.inputs))
            fed |= dict.fromkeys(node.outputs, sources)
        if is_whole or node.name in own:
            for inner in _with_bodies(node):
                if lacked := _Node(inner, file, fed, shapes).lacked():
                    yield lacked, f"node {inner.name}"


def _with_bodies(node: ir.Node) -> Iterator[ir.Node]:
    yield node
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield from attribute.value.all_nodes()


def _dtype(value: ir.Value | None) -> str | None:
    return value.dtype.name if value is not None and value.dtype else None


class _Node:
    """A node, with what a run of its file showed."""

    def __init__(
        self,
        node: ir.Node,
        file: Traced,
        fed: Mapping[ir.Value, set[ir.Value]],
        shapes: Mapping[str, Sequence[int]],
    ) -> None:
        self._node, self._file, self._fed, self._shapes = node, file, fed, shapes
        self.dtype = _dtype(self.input(1 if node.op_type == "Where" else 0))
        self.outputs = sum(bool(value.name) for value in node.outputs)

    def input(self, place: int) -> ir.Value | None:
        return self._node.inputs[place] if place < len(self._node.inputs) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        return self._node.attributes[name].value if name in self._node.attributes else default

    def rank(self, place: int) -> int | None:
        return None if (shape := self._shape(self.input(place))) is None else len(shape)

    def _shape(self, value: ir.Value | None) -> Sequence[Any] | None:
        if value is None:
            return None
        return self._shapes.get(str(value.name), None if value.shape is None else list(value.shape))

    def sizes(self, place: int | None) -> Sequence[int]:
        """Those of an input, or for None of the result. There are none unless all are known."""
        shape = self._shape(self._node.outputs[0] if place is None else self.input(place)) or ()
        return shape if all(isinstance(size, int) for size in shape) else ()

    def values(self, place: int) -> list[float]:
        """Those of a constant, or of a size. None are known of any other input."""
        if (value := self.input(place)) is None:
            return []
        if (constant := ir.convenience.get_const_tensor(value)) is not None:
            return list(constant.numpy().astype(float).flat)
        known = self._file.known.get(str(value.name))
        return [] if known is None else known.double().flatten().tolist()

    def carried(self) -> Iterator[tuple[Sequence[Any], Sequence[Any]]]:
        """The shapes of each state of a Loop or a Scan, before and after it."""
        inputs, scanned = list(self._node.inputs), self.attribute("num_scan_inputs")
        for pair in zip(inputs[:-scanned] if scanned else inputs[2:], self._node.outputs, strict=False):
            before, after = map(self._shape, pair)
            if before is not None and after is not None:
                yield before, after

    def sources(self, place: int) -> set[ir.Value]:
        """The graph's inputs on whose values this input depends."""
        return self._fed.get(self.input(place), set())

    def made_by(self, place: int) -> str | None:
        return source.op_type if (value := self.input(place)) and (source := value.producer()) else None

    def lacked(self) -> str | None:
        node, op = self._node, self._node.op_type
        if op.startswith("TRT_"):
            return None
        if "Sequence" in op and op not in ops.SUPPORTED:
            return "sequences"
        if op not in (ops.SUPPORTED if node.domain in ("", "ai.onnx") else ops.ALSO_MICROSOFTS):
            return f"{node.domain}::{op}".removeprefix("::")
        if any(len(self._shape(value) or ()) > ops.LARGEST_RANK for value in (*node.inputs, *node.outputs)):
            return f"tensors of more than {ops.LARGEST_RANK} dimensions"
        if lacked := self._lacked_dtype():
            return lacked
        if any(map(self.sources, ops.FIXED_INPUTS.get(op, ()))):
            return f"{op} with an input that is no constant"
        return next((f"{op} with {what}" for names, what, has in _LIMITS if op in names and has(self)), None)

    def _lacked_dtype(self) -> str | None:
        node, op, dtype = self._node, self._node.op_type, self.dtype
        used = {name for value in (*node.inputs, *node.outputs) if (name := _dtype(value))}
        if strange := used - ops.DTYPES:
            return min(strange).lower()
        is_inner = any(_dtype(value) == "UINT8" and value.uses() for value in node.outputs)
        if is_inner and op not in ("Constant", *ops.QUANTISERS):
            return "uint8 inside a network"
        if op in ops.QUANTISERS:
            is_fed = dtype == "UINT8" and self.sources(0) and self.made_by(0) != "QuantizeLinear"
            return f"{op} on {str(dtype).lower()}" if is_fed or dtype == "INT32" else None
        if used & ops.QUANTISED and (op in ("Cast", "CastLike") or op in ops.ON_FLOATS | ops.ON_NUMBERS):
            return f"{op} on {min(used & ops.QUANTISED).lower()}"
        is_refused = (
            (op in ops.ON_FLOATS and dtype not in ops.FLOATS)
            or (dtype == "BOOL" and op in ops.ON_NUMBERS)
            or (dtype == "UINT8" and op not in ops.ON_UINT8_TOO)
            or (dtype == "INT8" and op in ops.NOT_ON_INT8)
            or (dtype, op) == ("INT32", "Relu")
        )
        held = {
            _dtype(value)
            for value in node.inputs
            if value and ir.convenience.get_const_tensor(value) is not None
        }
        if "INT8" in held and op not in ops.ON_INT8_CONSTANTS:
            return "int8 constants that are not dequantised"
        is_refused |= op == "Equal" and "UINT8" in held
        return f"{op} on {dtype.lower()}" if dtype and is_refused else None


def _is_half(node: _Node) -> bool:
    return node.dtype in ("FLOAT16", "BFLOAT16")


def _has_dilation(node: _Node) -> bool:
    return max(node.attribute("dilations", ()), default=1) > 1


def _is_odd_packed(node: _Node) -> bool:
    sizes = list(value.shape or ()) if (value := node.input(0)) else []
    return node.dtype in ("INT4", "FLOAT4E2M1") and all(
        isinstance(size, int) and size % 2 for size in sizes or [0]
    )


def _counts_from_floats(node: _Node) -> bool:
    return any(_dtype(value) in ops.FLOATS for value in node.sources(0))


def _reshapes_its_state(node: _Node) -> bool:
    return any(len(before) != len(after) or _sizes_differ(before, after) for before, after in node.carried())


def _branches_in_rank(node: _Node) -> bool:
    """The builder keeps only one branch where it can work out the condition."""
    pairs = zip(node.attribute("then_branch").outputs, node.attribute("else_branch").outputs, strict=True)
    shapes = [(a.shape, b.shape) for a, b in pairs if a.shape is not None and b.shape is not None]
    return bool(node.sources(0)) and any(len(first) != len(second) for first, second in shapes)


def _has_large_window(node: _Node) -> bool:
    window = node.attribute("kernel_shape") or node.sizes(1)[2:]
    return len(window) < 3 and math.prod(window) > ops.LARGEST_WINDOW


def _is_unusual_lrn(node: _Node) -> bool:
    is_usual = node.attribute("size") in range(1, 16, 2) and node.attribute("beta", 0.75) > 0.0099
    return not is_usual or node.attribute("bias", 1) < 0.99e-5 or (node.rank(0) or 4) < 4


def _resizes_outer_axes(node: _Node) -> bool:
    if node.attribute("mode") == "cubic":
        return not node.attribute("axes") and any(scale != 1 for scale in node.values(2)[:-2])
    pairs = zip(node.sizes(0)[:-3], node.sizes(None), strict=False)
    return node.attribute("mode") == "linear" and any(before != after for before, after in pairs)


def _differs_by_direction(node: _Node) -> bool:
    names = list(node.attribute("activations", ()))
    half = len(names) // 2
    return node.attribute("direction") == "bidirectional" and names[:half] != names[half:]


_LIMITS: list[tuple[tuple[str, ...], str, Callable[[_Node], Any]]] = [
    (("Attention",), "a cache or more outputs", lambda node: node.outputs > 1 or node.input(4)),
    (("Attention",), "a softcap", lambda node: node.attribute("softcap")),
    (("Attention",), "softmax_precision", lambda node: node.attribute("softmax_precision")),
    (("Attention",), "both a mask and is_causal", lambda node: node.attribute("is_causal") and node.input(3)),
    (("Attention",), "keys and values of two shapes", lambda node: _differ(node.input(1), node.input(2))),
    (("Attention",), "both a mask and padding", lambda node: node.input(3) and node.input(6)),
    (("AveragePool", "LpPool", "MaxPool"), "a dilation", _has_dilation),
    (
        ("AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool"),
        f"a window of more than {ops.LARGEST_WINDOW} elements",
        _has_large_window,
    ),
    (("BatchNormalization",), "training_mode", lambda node: node.attribute("training_mode")),
    (("Celu", "MeanVarianceNormalization", "Range"), "16-bit floats", _is_half),
    (("DequantizeLinear",), "an odd number of 4-bit values", _is_odd_packed),
    (("Dropout",), "training_mode", lambda node: any(node.values(2))),
    (("Einsum",), "capital letters", lambda node: any(map(str.isupper, node.attribute("equation")))),
    (("GRU", "LSTM", "RNN"), "other activations in reverse", _differs_by_direction),
    (("Gemm",), "an input that is no matrix", lambda node: node.rank(0) not in (None, 2)),
    (("Hardmax",), "one dimension", lambda node: node.rank(0) == 1),
    (("If",), "branches whose results differ in rank", _branches_in_rank),
    (("LRN",), "this size, beta, bias or rank", _is_unusual_lrn),
    (("LSTM",), "input_forget", lambda node: node.attribute("input_forget")),
    (("LayerNormalization",), "its statistics as outputs", lambda node: node.outputs > 1),
    (("Loop",), "a count that depends on a float input", _counts_from_floats),
    (("Loop", "Scan"), "a state that changes its shape", _reshapes_its_state),
    (("LpPool",), "p above 2", lambda node: node.attribute("p", 2) > 2),
    (("MatMul",), "a vector before a batch", lambda node: node.rank(0) == 1 and (node.rank(1) or 0) > 2),
    (("MaxPool",), "indices", lambda node: node.outputs > 1),
    (("Mod",), "fmod=0 on floats", lambda node: node.dtype in ops.FLOATS and not node.attribute("fmod")),
    (tuple(ops.QUANTISERS), "a zero point that is not 0", lambda node: any(node.values(2))),
    (
        tuple(ops.QUANTISERS),
        "a zero point that is no constant",
        lambda node: node.sources(2) and _dtype(node.input(2)) != "FLOAT8E4M3FN",
    ),
    (
        ("Range",),
        "a float input of the graph",
        lambda n: n.dtype in ops.FLOATS and any(n.input(at) in n.sources(at) for at in range(3)),
    ),
    (_REDUCTIONS, "axes from a Range", lambda node: node.made_by(1) == "Range"),
    (_REDUCTIONS, "a scalar", lambda node: node.rank(0) == 0 and not node.attribute("noop_with_empty_axes")),
    (("Resize",), "interpolation along an outer axis", _resizes_outer_axes),
    (("Resize",), "antialias", lambda node: node.attribute("antialias")),
    (
        ("Resize",),
        "keep_aspect_ratio_policy",
        lambda node: node.attribute("keep_aspect_ratio_policy", "stretch") != "stretch",
    ),
    (
        ("Resize",),
        "this coordinate_transformation_mode",
        lambda node: node.attribute("coordinate_transformation_mode", "half_pixel") not in _COORDINATES,
    ),
    (("ScatterElements",), "a mean", lambda node: node.attribute("reduction") == "mean"),
    (("ScatterND",), "a reduction", lambda node: node.attribute("reduction", "none") != "none"),
    (
        ("Slice",),
        "no axes and too few starts",
        lambda node: not node.input(3) and 0 < len(node.values(1)) < (node.rank(0) or 0),
    ),
    (("TensorScatter",), "a circular mode", lambda node: node.attribute("mode", "linear") != "linear"),
    (("TensorScatter",), "a cache that is not 4-D", lambda node: node.rank(0) not in (None, 4)),
    (
        ("TopK",),
        f"K above {ops.LARGEST_K}",
        lambda n: max([n.attribute("k", 0), *n.values(1)]) > ops.LARGEST_K,
    ),
]


def _differ(first: ir.Value | None, second: ir.Value | None) -> bool:
    """Whether the two have sizes that are known to differ."""
    return _sizes_differ(*(list(value.shape or ()) if value else [] for value in (first, second)))


def _sizes_differ(*shapes: Sequence[Any]) -> bool:
    return any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(*shapes, strict=False))
