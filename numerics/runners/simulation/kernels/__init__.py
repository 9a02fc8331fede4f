"""The ops whose inner arithmetic a policy can describe."""

from typing import Any

import torch

from numerics.policy.ops import family
from numerics.runners.simulation.kernels import (
    elementwise,
    gradients,
    indexed,
    losses,
    norms,
    products,
    recurrent,
    reductions,
    spreading,
    ties,
)
from numerics.runners.simulation.kernels.call import Kernel, OpCall


def _backward(names: str, kernel: Kernel) -> dict[str, Kernel]:
    """For the gradient of each named op. `{}` stands for any number of dims."""
    return {f"{name.format(dims)}_backward": kernel for name in names.split() for dims in (1, 2, 3)}


_BY_OP: dict[str, Kernel] = {
    **dict.fromkeys(("sum", "nansum", "mean", "prod"), reductions.total),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), reductions.variance),
    **dict.fromkeys(("linalg_vector_norm", "norm"), reductions.vector_norm),
    **dict.fromkeys(("cumsum", "cumprod", "logcumsumexp"), reductions.running),
    **dict.fromkeys(("softmax", "log_softmax"), reductions.softmax),
    "logsumexp": reductions.logsumexp,
    "layer_norm": norms.layer_norm,
    "group_norm": norms.group_norm,
    "batch_norm": norms.batch_norm,
    **dict.fromkeys(("matmul", "vdot", "addmm", "addmv", "baddbmm", "addbmm"), products.matmul),
    "convolution": products.convolution,
    "scaled_dot_product_attention": products.attention,
    **dict.fromkeys(
        ("scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy", "index_put"),
        indexed.scattered,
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
    **dict.fromkeys(("median", "nanmedian", "kthvalue"), ties.selected),
    "mode": ties.mode,
    **dict.fromkeys(("maximum", "minimum", "fmax", "fmin"), elementwise.extreme),
    **dict.fromkeys(("threshold", "threshold_backward"), elementwise.pointwise),
    **dict.fromkeys(("copysign", "signbit"), elementwise.sign_of),
    **dict.fromkeys(losses.FORMULAS, losses.elementwise),
    **dict.fromkeys(("multi_margin_loss", "multilabel_margin_loss_forward"), losses.margin),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), losses.nll_loss),
    **dict.fromkeys(("_softmax_backward_data", "_log_softmax_backward_data"), gradients.softmax),
    "native_layer_norm_backward": gradients.layer_norm,
    "native_group_norm_backward": gradients.group_norm,
    "native_batch_norm_backward": gradients.batch_norm,
    "convolution_backward": gradients.convolution,
    "_scaled_dot_product_flash_attention_for_cpu_backward": gradients.attention,
    **_backward("reflection_pad{}d replication_pad{}d", spreading.padding),
    **_backward("max_pool{}d_with_indices adaptive_max_pool{}d fractional_max_pool{}d", spreading.max_pool),
    **_backward("avg_pool{}d _adaptive_avg_pool{}d", spreading.average_pool),
    **_backward(
        "upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d", spreading.resample
    ),
    "embedding_dense_backward": spreading.embedding,
    "_embedding_bag_backward": spreading.embedding_bag,
    "col2im": spreading.fold,
    "unfold_backward": spreading.windows,
    "mkldnn_rnn_layer": recurrent.lstm,
    "mkldnn_rnn_layer_backward": recurrent.lstm_gradient,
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
