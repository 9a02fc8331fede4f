"""What a sound quantiser would make of a float program, where the real one's steps cannot be seen."""

import random
from typing import Any

from torch import Tensor, fx

from numerics._support.tensors import map_tensors
from numerics._support.torch_internals import Args, Kwargs, OpOverload
from numerics.model.program.program import Program, fed_by_inputs
from numerics.policy.lookup import Policy
from numerics.policy.ops import PRODUCTS, families, family, op_class
from numerics.reference.baseline import Baseline
from numerics.reference.scales import without_fill

_LEVELS = {"int8": 255, "int4": 15}
_FLOAT_BITS = {
    "float8_e4m3fn": (3, 14),
    "float8_e4m3fnuz": (3, 14),
    "float8_e5m2": (2, 29),
    "float8_e5m2fnuz": (2, 29),
    "float4_e2m1fn": (1, 2),
}
"""The bits of the fraction, and the powers of two from the smallest normal number to the largest."""
_FOR_WEIGHTS_ONLY = ("int4", "float4_e2m1fn")
_WEIGHTED = families("embedding embedding_bag _embedding_bag lstm gru rnn_tanh rnn_relu lstm_cell gru_cell")


class QuantisedRun(Baseline):
    """Quantises the inputs and outputs, and the operands and result of each product, with a scale a tensor.

    That is the coarsest usual scheme, so finer ones err less.
    """

    def __init__(
        self,
        program: Program,
        policy: Policy,
        backend: str | None,
        format: str,
        seed: int | None = None,
        gain: float = 1,
    ) -> None:
        """With a `seed`, each grid differs at random. Steps are `gain` times as wide.

        A `gain` below 1 stands for too short a range: values are then clipped to it, and not rounded.
        """
        super().__init__(program, policy, backend)
        self._weights, self._values = format, "int8" if format in _FOR_WEIGHTS_ONLY else format
        self._random, self._gain = None if seed is None else random.Random(seed), gain
        self._edges = {*program.placeholders, *program.outputs}
        self._fed = program.derived(fed_by_inputs)

    def op(self, node: fx.Node, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        if op_class(str(op)) not in PRODUCTS and family(str(op)) not in _WEIGHTED:
            return super().op(node, op, args, kwargs)
        rounded = [
            self._rounded(value, source in self._fed)
            if isinstance(source, fx.Node)
            else map_tensors(self._weight, value)
            for source, value in zip(node.args, args, strict=True)
        ]
        return map_tensors(self._rounded, super().op(node, op, tuple(rounded), kwargs))

    def seen(self, node: fx.Node, value: Any) -> Any:
        return self._rounded(value) if node in self._edges else super().seen(node, value)

    def _weight(self, value: Tensor) -> Tensor:
        return self._rounded(value, is_activation=False)

    def _rounded(self, value: Any, is_activation: bool = True) -> Any:
        if not (isinstance(value, Tensor) and value.is_floating_point() and value.numel()):
            return value
        if not is_activation and value.ndim < 2:  # A bias is kept in 32 bits.
            return value
        live = value.isfinite() & (True if (unfilled := without_fill(value)) is None else unfilled)
        data = value.float().where(live, 0)
        low, high = map(float, data.aminmax())
        if not (top := max(-low, high)):
            return value
        if self._gain < 1:
            return data.clamp(-self._gain * top, self._gain * top).to(value.dtype).where(live, value)
        name = self._values if is_activation else self._weights
        if name in _LEVELS:
            width = max(high, 0) - min(low, 0) if is_activation else 2 * top
            step: Tensor | float = width / _LEVELS[name]
        else:
            bits, span = _FLOAT_BITS[name]
            step = top * 2 ** ((data.abs() / top).log2().floor().clamp(min=-span) - bits)
        draw = self._random.random() if self._random else 0.0
        # Zero is on a real quantiser's grid. A much wider one is shifted too, or its draws would err alike.
        step, shift = self._gain * (1 + draw / 8) * step, draw if self._gain > 1 else 0.0
        rounded = ((data / step + shift).round() - shift) * step
        return rounded.to(value.dtype).where(live & (data != 0), value)
