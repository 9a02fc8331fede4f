"""A float64 convolution over a long signal, as one matrix product for each tap.

PyTorch's own kernel first copies the signal once for each tap, which takes longer than the arithmetic.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from numerics._support.torch_internals import is_watched

_PANEL = 1 << 15
"""So many results are summed at a time, so that they stay in a core's own cache."""
_SHORTEST, _FEWEST_COLUMNS, _FEWEST_CHANNELS = 256, 512, 8


def kernel_for(op: Any) -> Callable[..., Any]:
    """What to call for an op: the op itself, or `conv1d` in the place of ATen's."""
    return conv1d if op is torch.ops.aten.conv1d.default else op


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor:
    """`aten.conv1d`. A tracer sees just that op."""
    length = input.shape[-1] + 2 * padding[0] - dilation[0] * (weight.shape[-1] - 1)
    is_plain = input.ndim == 3 and (stride[0], groups) == (1, 1) and input.dtype == torch.float64
    is_long = length >= _SHORTEST and input.shape[1] >= _FEWEST_CHANNELS
    if not (is_plain and is_long) or input.requires_grad or is_watched():
        return torch.conv1d(input, weight, bias, stride, padding, dilation, groups)
    signals, taps = functional.pad(input, (padding[0],) * 2), weight.permute(2, 0, 1).contiguous().unbind()
    result = input.new_empty(len(input), len(weight), length)
    step = max(_PANEL // len(weight), _FEWEST_COLUMNS)
    for signal, rows in zip(signals, result, strict=True):
        for start in range(0, length, step):
            count = min(step, length - start)
            panel = taps[0] @ signal.narrow(1, start, count)
            for index, tap in enumerate(taps[1:], start=1):
                panel.addmm_(tap, signal.narrow(1, start + index * dilation[0], count))
            rows.narrow(1, start, count).copy_(panel if bias is None else panel.add_(bias[:, None]))
    return result
