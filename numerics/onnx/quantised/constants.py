"""The values of a graph that no input changes."""

import onnx_ir as ir
import torch
from torch import Tensor

from numerics.onnx.ops.dtypes import ONNX_DTYPES
from numerics.onnx.ops.evaluate import Evaluator
from numerics.onnx.ops.registry import fixed_tensor

QUANTISER, DYNAMIC, DEQUANTISER = "QuantizeLinear", "DynamicQuantizeLinear", "DequantizeLinear"
TENSORRT_FORMATS = {
    "TRT_FP8": "float8_e4m3fn",
    "TRT_MXFP8": "float8_e4m3fn",
    "TRT_INT4": "int4",
    "TRT_FP4": "float4_e2m1fn",
}
"""By how the name of the op starts."""
QUANTISERS = (
    QUANTISER,
    DYNAMIC,
    *(f"{start}{end}" for start in TENSORRT_FORMATS for end in (QUANTISER, "DynamicQuantize")),
)
DEQUANTISERS = (DEQUANTISER, *(f"{start}{DEQUANTISER}" for start in TENSORRT_FORMATS))
ROUNDED = "numerics.rounded"
"""In the `meta` of a float weight that holds dequantised values."""
VIEWS = ("Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten")
_FOLDED = frozenset({*QUANTISERS, *DEQUANTISERS, *VIEWS, "Cast", "Mul", "Div"})


class Constants:
    """Computes such values when they are first asked for."""

    def __init__(self, model: ir.Model) -> None:
        self.evaluator, self._model = Evaluator(model), model

    def __contains__(self, value: ir.Value | None) -> bool:
        if value is None or fixed_tensor(value) is not None:
            return True
        node = value.producer()
        return node is not None and node.op_type in _FOLDED and all(item in self for item in node.inputs)

    def __getitem__(self, value: ir.Value) -> Tensor:
        if (node := value.producer()) is None or node.op_type == "Constant":
            return self.evaluator.constant(value)
        result: Tensor = self.evaluator.node(node, self.inputs_of(node))[value.index() or 0]
        return result

    def inputs_of(self, node: ir.Node) -> list[Tensor | None]:
        return [None if value is None else self[value] for value in node.inputs]

    def is_rounded(self, value: ir.Value | None) -> bool:
        """Whether it is a constant that comes from quantised values."""
        if value is None or value not in self:
            return False
        node = value.producer()
        if node is None or not node.inputs:
            return bool(value.meta.get(ROUNDED))
        return node.op_type in DEQUANTISERS or (
            node.op_type not in QUANTISERS and any(map(self.is_rounded, node.inputs))
        )

    def add(self, name: str, tensor: Tensor) -> ir.Value:
        graph, tensor = self._model.graph, tensor.detach().contiguous()
        while name in graph.initializers:
            name += "_"
        bits = tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor
        held = ir.Tensor(bits.numpy(), ONNX_DTYPES[tensor.dtype], name=name)
        value = ir.Value(name=name, type=ir.TensorType(held.dtype), shape=held.shape, const_value=held)
        graph.register_initializer(value)
        return value
