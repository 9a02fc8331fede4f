"""The baseline of a backend that the policy lets sum products in 16 bits, a block at a time.

Those sums are carried out, and not drawn. Like rows get like errors, which later layers add up, and a large
early term coarsens all that follows it. Independent noise shows neither.
"""

from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from numerics._support.errors import call_op
from numerics._support.products import blocked_matmul, convolve
from numerics._support.tensors import is_inexact, map_tensors, tensors_in
from numerics._support.torch_internals import Args, DispatchMode, Kwargs, decomposed, named_arguments
from numerics.model.program.nodes import info, site_of
from numerics.model.program.program import Program
from numerics.policy.lookup import Policy, Tolerance
from numerics.reference.baseline import Baseline
from numerics.reference.exact_op import ExactOp

aten = torch.ops.aten


def blocked_tolerance(program: Program, policy: Policy, backend: str | None) -> Tolerance | None:
    """That of the program's first op that may sum in this way."""
    tolerances = (policy.tolerance_at(site_of(node, backend)) for node in program.ops())
    return next((tolerance for tolerance in tolerances if tolerance.block > 1), None)


class BlockedBaseline(Baseline):
    """Rounds the total of each such product after every block. One that overflows stays exact."""

    def result(self, exact_op: ExactOp) -> Any:
        tolerance, node = exact_op.tolerance, exact_op.node
        dtypes = {tensor.dtype for tensor in tensors_in(exact_op.args) if is_inexact(tensor)}
        if tolerance.block == 1 or (info(node).several and tolerance.op_class != "composite"):
            return exact_op.value
        if dtypes != {accumulator := getattr(torch, str(tolerance.accumulate.value))}:
            return exact_op.value
        with sdpa_kernel(SDPBackend.MATH), _BlockedSums(accumulator, tolerance.block):
            value = call_op(node.target, exact_op.args, exact_op.kwargs)  # type: ignore[arg-type]
        exact = iter(tensors_in(exact_op.value))
        return map_tensors(lambda own: torch.where(own.isfinite(), own, next(exact)), value)


class _BlockedSums(DispatchMode):
    """Computes the matrix products and convolutions that an op is made of."""

    def __init__(self, accumulator: torch.dtype, block: int) -> None:
        super().__init__()
        self._matmul = partial(blocked_matmul, accumulator=accumulator, block=block)

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        if op in (aten.mm.default, aten.bmm.default):
            return self._matmul(*args)
        if op in (aten.addmm.default, aten.baddbmm.default) and kwargs.get("beta") != 0:
            return self._matmul(*args[1:]) * kwargs.get("alpha", 1) + args[0] * kwargs.get("beta", 1)
        if op is aten.convolution.default:
            given = named_arguments(op, args, kwargs)
            result, bias = convolve(args[0], args[1], given, self._matmul).contiguous(), given["bias"]
            return result if bias is None else result + bias.reshape(-1, *[1] * (result.ndim - 2))
        parts = decomposed(self, op, args, kwargs)
        return op(*args, **kwargs) if parts is NotImplemented else parts
