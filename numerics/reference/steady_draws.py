"""Draws that stay close to each other, and so can share most of the work on a large op."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from numerics._support.errors import call_op
from numerics._support.formats.floats import FORMATS, HALVES, name_of
from numerics._support.tensors import is_inexact, map_tensors, tensors_in
from numerics._support.torch_internals import Args, Kwargs, OpOverload
from numerics.model.program.nodes import info
from numerics.model.program.program import Program
from numerics.policy.lookup import Policy
from numerics.policy.ops import PRODUCTS
from numerics.reference.baseline import Draw
from numerics.reference.blocks import cut_of
from numerics.reference.exact_op import ExactOp

_LARGE = 1 << 18
_BUDGET = 1 << 27
"""The bytes of deviations that are kept. Those of later ops are worked out in each draw."""
_CLASSES = PRODUCTS | {"pointwise", "norm", "softmax"}
_SMALLEST = 2.0**-30
"""Where the largest result lies between this and its inverse, float32 has the range for the errors."""
_EXPONENT_BITS = 0x7F80_0000


class SteadyDraw(Draw):
    """A draw with the usual amount of noise and the truth's decisions.

    How much an op errs hardly differs between such draws, so the first one's figure serves them all. And
    beside a 16-bit rounding, a product in float32 is as good as exact.
    """

    def __init__(
        self, program: Program, policy: Policy, backend: str | None, seed: int, deviations: dict[int, Tensor]
    ) -> None:
        """`deviations` is shared by the draws, and holds each large op's by its turn."""
        super().__init__(program, policy, backend, seed)
        self._deviations, self._turn = deviations, 0

    def result(self, exact_op: ExactOp) -> Any:
        if (dtype := _large_op(exact_op)) is None:
            return super().result(exact_op)
        self._turn += 1
        form, rough = FORMATS[name_of(dtype)], exact_op
        if exact_op.tolerance.op_class in PRODUCTS:
            rough = _InFloat32(exact_op.node, exact_op.args, exact_op.kwargs, exact_op.tolerance)
        exact = rough.value.float() if form.name in HALVES else exact_op.value
        value = exact.float()
        if not (value.numel() and _SMALLEST < max(map(abs, value.aminmax())) < 1 / _SMALLEST):
            return super().result(exact_op)
        powers = (value.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
        # A result that needs no rounding gets none.
        powers.clamp_(min=form.smallest_normal).masked_fill_(value.to(dtype) == exact, 0)
        noise = torch.empty(value.shape, dtype=torch.float32)
        noise.uniform_(-form.roundoff, form.roundoff, generator=self._generator)
        error = powers.mul_(noise)
        deviation = self._deviation(rough, dtype, value.shape)
        return exact + error.addcmul_(noise.normal_(generator=self._generator), deviation.float())

    def _deviation(self, exact_op: ExactOp, dtype: torch.dtype, shape: torch.Size) -> Tensor:
        deviation = self._deviations.get(self._turn)
        if deviation is None or deviation.shape != shape:
            deviation = torch.as_tensor(exact_op.deviation(0, dtype)).bfloat16()
            deviation = deviation.nan_to_num(0, 0, 0).expand(shape)
            if deviation.nbytes + sum(kept.nbytes for kept in self._deviations.values()) <= _BUDGET:
                self._deviations[self._turn] = deviation
        return deviation


def _large_op(exact_op: ExactOp) -> torch.dtype | None:
    """The dtype of a large op that has one result, and 16 or 32 bits throughout."""
    tolerance, details, op = exact_op.tolerance, info(exact_op.node), exact_op.node.target
    if tolerance.kind != "derived" or tolerance.op_class not in _CLASSES or details.several:
        return None
    if not isinstance(op, OpOverload) or op.namespace != "aten" or "batch_norm" in str(op):
        return None
    floats = list(filter(is_inexact, tensors_in((exact_op.args, exact_op.kwargs))))
    if tolerance.accumulate.value == "float64" or not any(tensor.numel() >= _LARGE for tensor in floats):
        return None
    dtype, *others = {*details.dtypes, *(tensor.dtype for tensor in floats)}
    return dtype if not others and name_of(dtype) in (*HALVES, "float32") else None


class _InFloat32(ExactOp):
    """A product in float32, which is enough for the size of its error."""

    @cached_property
    def value(self) -> Any:
        op = self.node.target
        assert isinstance(op, OpOverload)
        if cut := cut_of(op, self.args, self.kwargs):
            calls = cut.calls(op, self.args, self.kwargs, self._lift)
            return cut.joined(call_op(op, *self._lifted(op, *call)) for call in calls)
        return call_op(op, *self._lifted(op, self.args, self.kwargs))

    @cached_property
    def results(self) -> tuple[Any, ...]:
        return (self.value,)

    def _lift(self, tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.is_floating_point() else tensor

    def _lifted(self, op: OpOverload, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        return map_tensors(self._lift, (args, kwargs))
