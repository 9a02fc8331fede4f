"""The ops whose inner arithmetic a policy can describe."""

from typing import Any

import torch

from numerics.policy.ops import family
from numerics.simulation.kernels import elementwise, indexed, norms, products, reductions, ties, training
from numerics.simulation.kernels.call import Kernel, OpCall

_BY_OP: dict[str, Kernel] = {
    **dict.fromkeys(("sum", "nansum", "mean", "prod"), reductions.total),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), reductions.variance),
    **dict.fromkeys(("linalg_vector_norm", "norm"), reductions.vector_norm),
    **dict.fromkeys(("cumsum", "cumprod"), reductions.running),
    **dict.fromkeys(("softmax", "log_softmax"), reductions.softmax),
    **dict.fromkeys(("_softmax_backward_data", "_log_softmax_backward_data"), training.softmax_backward),
    "nll_loss_forward": training.nll_loss,
    "logsumexp": reductions.logsumexp,
    "layer_norm": norms.layer_norm,
    "rms_norm": norms.rms_norm,
    "group_norm": norms.group_norm,
    "batch_norm": norms.batch_norm,
    **dict.fromkeys(("matmul", "vdot", "addmm", "addmv", "baddbmm", "addbmm"), products.matmul),
    "convolution": products.convolution,
    "scaled_dot_product_attention": products.attention,
    **dict.fromkeys(
        ("scatter", "scatter_add", "scatter_reduce", "index_add", "index_put"), indexed.scattered
    ),
    **dict.fromkeys(
        ("avg_pool2d", "avg_pool3d", "adaptive_avg_pool2d", "adaptive_avg_pool3d"), indexed.average_pool
    ),
    **dict.fromkeys(("upsample_bilinear2d", "upsample_bicubic2d"), indexed.resample),
    "embedding_bag": indexed.embedding_bag,
    "arange": elementwise.arange,
    "linspace": elementwise.linspace,
    **dict.fromkeys(("to", "copy"), elementwise.float_to_int),
    **dict.fromkeys(("topk", "sort"), ties.ranked),
}


def _once(call: OpCall) -> Any:
    return call.run_in(call.working)


def has_own_kernel(op: str) -> bool:
    return family(op) in _BY_OP


def run_kernel(call: OpCall, op_class: str | None) -> Any:
    """An op with no kernel of its own is computed by PyTorch in float32 or wider, and rounded once."""
    if call.how.narrow_to:
        return call.run_in(getattr(torch, call.how.narrow_to))
    return _BY_OP.get(call.name, elementwise.pointwise if op_class == "pointwise" else _once)(call)
