"""A short cut for runs that no verdict rests on. PyTorch's 16-bit convolutions on a CPU are slow."""

from typing import Any

import torch

from numerics._support.long_convolutions import conv1d
from numerics._support.tensors import map_tensors, tensors_in
from numerics._support.torch_internals import Args, Kwargs
from numerics.policy.ops import family

_HALVES = {torch.float16}, {torch.bfloat16}


def through_float32(op: Any, args: Args, kwargs: Kwargs) -> Any:
    """The op's result. A 16-bit convolution is summed in float32 and rounded once, as a sound one may be."""
    dtypes = {tensor.dtype for tensor in tensors_in(args)} if family(str(op)) == "convolution" else None
    if dtypes not in _HALVES:
        return (conv1d if op is torch.ops.aten.conv1d.default else op)(*args, **kwargs)
    return op(*map_tensors(torch.Tensor.float, args), **kwargs).to(args[0].dtype)
