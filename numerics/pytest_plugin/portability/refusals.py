"""Calls that the CPU runs and CUDA refuses: for a kernel, an argument, or deterministic mode."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from numerics._support.tensors import tensors_in
from numerics._support.torch_internals import Args, Kwargs, OpOverload, named_arguments
from numerics._support.torch_internals.dispatch_table import cpu_key, cpu_only_keys
from numerics.pytest_plugin.portability.placement import caller_may_choose_device
from numerics.pytest_plugin.portability.records import Objection

Given = dict[str, Any]
_CHOSEN_FOR_THE_CPU = """
mkldnn_rnn_layer mkldnn_rnn_layer_backward _scaled_dot_product_flash_attention_for_cpu
_scaled_dot_product_flash_attention_for_cpu_backward _empty_affine_quantized
_empty_per_channel_affine_quantized _functional_assert_async _make_dep_token from_file
"""
"""torch picks these once it has seen the device, or they never run on another."""
_ON_THE_CPU = "move its arguments with .cpu(), and its result back"
_NO_KERNEL = Objection("has no CUDA kernel", _ON_THE_CPU, "native_functions.yaml", lacks_kernel=True)
_NOT_REGISTERED = Objection(
    "has no CUDA kernel in this installation", _ON_THE_CPU, "torch's dispatcher", is_certain=False
)
_DTYPE = Objection(
    "has no CUDA kernel for this dtype",
    "cast its arguments to float32",
    "dtypesIfCUDA in PyTorch's OpInfo database",
    lacks_kernel=True,
)
_DRIVER = Objection(
    "takes only the driver 'gels' on CUDA",
    f"use torch.linalg.pinv, or {_ON_THE_CPU}",
    "torch.linalg.lstsq's manual",
)
_RANK = replace(_DRIVER, reason="assumes full rank on CUDA, which this matrix lacks", is_certain=False)
_FORBIDDEN = Objection(
    "has no deterministic CUDA kernel",
    f"pass warn_only=True to torch.use_deterministic_algorithms, or {_ON_THE_CPU}",
    "torch.use_deterministic_algorithms's manual",
)
_MAY_BE_FORBIDDEN = replace(_FORBIDDEN, reason="may have no deterministic CUDA kernel", is_certain=False)
_NO_REDUCTION, _MAX_MODE = 0, 2


def _is_inexact(given: Given) -> bool:
    dtype = given.get("dtype") or given["self"].dtype
    return bool(dtype.is_floating_point or dtype.is_complex)


_RACING = """
avg_pool3d_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward adaptive_max_pool2d_backward
fractional_max_pool2d_backward fractional_max_pool3d_backward upsample_linear1d_backward
upsample_bicubic2d_backward _upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa_backward
reflection_pad1d_backward reflection_pad3d_backward grid_sampler_2d_backward grid_sampler_3d_backward put
"""
_DISPUTED = """
upsample_bilinear2d_backward upsample_trilinear3d_backward reflection_pad2d_backward _ctc_loss_backward
adaptive_max_pool3d_backward cumsum
"""
"""torch's manual and source may disagree, or CUDA may go another way, as `F.interpolate` and cuDNN do."""
_NONDETERMINISTIC: dict[str, Callable[[Given], bool]] = {
    **dict.fromkeys((_RACING + _DISPUTED).split(), lambda given: True),
    **dict.fromkeys(("cumsum", "histc"), _is_inexact),
    **dict.fromkeys(("median", "nanmedian"), lambda given: "dim" in given),
    "nll_loss2d_forward": lambda given: given["reduction"] != _NO_REDUCTION,
    "_embedding_bag_backward": lambda given: given["mode"] == _MAX_MODE,
    "bincount": lambda given: given["weights"] is not None,
    "scatter_reduce": lambda given: given["reduce"] == "prod",
}
_LACKING_DTYPES = {
    **dict.fromkeys(("igamma", "igammac", "angle", "histc"), (torch.float16, torch.bfloat16)),
    "scatter_reduce": (torch.bool,),
}


def _name(op: OpOverload) -> str:
    return op.overloadpacket.__name__.removesuffix("_") if op.namespace == "aten" else op.name()


@functools.cache
def _cpu_only(op: OpOverload) -> frozenset[str]:
    return frozenset() if _name(op) in _CHOSEN_FOR_THE_CPU.split() else cpu_only_keys(op) - {"MkldnnCPU"}


def may_be_refused(op: OpOverload) -> bool:
    return bool(_cpu_only(op)) or _name(op) in (*_NONDETERMINISTIC, *_LACKING_DTYPES, "linalg_lstsq")


def refusal(op: OpOverload, args: Args, kwargs: Kwargs) -> Objection | None:
    """Why CUDA would not run this call. It is uncertain where the caller might make another one there."""
    found = _refusal(op, args, kwargs)
    return replace(found, is_certain=False) if found and caller_may_choose_device() else found


def _refusal(op: OpOverload, args: Args, kwargs: Kwargs) -> Objection | None:
    name, tensors = _name(op), tensors_in((args, kwargs))
    if not all(tensor.is_cpu for tensor in tensors):
        return None
    if _cpu_only(op) & ({cpu_key(tensor) for tensor in tensors} or {"CPU"}):
        return _NO_KERNEL if op.namespace == "aten" else _NOT_REGISTERED
    if name == "linalg_lstsq":
        return _of_lstsq(named_arguments(op, args, kwargs))
    if tensors and tensors[0].dtype in _LACKING_DTYPES.get(name, ()):
        is_supported = name == "scatter_reduce" and named_arguments(op, args, kwargs)["reduce"] == "sum"
        return None if is_supported else _DTYPE
    is_strict = (
        torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled()
    )
    if is_strict and name in _NONDETERMINISTIC and _NONDETERMINISTIC[name](named_arguments(op, args, kwargs)):
        return _MAY_BE_FORBIDDEN if name in _DISPUTED.split() else _FORBIDDEN
    return None


def _of_lstsq(given: Given) -> Objection | None:
    if given["driver"] not in (None, "gels"):
        return _DRIVER
    matrix = given["self"].detach()
    try:
        ranks = torch.linalg.matrix_rank(matrix, rtol=given["rcond"])
    except RuntimeError:  # It has no rank, as with NaN. The op itself says what is wrong.
        return _RANK
    return _RANK if (ranks < min(matrix.shape[-2:])).any() else None
