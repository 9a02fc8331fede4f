"""The quantisers that ModelOpt writes in TensorRT's own domain. They follow NVIDIA's documents, not a GPU."""

import torch
from onnx_ir import DataType
from torch import Tensor
from torch.nn import functional

from numerics.onnx.ops.casts import cast
from numerics.onnx.ops.dtypes import as_dtype, torch_dtype
from numerics.onnx.ops.quantize import dequantize_linear, spread_over, to_integers
from numerics.onnx.ops.registry import op

_E4M3, _LARGEST_FP4 = DataType.FLOAT8E4M3FN, 6


def _wide(x: Tensor) -> Tensor:
    return x if x.itemsize > 2 else x.float()


def _largest_of_blocks(x: Tensor, axis: int, block_size: int) -> Tensor:
    sizes = functional.pad(x.abs().movedim(axis, -1), (0, -x.shape[axis] % block_size))
    return sizes.unflatten(-1, (-1, block_size)).amax(-1).movedim(-1, axis)


@op("trt::TRT_FP8QuantizeLinear")
def _to_fp8(x: Tensor, scale: Tensor, *, axis: int = 1) -> Tensor:
    return cast(x / spread_over(as_dtype(scale, x.dtype), x, axis, 0), to=_E4M3)


@op("trt::TRT_INT4QuantizeLinear")
def _to_int4(x: Tensor, scale: Tensor, *, axis: int = 1, block_size: int = 0) -> Tensor:
    return to_integers(x / spread_over(as_dtype(scale, x.dtype), x, axis, block_size), None, DataType.INT4)


op("trt::TRT_FP8DequantizeLinear", "trt::TRT_INT4DequantizeLinear")(dequantize_linear)


@op("trt::TRT_FP4DynamicQuantize")
def _to_nvfp4(
    x: Tensor, scale: Tensor, *, axis: int = -1, block_size: int = 16, scale_type: int = _E4M3
) -> tuple[Tensor, Tensor]:
    """`scale` is the tensor's, by which those of the blocks are themselves quantised."""
    x = _wide(x)
    blocks = cast(_largest_of_blocks(x, axis, block_size) / _LARGEST_FP4 / scale, to=scale_type)
    steps = x / spread_over(blocks.to(x.dtype) * scale, x, axis, block_size)
    return cast(steps, to=DataType.FLOAT4E2M1), blocks


@op("trt::TRT_MXFP8DynamicQuantize")
def _to_mxfp8(
    x: Tensor, *, axis: int = -1, block_size: int = 32, output_dtype: int = _E4M3
) -> tuple[Tensor, Tensor]:
    x, largest = _wide(x), torch.finfo(torch_dtype(output_dtype)).max
    powers = cast(_largest_of_blocks(x, axis, block_size) / largest, to=DataType.FLOAT8E8M0)
    return cast(x / spread_over(powers.to(x.dtype), x, axis, block_size), to=output_dtype), powers


@op("trt::TRT_MXFP8DequantizeLinear")
def _from_mxfp8(
    x: Tensor, powers: Tensor, *, axis: int = -1, block_size: int = 32, output_dtype: int = DataType.FLOAT
) -> Tensor:
    """A weight's scales are stored as bytes, which hold the exponent plus 127."""
    scale = powers.float() if powers.is_floating_point() else torch.exp2(powers.float() - 127)
    return dequantize_linear(x, scale, axis=axis, block_size=block_size, output_dtype=output_dtype)
