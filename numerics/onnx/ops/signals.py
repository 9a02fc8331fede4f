"""Fourier transforms and their windows. ONNX holds a complex number along a last axis of two."""

import math
from typing import Any

import torch
from torch import Tensor

from numerics.onnx.ops.dtypes import torch_dtype
from numerics.onnx.ops.refusals import Unsupported
from numerics.onnx.ops.registry import NodeCall, op, ops, single


def _numbers(x: Tensor) -> Tensor:
    if x.itemsize < 4:
        raise Unsupported("16-bit data")
    return x[..., 0] if x.shape[-1] == 1 else torch.complex(x[..., 0], x[..., 1])


@op("DFT")
def _dft(
    x: Tensor,
    length: Tensor | None = None,
    axis: Any = None,
    *,
    at: NodeCall,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    dim = ((-2 if at.opset >= 20 else 1) if axis is None else single(axis)) % x.ndim
    if inverse and onesided:
        return torch.fft.irfft(_numbers(x), single(length), dim).unsqueeze(-1)
    if onesided and x.shape[-1] == 2:
        raise Unsupported("one side of a complex signal")
    transform = torch.fft.ifft if inverse else torch.fft.rfft if onesided else torch.fft.fft
    return _pairs(transform(_numbers(x), single(length), dim))


def _pairs(y: Tensor) -> Tensor:
    return torch.view_as_real(y.resolve_conj())


@op("STFT")
def _stft(
    x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None, *, onesided: int = 1
) -> Tensor:
    signal = _numbers(x if x.ndim == 3 else x[..., None])
    size = len(window) if window is not None else signal.shape[1] if length is None else single(length)
    if onesided and signal.is_complex():
        raise Unsupported("one side of a complex signal")
    frames = signal.unfold(1, size, single(step))
    return _pairs(
        (torch.fft.rfft if onesided else torch.fft.fft)(frames if window is None else frames * window)
    )


def _window(size: Tensor, periodic: int, code: int, *terms: float) -> Tensor:
    """A sum of cosines of whole multiples of one angle."""
    count = single(size)
    angle = torch.arange(count, dtype=torch.float64) * (
        2 * math.pi / ((count if periodic else count - 1) or math.nan)
    )
    total = sum((term * torch.cos(angle * index) for index, term in enumerate(terms[1:], 1)), terms[0])
    return torch.as_tensor(total).to(torch_dtype(code))


@op("HammingWindow")
def _hamming(
    size: Tensor,
    *,
    at: NodeCall,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: int = 1,
    periodic: int = 1,
) -> Tensor:
    return _window(
        size, periodic, output_datatype, *((alpha, -beta) if at.opset >= 29 else (25 / 46, -21 / 46))
    )


ops(
    {
        "HannWindow": lambda size, output_datatype=1, periodic=1: _window(
            size, periodic, output_datatype, 0.5, -0.5
        ),
        "BlackmanWindow": lambda size, output_datatype=1, periodic=1: _window(
            size, periodic, output_datatype, 0.42, -0.5, 0.08
        ),
    }
)
