"""A short cut for runs that no verdict rests on. PyTorch's 16-bit products on a CPU are slow."""

from typing import Any

import torch

from numerics._support.long_convolutions import kernel_for
from numerics._support.tensors import map_tensors, tensors_in
from numerics._support.torch_internals import Args, Kwargs
from numerics.policy.ops import family

aten = torch.ops.aten

_HALVES = {torch.float16}, {torch.bfloat16}
_MATMULS = {aten.linear.default, aten.matmul.default, aten.mm.default, aten.addmm.default, aten.bmm.default}
_LARGEST = 1 << 25
"""The most elements of a factor that is copied."""


def through_float32(op: Any, args: Args, kwargs: Kwargs) -> Any:
    """The op's result. A 16-bit product is summed in float32 and rounded once, as a sound one may be."""
    factors = tensors_in(args) if op in _MATMULS or family(str(op)) == "convolution" else []
    if {factor.dtype for factor in factors} not in _HALVES or max(map(torch.numel, factors)) > _LARGEST:
        return kernel_for(op)(*args, **kwargs)
    return op(*map_tensors(torch.Tensor.float, args), **kwargs).to(args[0].dtype)
