"""Computing a quantised graph from each quantiser to the next, with the choices that a sound runtime has."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from numerics._support.formats.rounding import round_to
from numerics.model.quantised.saturation import TIE
from numerics.onnx.ops.evaluate import Evaluator
from numerics.onnx.ops.quantize import spread_over
from numerics.onnx.quantised.constants import (
    DEQUANTISERS,
    DYNAMIC,
    QUANTISER,
    QUANTISERS,
)
from numerics.onnx.quantised.graph import QuantisedGraph, quantiser_of
from numerics.onnx.quantised.runtime import Feeds
from numerics.onnx.quantised.spelling import SPELLED

_BLOCK = 128
_SOFTMAX = 1 / 512
"""An integer softmax cuts the reciprocal of its scale to a whole number, such as 254 for 255."""
SHOWN = "_numerics_shown"
PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Attention")
Seen = tuple[Tensor, Tensor, Tensor | None]
"""A value before its rounding and after, and its step. An output has no rounding and no step."""


class QuantisedWalk(Evaluator):
    """Evaluates the spelled-out graph, and may go on from a runtime's own roundings."""

    def __init__(self, graph: QuantisedGraph, tf32: bool) -> None:
        super().__init__(graph.spelled)
        self._of, self._tf32 = graph, tf32
        self._weights: dict[ir.Node, Sequence[Any]] = {}
        self._forced: Mapping[str, Tensor] = {}
        self._seen: dict[str, Seen] = {}
        self._steps: dict[ir.Value, Tensor] = {}
        self._is_wide, self._nudge = False, 0

    def values(
        self, feeds: Feeds, forced: Mapping[str, Tensor], is_wide: bool = False, nudge: int = 0
    ) -> dict[str, Seen]:
        """The outputs, and each quantiser that is `forced` to go on with the runtime's result.

        A `nudge` makes each choice that a sound runtime has, up or down.
        """
        self._forced, self._seen, self._is_wide, self._nudge = forced, {}, is_wide, nudge
        outputs = {
            name: (tensor, tensor, None)
            for name, tensor in self.run(feeds).items()
            if isinstance(tensor, Tensor)
        }
        return {**self._seen, **outputs}

    def node(self, node: ir.Node, inputs: list[Any]) -> Sequence[Any]:
        if node.op_type in (*QUANTISERS, *DEQUANTISERS) and node.outputs[0] in self._of.constants:
            return self._weight(node, inputs)
        if self._is_wide:
            inputs = [value.double() if _is_float(value) else value for value in inputs]
        if node.op_type in QUANTISERS:
            return self._quantised(node, inputs)
        if node.op_type in DEQUANTISERS and node.inputs[0]:
            self._steps[node.outputs[0]] = inputs[1]
            if (theirs := self._forced.get(f"{node.inputs[0].name}{SHOWN}")) is not None:
                return [theirs.to(super().node(node, inputs)[0].dtype)]
        elif self._nudge and node.op_type in PRODUCTS and self._of.constants.is_rounded(node.inputs[1]):
            inputs = self._as_a_kernel_may(node, inputs)
        elif self._nudge and node.meta.get(SPELLED) == "DynamicQuantizeLSTM":
            return self._with_rounded_state(node, inputs)
        elif self._nudge and node.op_type == "Softmax" and quantiser_of(node.inputs[0]):
            return [super().node(node, inputs)[0] * (1 + self._nudge * _SOFTMAX)]
        if self._nudge and self._tf32 and node.op_type in PRODUCTS:
            inputs[:2] = (round_to(value, "tf32") for value in inputs[:2])
        return super().node(node, inputs)

    def _weight(self, node: ir.Node, inputs: list[Any]) -> Sequence[Any]:
        """A 16-bit scale divides in its own dtype by the schema, and in float32 in ONNX Runtime."""
        if self._is_wide and any(_is_float(value) and value.itemsize == 2 for value in inputs[1:2]):
            return super().node(node, [value.float() if _is_float(value) else value for value in inputs])
        self._weights[node] = self._weights.get(node) or super().node(node, inputs)
        return self._weights[node]

    def _quantised(self, node: ir.Node, inputs: list[Any]) -> Sequence[Any]:
        (x, *grid), name = inputs, f"{node.outputs[0].name}{SHOWN}"
        if node.op_type not in (QUANTISER, DYNAMIC):  # No runtime is asked for these.
            return super().node(node, [x * (1 + self._nudge * TIE / 8), *grid])
        whole, *own = results = super().node(node, inputs)
        theirs = self._forced.get(name)
        if theirs is None and not self._nudge:
            return results
        layout = node.attributes.get_int("axis", 1), node.attributes.get_int("block_size", 0)
        step, zero = (
            None if value is None else spread_over(value.to(x.dtype), x, *layout)
            for value in [*(grid or own), None][:2]
        )
        assert step is not None
        if theirs is not None:
            self._seen[name] = x, (whole.to(x.dtype) - (0 if zero is None else zero)) * step, step
        moved = x + self._nudge * TIE * step if theirs is None else theirs.to(x.dtype)
        if theirs is not None and theirs.shape != x.shape:
            return results
        if own and zero is not None:
            return [((moved / step).round() + zero).clamp(0, 255).to(whole.dtype), *own]
        return super().node(node, [moved, *grid])

    def _with_rounded_state(self, node: ir.Node, inputs: list[Any]) -> Sequence[Any]:
        """As the kernel that it stands for does."""
        node.attributes.add(flag := ir.AttrInt64("rounds_state", 1))
        try:
            return super().node(node, inputs)
        finally:
            del node.attributes[flag.name]

    def _as_a_kernel_may(self, node: ir.Node, inputs: list[Any]) -> list[Any]:
        """It may round a float bias to a step of its sum, and a float input to int8 in blocks."""
        x, weight, *rest = inputs
        if node.inputs[0] and quantiser_of(node.inputs[0]):
            if rest and rest[0] is not None:
                rest[0] = (
                    rest[0]
                    + self._nudge * self._steps[node.inputs[0]].float().max() * weight.abs().max() / 254
                )
        elif node.op_type in ("MatMul", "Gemm") and x.numel():
            blocks = x.split(_BLOCK, -1)
            steps = [
                (block.abs().amax(-1, True) / 127).clamp(min=torch.finfo(x.dtype).tiny) for block in blocks
            ]
            x = torch.cat(
                [(block / step).round() * step for block, step in zip(blocks, steps, strict=True)], -1
            )
        return [x, weight, *rest]


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.itemsize > 1
