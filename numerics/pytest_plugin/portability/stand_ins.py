"""For an op with no model, a result that another sound library might give: does the test depend on which?"""

import re
from typing import Any

import torch
from torch import Tensor

from numerics._support.tensors import map_tensors, results_of, tensors_in
from numerics._support.torch_internals import Args, Kwargs, OpOverload, is_mutating
from numerics.policy.ops import op_class
from numerics.pytest_plugin.portability.marks import PLAIN
from numerics.pytest_plugin.portability.other_answers import other_answer
from numerics.runners.simulation.conditions import torch_flags

_WIDER = {
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
    torch.float64: torch.float64,
    torch.complex128: torch.complex128,
}
_CUDNN = re.compile("conv|rnn|lstm|gru")
_WITHOUT_PRODUCTS = ("pointwise", "range", "reduction", "scan", "interpolation", "spectral", "pooling")
_TIMES = 2
_SAME_ANSWER = 1e-3
"""Results further apart than this share of the largest are two answers, and not one with an error."""


def is_exact(op: OpOverload, args: Args, result: Any) -> bool:
    """Arithmetic on integers needs no model, even in a subclass or a sparse layout."""
    has_floats = any(
        tensor.is_floating_point() or tensor.is_complex() for tensor in tensors_in((args, result))
    )
    return op_class(str(op)) == "pointwise" and not has_floats


def can_stand_in(op: OpOverload, args: Args, kwargs: Kwargs) -> bool:
    """Only where the device's error is of the CPU's size: no 16-bit format, no TF32, and PyTorch's own op."""
    tensors = tensors_in((args, kwargs))
    return (
        op.namespace == "aten"
        and not is_mutating(op)
        and torch.Tag.nondeterministic_seeded not in op.tags
        and not _CUDNN.search(op.name())
        and all(
            type(tensor) in PLAIN and (tensor.dtype in _WIDER or not tensor.is_floating_point())
            for tensor in tensors
        )
        and (op_class(str(op)) in _WITHOUT_PRODUCTS or "matmul_tf32" not in torch_flags(torch.float32))
    )


def stand_in(op: OpOverload, args: Args, kwargs: Kwargs, result: Any, mirrored: bool) -> bool:
    """Give `result` twice its error, the other way. What is exact stays. False if that cannot be done."""
    outputs = [tensor for tensor in results_of(result) if isinstance(tensor, Tensor)]
    inexact = [output for output in outputs if output.is_floating_point() or output.is_complex()]
    if not inexact:
        return True
    if any(tensor.dtype not in _WIDER for tensor in inexact):
        return False
    try:
        wide = [
            tensor
            for tensor in results_of(_widened(op, args, kwargs, inexact[0]))
            if isinstance(tensor, Tensor)
        ]
        pairs = [(_values(own), _values(exact)) for own, exact in zip(outputs, wide, strict=True)]
        is_one_answer = all(_agree(own, exact) for own, exact in pairs)
        changed = [_off(own, exact) if is_one_answer else exact for own, exact in pairs]
        changed = other_answer(str(op), changed, mirrored, torch.finfo(inexact[0].dtype).eps)
        for (own, _), values in zip(pairs, changed, strict=True):
            if not torch.equal(own, values.to(own.dtype)):  # One that is exact may be a view of an argument.
                own.copy_(values)
    except (RuntimeError, ValueError):
        return False
    return True


def _widened(op: OpOverload, args: Args, kwargs: Kwargs, result: Tensor) -> Any:
    def cast(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return _WIDER.get(value, value)
        return map_tensors(lambda tensor: tensor.to(_WIDER.get(tensor.dtype, tensor.dtype)), value)

    if op_class(str(op)) == "range" and not tensors_in(args):
        kwargs = {**kwargs, "dtype": result.dtype}
    return op(*map(cast, args), **{key: cast(value) for key, value in kwargs.items()})


def _values(tensor: Tensor) -> Tensor:
    if tensor.layout == torch.strided:
        return tensor
    return tensor._values() if tensor.is_sparse else tensor.values()


def _agree(own: Tensor, exact: Tensor) -> bool:
    if own.shape != exact.shape:
        raise ValueError("the shape depends on the precision")
    if own.dtype not in _WIDER or not own.numel():
        return torch.equal(own, exact)
    finite = exact.isfinite()
    gap, size = (torch.where(finite, tensor, 0).abs().max() for tensor in (own - exact, exact))
    return bool(gap <= _SAME_ANSWER * size)


def _off(own: Tensor, exact: Tensor) -> Tensor:
    if own.dtype not in _WIDER:
        return own
    if own.dtype != exact.dtype:
        return torch.where(exact.isfinite(), exact + _TIMES * (exact - own), exact)
    # Nothing is wider than float64, so its error is taken to be a step, where float32 cannot hold the value.
    is_short = own.to(torch.complex64 if own.is_complex() else torch.float32) == own
    return torch.where(is_short, own, own * (1 + _TIMES * torch.finfo(own.dtype).eps))
