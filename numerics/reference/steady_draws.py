"""Draws that stay close to each other, and so can share most of the work on a large 16-bit op."""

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
        if (dtype := _large_half_op(exact_op)) is None:
            return super().result(exact_op)
        self._turn += 1
        value = _in_float32(exact_op) if exact_op.tolerance.op_class in PRODUCTS else exact_op.value.float()
        if not bool(value.sum().isfinite()):
            return super().result(exact_op)
        form = FORMATS[name_of(dtype)]
        powers = (value.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
        steps = powers.clamp_(min=form.smallest_normal).mul_(2 * form.roundoff)
        steps.masked_fill_(value.to(dtype) == value, 0)  # A result that needs no rounding gets none.
        noise = torch.empty(value.shape, dtype=torch.float32)
        value = value.addcmul(noise.uniform_(-0.5, 0.5, generator=self._generator), steps)
        deviation = self._deviation(exact_op, dtype, value.shape)
        return value.addcmul_(noise.normal_(generator=self._generator), deviation.float())

    def _deviation(self, exact_op: ExactOp, dtype: torch.dtype, shape: torch.Size) -> Tensor:
        deviation = self._deviations.get(self._turn)
        if deviation is None or deviation.shape != shape:
            deviation = torch.as_tensor(exact_op.deviation(0, dtype)).bfloat16()
            deviation = deviation.nan_to_num(0, 0, 0).expand(shape)
            if deviation.nbytes + sum(kept.nbytes for kept in self._deviations.values()) <= _BUDGET:
                self._deviations[self._turn] = deviation
        return deviation


def _large_half_op(exact_op: ExactOp) -> torch.dtype | None:
    """The dtype of a large op that has one result, and 16 bits throughout."""
    tolerance, details, op = exact_op.tolerance, info(exact_op.node), exact_op.node.target
    if tolerance.kind != "derived" or tolerance.op_class not in _CLASSES or details.several:
        return None
    if not isinstance(op, OpOverload) or op.namespace != "aten" or "batch_norm" in str(op):
        return None
    floats = list(filter(is_inexact, tensors_in((exact_op.args, exact_op.kwargs))))
    if tolerance.accumulate.value == "float64" or not any(tensor.numel() >= _LARGE for tensor in floats):
        return None
    dtype, *others = {*details.dtypes, *(tensor.dtype for tensor in floats)}
    return dtype if not others and name_of(dtype) in HALVES else None


def _in_float32(exact_op: ExactOp) -> Tensor:
    op = exact_op.node.target
    assert isinstance(op, OpOverload)

    def lift(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.is_floating_point() else tensor

    def computed(args: Args, kwargs: Kwargs) -> Any:
        return call_op(op, *map_tensors(lift, (args, kwargs)))

    if cut := cut_of(op, exact_op.args, exact_op.kwargs):
        return cut.joined(computed(*call) for call in cut.calls(op, exact_op.args, exact_op.kwargs, lift))
    return computed(exact_op.args, exact_op.kwargs)
