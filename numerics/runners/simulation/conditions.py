"""What a rule's `when` can ask: the torch flags in force, and the form of a call."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from numerics.model.program.locations import calling_object
from numerics.runners.simulation.kernels import has_own_kernel
from numerics.runners.simulation.kernels.call import dims_of

_GRAIN = 32768
"""Below this many elements, PyTorch's CPU kernels use one thread."""
_SMALL_FILTER = 512
_FEW_CHANNELS, _FEW_PRODUCTS = 8, 1 << 23
"""cuDNN has been seen to decline TF32 on 3 channels and on 2**21 products, and to take it on 32 and 2**24."""
SCALAR_OPS = ("add", "sub", "rsub", "mul", "div", "pow")
_HUGE = 2.0**63
"""From here, the square of a difference may overflow float32."""


def has_traits(op: str) -> bool:
    """Whether a rule can ask about the flags and the form of a call."""
    return has_own_kernel(op) or any(word in op for word in ("grid_sampler", "upsample_", "max_pool"))


def torch_flags(dtype: torch.dtype) -> Iterator[str]:
    """Read through the new precision API, which reflects the old one and never raises."""
    backends: Any = torch.backends
    matmul = backends.cuda.matmul
    if matmul.fp32_precision == "tf32":
        yield "matmul_tf32"
    if backends.cudnn.conv.fp32_precision == "tf32" and backends.cudnn.enabled:
        yield "convolution_tf32"
    if backends.cudnn.rnn.fp32_precision == "tf32" and backends.cudnn.enabled:
        yield "lstm_tf32"
    half = "bf16" if dtype == torch.bfloat16 else "fp16"
    if getattr(matmul, f"allow_{half}_reduced_precision_reduction"):
        yield "reduced_precision_reduction"
    if matmul.allow_fp16_accumulation and dtype == torch.float16:
        yield "half_accumulation"
    if torch.are_deterministic_algorithms_enabled():
        yield "deterministic"


def _in_cudnn_rnn() -> bool:
    """On the CPU, nn.RNN and nn.GRU arrive as matmuls. On a GPU they are cuDNN's, which has its own flag."""
    cudnn: Any = torch.backends.cudnn
    return (
        isinstance(calling_object(), torch.nn.RNNBase)
        and cudnn.enabled
        and cudnn.rnn.fp32_precision == "tf32"
    )


def scalar_traits(name: str, given: dict[str, Any], dtype: torch.dtype) -> Iterator[str]:
    scalar = given.get("other", given.get("exponent"))
    operands = [tensor for tensor in given.values() if isinstance(tensor, Tensor)]
    if any(not operand.ndim and operand.dtype != dtype for operand in operands):
        yield "mixed_zero_dim"
    if not isinstance(scalar, int | float):
        yield from ["inexact_scalar"] if given.get("alpha", 1) != 1 else []
    elif name == "div":
        yield from ["scalar_divisor"] if abs(math.frexp(scalar)[0]) != 0.5 else []
    elif dtype.itemsize == 2:
        cubes = name == "pow" and scalar == 3
        if cubes or given.get("alpha", 1) != 1 or torch.tensor(float(scalar)).to(dtype).item() != scalar:
            yield "inexact_scalar"


def _convolution_traits(given: dict[str, Any]) -> Iterator[str]:
    values, weight, groups = given["input"], given["weight"], given["groups"]
    # A depthwise filter is contiguous in both layouts, so only its strides tell.
    filter_last = weight.ndim > 3 and weight.stride(1) == 1 and weight.shape[2:].numel() > 1
    yield from ["channels_last"] if filter_last else []
    if given["transposed"]:
        yield "transposed"
    elif groups == values.shape[1] > 1:
        yield "depthwise"
        if not filter_last and not _is_channels_last(values):
            return
    if not weight.sum(dtype=torch.float64).isfinite():
        yield "non_finite_filter"
    if not given["transposed"] and weight.shape[:2] == (1, 1) and weight.numel() <= _SMALL_FILTER:
        yield "small_filter"
        return
    strides = 1 if given["transposed"] else math.prod((list(given["stride"]) * 3)[: weight.ndim - 2])
    products = values.numel() // values.shape[1] // strides * weight.numel()
    if min(len(weight) // groups, weight.shape[1]) < _FEW_CHANNELS or products < _FEW_PRODUCTS:
        yield "small_convolution"


def _is_channels_last(values: Tensor) -> bool:
    return values.ndim in (4, 5) and not values.is_contiguous() and values.movedim(1, -1).is_contiguous()


def _has_uneven_scale(given: dict[str, Any]) -> bool:
    """Whether a dim keeps or doubles its size though its scale says otherwise."""
    scales = [scale for key, scale in given.items() if key.startswith("scales")]
    sizes = given.get("input_size") or given["self"].shape
    return any(
        scale and result in (size, 2 * size) and result != size * scale
        for scale, size, result in zip(scales, sizes[2:], given["output_size"], strict=True)
    )


def _edge_traits(name: str, values: Tensor, given: dict[str, Any]) -> Iterator[str]:
    if "grid" in given and not given["grid"].sum(dtype=torch.float64).isfinite():
        yield "non_finite_grid"
    if name in ("layer_norm", "group_norm", "batch_norm") and values.dtype in (torch.float32, torch.bfloat16):
        low, high = values.aminmax()
        yield from ["huge"] if _HUGE <= max(-low.item(), high.item()) < math.inf else []
    if "upsample_" in name and ("scales" in given or "scales_h" in given) and _has_uneven_scale(given):
        yield "uneven_scale"
    if name == "index_copy" and given["index"].unique().numel() < given["index"].numel():
        yield "repeated_index"
    if "threshold" in given and given["threshold"] != values.new_tensor(given["threshold"]).item():
        yield "inexact_scalar"


def call_traits(name: str, given: dict[str, Any]) -> Iterator[str]:
    if name == "linspace" and given["dtype"] is not None and not given["dtype"].is_floating_point:
        yield "integers"
    values = next(iter(given.values()), None)
    if not isinstance(values, Tensor):
        return
    yield from _edge_traits(name, values, given)
    if "dim" in given or name in ("sum", "nansum", "mean", "prod"):
        dims = dims_of(values, given.get("dim"))
        length = torch.Size([values.shape[dim] for dim in dims]).numel()
        holds = {
            "last_dim": dims == [values.ndim - 1],
            "one_result": length == values.numel(),
            "short": length <= 32,
            "multithreaded": values.numel() > _GRAIN and torch.get_num_threads() > 1,
        }
        yield from (trait for trait, held in holds.items() if held)
    if _is_channels_last(values):
        yield "channels_last"
    if given.get("training"):
        yield "training"
    if name == "batch_norm" and all(
        given.get(key) is None or given[key].dtype == values.dtype for key in ("weight", "running_mean")
    ):
        yield "no_float32_parameters"
    if name in ("convolution", "convolution_backward"):
        yield from _convolution_traits(given)
    if name in ("maximum", "minimum", "fmax", "fmin") and ((values == 0) & (given["other"] == 0)).any():
        yield "two_zeros"
    if name == "index_add" and (
        values.ndim == 1 or given["index"].dtype != torch.int64 or given["alpha"] != 1
    ):
        yield "elementwise_loop"
    if name == "matmul" or name == "addmm":
        yield from ["recurrent_tf32"] if _in_cudnn_rnn() else []
    if name == "index_put" and values.shape[len(given["indices"]) :].numel() > 32:
        yield "wide_slices"
    if sum(given.get("output_size") or ()) > 128:
        yield "large"
