"""Casts, and tensors that are made from nothing."""

from typing import Any

import onnx_ir as ir
import torch
from onnx_ir import DataType
from torch import Tensor

from numerics.onnx.ops.dtypes import CARRIERS, tensor_of, torch_dtype
from numerics.onnx.ops.refusals import Unsupported, choose
from numerics.onnx.ops.registry import NodeCall, listed, op, single

_TINY_FLOATS = {"FLOAT4E2M1": (1, 0.5, 6.0), "FLOAT6E2M3": (3, 0.125, 7.5), "FLOAT6E3M2": (2, 0.0625, 28.0)}
"""The bits of the fraction, the smallest step and the largest value."""


@op("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    dtype = torch_dtype(to)
    if dtype.is_floating_point and dtype.itemsize == 1:
        return _to_small_float(
            x if x.is_floating_point() and x.itemsize > 1 else x.float(), to, saturate, round_mode
        )
    if to in CARRIERS:
        count, low = 2 ** DataType(to).bitwidth, int(DataType(to).min)
        if x.is_floating_point() and single(((x.double() <= low - 1) | ~(x.double() < low + count)).any()):
            raise Unsupported(f"floats outside the range of {DataType(to).name.lower()}, which is undefined")
        return ((x.long() - low) % count + low).to(dtype)
    return x.to(dtype)


def _to_small_float(x: Tensor, to: int, saturate: int, round_mode: str) -> Tensor:
    dtype = torch_dtype(to)
    if to in CARRIERS:
        bits, step, largest = _TINY_FLOATS[DataType(to).name]
        x = torch.nan_to_num(x, 0).clamp(-largest, largest)
        rounded = torch.round(x / step) * step
        while (step := step * 2) * 2**bits < largest:
            rounded = torch.where(x.abs() < step * 2**bits, rounded, torch.round(x / step) * step)
        return rounded.to(dtype)
    if to == DataType.FLOAT8E8M0:
        x = x.float() if x.dtype == torch.float16 else x
        size = x.abs().clamp(2.0**-127, 2.0**127)
        fraction = torch.frexp(size).mantissa
        up = choose(
            "round_mode",
            round_mode,
            {"up": fraction > 0.5, "down": fraction > 1, "nearest": fraction >= 0.75},
        )
        power = size / (fraction * 2) * (1 + up)
        return (power if saturate else power.masked_fill(x.abs() != size, torch.nan)).to(dtype)
    largest = torch.finfo(dtype).max
    if saturate:
        return x.clamp(-largest, largest).to(dtype)
    # Some releases of torch saturate this dtype unasked. 464 is halfway to the step past its largest value.
    return (x.masked_fill(x.abs() > 464, torch.nan) if to == DataType.FLOAT8E4M3FN else x).to(dtype)


@op("CastLike")
def _cast_like(x: Tensor, like: Tensor, *, at: NodeCall, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast(x, to=at.declared(1, like), saturate=saturate, round_mode=round_mode)


@op("BitCast")
def _bit_cast(x: Tensor, *, to: int) -> Tensor:
    if to in CARRIERS:
        raise Unsupported("a dtype narrower than a byte")
    return x.view(torch_dtype(to))


@op("Constant")
def _constant(
    value: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
) -> Tensor:
    if value is not None:
        return tensor_of(value)
    if value_int is not None or value_ints is not None:
        return torch.tensor(value_ints if value_int is None else value_int, dtype=torch.int64)
    return torch.tensor(value_floats if value_float is None else value_float, dtype=torch.float32)


@op("ConstantOfShape")
def _constant_of_shape(shape: Tensor, *, value: ir.TensorProtocol | None = None) -> Tensor:
    if value is None:
        return torch.zeros(listed(shape), dtype=torch.float32)
    return torch.full(listed(shape), value.numpy().item(), dtype=torch_dtype(value.dtype))


@op("Range")
def _range(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    first, end, step = single(start), single(limit), single(delta)
    return torch.arange(first, end if (end - first) * step > 0 else first, step, dtype=start.dtype)


@op("EyeLike")
def _eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    eye = torch.arange(x.shape[0])[:, None] + k == torch.arange(x.shape[1])
    return eye.to(x.dtype if dtype is None else torch_dtype(dtype))
