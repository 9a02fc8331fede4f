"""From floats to quantised values, and back."""

from typing import Any

import torch
from onnx_ir import DataType
from torch import Tensor
from torch.nn import functional

from numerics.onnx.ops.casts import cast
from numerics.onnx.ops.dtypes import ONNX_DTYPES, as_dtype, torch_dtype
from numerics.onnx.ops.refusals import Unsupported
from numerics.onnx.ops.registry import NodeCall, op


def spread_over(values: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Scales or zero points, by tensor, axis or block, in a shape that broadcasts against `x`."""
    if values.numel() == 1:
        return values.reshape(())
    if block_size:
        return values.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def to_integers(steps: Tensor, zero: Tensor | None, to: DataType) -> Tensor:
    """Rounded to even, moved by the zero point, and saturated."""
    reach, rounded = 2 ** (to.bitwidth + 1), torch.round(steps)
    whole = (
        (rounded.float() if to.bitwidth > 8 and rounded.itemsize < 4 else rounded).clamp(-reach, reach).long()
    )
    return (
        (whole if zero is None else whole + zero.long()).clamp(int(to.min), int(to.max)).to(torch_dtype(to))
    )


def quantized(x: Tensor, scale: Tensor, zero: Tensor | None, dtype: torch.dtype) -> Tensor:
    return to_integers(x / scale, zero, ONNX_DTYPES[dtype])


def centred(x: Tensor, zero: Tensor | None) -> Tensor:
    return x if zero is None else x.int() - zero.int()


def dequantized(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return centred(x, zero).to(scale.dtype) * scale


@op("QuantizeLinear", "com.microsoft::QuantizeLinear", "trt::QuantizeLinear")
def _quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    at: NodeCall,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    to = DataType(output_dtype or (DataType.UINT8 if zero is None else at.declared(2, zero)))
    usable = (tensor.dtype for tensor in (scale, x) if tensor.is_floating_point() and tensor.itemsize > 1)
    dtype = torch_dtype(precision) if precision else next(usable, torch.float32)
    steps = as_dtype(x, dtype) / spread_over(as_dtype(scale, dtype), x, axis, block_size)
    if torch_dtype(to).is_floating_point:  # Their zero point is always 0.
        return cast(steps, to=to, saturate=saturate)
    return to_integers(steps, None if zero is None else spread_over(zero.long(), x, axis, block_size), to)


@op("DequantizeLinear", "com.microsoft::DequantizeLinear", "trt::DequantizeLinear")
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    if not output_dtype and scale.itemsize == 1:
        raise Unsupported("an 8-bit scale and no output_dtype")
    dtype = torch_dtype(output_dtype) if output_dtype else scale.dtype
    # A 16-bit float does not hold every wider integer, nor every scale of another dtype.
    exact = dtype if dtype.itemsize > 2 or (x.itemsize == 1 and scale.dtype == dtype) else torch.float32
    zero = None if zero is None or x.is_floating_point() else spread_over(zero.int(), x, axis, block_size)
    return as_dtype(dequantized(x, spread_over(as_dtype(scale, exact), x, axis, block_size), zero), dtype)


@op("DynamicQuantizeLinear")
def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    numbers = x.masked_fill(x.isnan(), 0)  # ONNX Runtime leaves a NaN out of the range.
    low, high = numbers.amin().clamp(max=0), numbers.amax().clamp(min=0)
    scale = (high - low) / 255
    scale = scale.masked_fill(scale == 0, 1)
    zero = quantized(-low, scale, None, torch.uint8)
    return quantized(x, scale, zero, torch.uint8), scale, zero


def _unpacked(data: Tensor, bits: int) -> Tensor:
    """The fields of each byte along the last axis, the lowest first."""
    if bits not in (2, 4, 8):
        raise Unsupported(f"bits = {bits}")
    return ((data.unsqueeze(-1) >> torch.arange(0, 8, bits, dtype=torch.uint8)) & (2**bits - 1)).flatten(-2)


def n_bit_weight(
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
) -> Tensor:
    """N rows of K. `accuracy_level` lets a runtime narrow the input too, which is no part of the meaning."""
    scales = scales.reshape(N, -1)
    blocks = torch.arange(K) // block_size if groups is None else groups[:K]
    whole = _unpacked(packed.reshape(N, -1), bits)[:, :K].to(scales.dtype)
    if zeros is None:
        steps = whole - 2 ** (bits - 1)
    else:
        zeros = zeros.reshape(N, -1) if zeros.is_floating_point() else _unpacked(zeros.reshape(N, -1), bits)
        steps = whole - as_dtype(zeros, scales.dtype).index_select(1, blocks)
    return steps * scales.index_select(1, blocks)


@op("com.microsoft::MatMulNBits")
def _matmul_n_bits(x: Tensor, *held: Any, **options: Any) -> Tensor:
    return functional.linear(x, n_bit_weight(*held[:4], **options), *held[4:])


def _normal_levels() -> list[float]:
    """NF4: evenly spaced quantiles of the normal distribution, 7 below 0 and 8 above, scaled to 1."""
    below, above = (torch.special.ndtri(torch.linspace(0.5, 0.9677083, n).double()) for n in (8, 9))
    return (torch.cat([-below.flip(0), above[1:]]) / above[-1]).tolist()


_FP4_LEVELS = [sign * value / 12 for sign in (1, -1) for value in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_BNB_LEVELS = _FP4_LEVELS, _normal_levels()


def bnb_weight(
    packed: Tensor,
    largest: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Tensor:
    """N rows of K, in the formats of bitsandbytes. Blocks run on from row to row, high halves first."""
    if not transB:
        raise Unsupported("transB = 0")
    codes = _unpacked(packed.reshape(-1, 1), 4).flip(-1).flatten()[: N * K].long()
    levels = torch.tensor(_BNB_LEVELS[quant_type], dtype=largest.dtype).index_select(0, codes)
    return (levels * spread_over(largest, levels, 0, block_size)).reshape(N, K)


@op("com.microsoft::MatMulBnb4")
def _matmul_bnb(x: Tensor, *held: Tensor, **options: Any) -> Tensor:
    return functional.linear(x, bnb_weight(*held, **options))


@op("com.microsoft::GatherBlockQuantized")
def _gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    at: NodeCall,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    if data.is_floating_point() or gather_axis % data.ndim or quantize_axis % data.ndim != data.ndim - 1:
        raise Unsupported("anything but rows of integers in blocks along the last axis")
    packed, inside = at.declared(0, data) == DataType.UINT8, (indices >= -len(data)) & (indices < len(data))

    def rows(table: Tensor) -> Tensor:
        picked = table[torch.where(inside, indices, 0)]
        return _unpacked(picked, bits) if packed and not table.is_floating_point() else picked

    whole = rows(data)
    blocks = torch.arange(whole.shape[-1]) // block_size
    zero = torch.tensor(2 ** (bits - 1) * packed) if zeros is None else rows(zeros).index_select(-1, blocks)
    y = dequantized(whole, rows(scales).index_select(-1, blocks), zero)
    return torch.where(inside.reshape(*inside.shape, *[1] * (data.ndim - 1)), y, 0)
