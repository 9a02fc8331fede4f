import re
from collections.abc import Iterator

from numerics._support.formats.quantised import INT16
from numerics.linting.registry import rule
from numerics.linting.scope import Hit, Scope, each_op_once
from numerics.linting.view import Node

_ON_INTEGERS = re.compile(
    r"\.(MatMulInteger\w*|DynamicQuantize(MatMul|LSTM)|QLinear(MatMul|Conv)|QGemm|QAttention)$"
)
_ON_FLOATS = ("onnx.MatMul", "onnx.Gemm", "onnx.Conv")
_ON_X86 = (None, "onnxruntime", "openvino")


@rule("saturating-product")
def saturating_product(scope: Scope) -> Iterator[Hit]:
    """An 8-bit product in an ONNX file whose sums can saturate on x86 without VNNI.

    It has int8 weights, of which two neighbours add up to more than 128. Q and DQ nodes around a float
    product count, since the runtime fuses them, and moves int8 activations to uint8. The rule holds with no
    backend, and for `onnxruntime` and `openvino`. Each op is reported once for a graph.

    **Why:** AVX2 adds each two products of uint8 and int8 in int16, and clamps the sum. So the same file is
    right on one machine and 10% off on another. [`compare`](quantisation.md#conformance) shows whether it
    happens on your data, but only on such a processor.

    **Instead:** quantise with `reduce_range=True` or to uint8 weights, or give ONNX Runtime the session entry
    `session.x64quantprecision=1`.

    **Allow it** where the model runs only on Arm, on GPUs, or on processors that have VNNI.
    """
    if scope.destination.backend not in _ON_X86 or scope.destination.is_tensorrt:
        return
    pairs = ((node, _largest_pair(scope, node)) for node in scope.nodes)
    yield from each_op_once(
        Hit(
            node,
            f"two products can add up to 255 x {pair} = {255 * pair:,}, which AVX2 clamps to int16.",
            "Quantise with reduce_range=True, or set session.x64quantprecision=1.",
        )
        for node, pair in pairs
        if 255 * pair > INT16
    )


def _largest_pair(scope: Scope, node: Node) -> int:
    if _ON_INTEGERS.search(node.op):
        held = (other for other in map(scope.root, node.inputs[1:4]) if len(other.shape or ()) > 1)
        weight, read = next(held, None), None
    elif node.op in _ON_FLOATS:
        x, weight = (_dequantised(scope.root(other)) for other in node.inputs[:2])
        weight, read = weight if x and x.dtype in ("int8", "uint8") else None, node.inputs[1]
    else:
        return 0
    if weight is None or weight.dtype != "int8" or not weight.shape:
        return 0
    if "Conv" in node.op and weight.shape[1] == 1 and node.options.get("group", 1) > 1:
        return 0  # A depthwise kernel widens its operands first.
    if weight.op.endswith(".QuantizeLinear"):
        floats, scale = (scope.root(other).span for other in weight.inputs[:2])
        return (
            2 * min(round(floats.largest / scale.largest), 127) if floats and scale and scale.largest else 0
        )
    by_column, by_row = weight.options.get("pairs", (0, 0))
    is_turned = bool(node.options.get("transB")) != bool(read and read.op == "onnx.Transpose")
    return int(by_row if is_turned or "Conv" in node.op else by_column)


def _dequantised(node: Node) -> Node | None:
    return node.inputs[0] if node.op.endswith(".DequantizeLinear") else None
