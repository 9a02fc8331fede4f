"""Special functions whose float64 kernels in PyTorch are no better than float32. SciPy computes these."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from numerics._support.long_convolutions import kernel_for
from numerics._support.torch_internals import OpOverload

aten = torch.ops.aten

_IN_SCIPY = {
    aten.special_airy_ai.default: "airy",
    aten.special_bessel_j0.default: "j0",
    aten.special_bessel_j1.default: "j1",
    aten.special_bessel_y0.default: "y0",
    aten.special_bessel_y1.default: "y1",
}


def accurate(op: OpOverload) -> Callable[..., Any]:
    """What to call for the op's float64 result."""
    if op not in _IN_SCIPY:
        return kernel_for(op)

    def function(x: Tensor) -> Tensor:
        from scipy import special

        own = op(x)
        values = getattr(special, _IN_SCIPY[op])(x.detach().double().numpy())
        theirs = torch.as_tensor(values[0] if isinstance(values, tuple) else values)
        return torch.where(own.isfinite() & theirs.isfinite(), theirs, own)  # Poles stay PyTorch's.

    return function
