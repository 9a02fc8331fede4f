"""For each `model` rule of PyTorch's two policies, a call that shows what the rule does."""

import torch
import torch.nn.functional as F
from torch import tensor

aten = torch.ops.aten
LAST = torch.channels_last


def single(*shape):
    return torch.randn(shape) + 1


def half(*shape):
    return single(*shape).half()


def last(values):
    return values.contiguous(memory_format=LAST)


def gradient(function, values):
    output = function(values.requires_grad_())
    return torch.autograd.grad(output, values, torch.randn_like(output))


def piled(values):
    """Every row is added to the first."""
    return values[:1].index_put((torch.zeros(len(values), dtype=torch.int64),), values, accumulate=True)


def added(values):
    return values[:1].index_add(0, torch.zeros(len(values), dtype=torch.int64), values)


def batch_norm(values, *parameters):
    return F.batch_norm(values, None, None, *parameters, training=True)


def attention(values):
    return F.scaled_dot_product_attention(values, values, values)


def lstm(tf32):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32):
        return torch.nn.LSTM(4, 4)(single(5, 2, 4))


def fused_step():
    weight = single(4)
    weight.grad = single(4)
    torch.optim.AdamW([weight], fused=True).step()
    return weight


def classes(*shape):
    return torch.randint(4, shape)


_SHARED = {
    "sum": lambda: single(8, 500).sum(1),
    "variance": lambda: single(32, 200).var(1),
    "logsumexp": lambda: half(32, 50).logsumexp(1),
    "softmax": lambda: single(16, 200).softmax(1),
    "batch-norm": lambda: batch_norm(single(8, 16, 20)),
    "pooling": lambda: F.avg_pool2d(single(1, 8, 8), 4),
    "linspace": lambda: torch.linspace(0.1, 7, 99),
    "float-to-int": lambda: tensor([3e9, torch.nan]).int(),
    "float64": lambda: single(8, 50).double().div(3).sum(1),
    "matmul": lambda: single(4, 9) @ single(9, 4),
    "upsample": lambda: F.interpolate(single(1, 1, 4, 4), 7, mode="bilinear"),
    "pointwise": lambda: half(9) * half(9),
    "arange": lambda: torch.arange(0.1, 9, 0.1),
    "index-put": lambda: piled(single(99, 8)),
}

CUDA = _SHARED | {
    "mean": lambda: single(32, 3).mean(1),
    "scan": lambda: half(99, 2).cumsum(0),
    "scan-last-dim": lambda: half(2, 99).cumsum(1),
    "scan-one-row": lambda: single(300).cumsum(0),
    "scan-one-row-half": lambda: half(300).cumsum(0),
    "scan-one-row-float64": lambda: (single(300).double() / 3).cumsum(0),
    "scan-one-row-deterministic": lambda: single(300).cumsum(0),
    "softmax-backward": lambda: gradient(lambda x: x.softmax(1), half(8, 50)),
    "layer-norm": lambda: F.layer_norm(single(8, 200), [200]),
    "layer-norm-statistics": lambda: aten.native_layer_norm(half(2, 9), [9], None, None, 1e-5)[1],
    "group-norm": lambda: F.group_norm(single(8, 4, 50), 2),
    "group-norm-statistics": lambda: F.group_norm(half(8, 4, 50), 2),
    "matmul-tf32": lambda: single(4, 9) @ single(9, 4),
    "recurrent-tf32": lambda: torch.nn.RNN(4, 4)(single(2, 4))[0],
    "dot": lambda: single(9) @ single(9),
    "lstm": lambda: lstm(tf32=False),
    "lstm-tf32": lambda: lstm(tf32=True),
    "matmul-split-k": lambda: half(8, 2048) @ half(2048, 8),
    "matmul-half-accumulator": lambda: half(4, 99) @ half(99, 4),
    "convolution": lambda: gradient(lambda x: F.conv1d(x, half(2, 2, 3)), half(1, 2, 9)),
    "convolution-bias": lambda: F.conv1d(half(1, 2, 50), half(2, 2, 3), half(2)),
    "convolution-tf32": lambda: F.conv1d(single(1, 64, 1024), single(128, 64, 1)),
    "convolution-padding": lambda: F.conv1d(
        single(2, 64, 99), single(2, 64, 9) * tensor([[[1]], [[torch.inf]]]), padding=4
    ),
    "convolution-depthwise": lambda: F.conv1d(half(1, 2, 50), half(2, 1, 3), half(2), groups=2),
    "convolution-depthwise-channels-last": lambda: F.conv2d(
        last(half(1, 2, 9, 9)), half(2, 1, 3, 3), half(2), groups=2
    ),
    "convolution-small-filter": lambda: F.conv1d(single(1, 1, 9), single(1, 1, 3)),
    "convolution-small": lambda: F.conv1d(single(1, 3, 9), single(8, 3, 3)),
    "convolution-small-tf32": lambda: F.conv1d(single(1, 3, 9), single(8, 3, 3)),
    "attention-flash": lambda: attention(half(1, 2, 9, 8)),
    "attention-float32": lambda: attention(single(1, 2, 9, 8)),
    "pooling-channels-last": lambda: F.adaptive_avg_pool2d(last(half(1, 8, 6, 6)), 2),
    "atomics": lambda: added(half(99, 8)),
    "atomics-deterministic": lambda: added(single(99, 8)),
    "index-put-wide": lambda: piled(half(99, 33)),
    "repeated-index": lambda: single(1).scatter(0, tensor([0, 0]), single(2)),
    "embedding-bag": lambda: F.embedding_bag(classes(2, 9), half(4, 4)),
    "upsample-other": lambda: F.interpolate(half(1, 1, 4), 7, mode="linear"),
    "grid-sample": lambda: F.grid_sample(half(1, 1, 4, 4), half(1, 3, 3, 2) - 1, align_corners=True),
    "linspace-half": lambda: torch.linspace(0.1, 7, 99, dtype=torch.float16),
    "scalar-division": lambda: tensor([49.5]) / 50,
    "zero-dim-operand": lambda: half(99) * tensor(0.1),
    "softshrink": lambda: F.softshrink(half(99), 0.3),
    "square-root": lambda: single(9).abs().sqrt(),
    "gamma-functions": lambda: single(99).polygamma(2),
    "logarithms-float64": lambda: single(99).abs().double().log2(),
    "zero-order": lambda: tensor([0.0, -0.0]).maximum(tensor([-0.0, 0.0])),
    "functions-1-ulp": lambda: single(200).abs().log(),
    "functions-2-ulp": lambda: single(200).exp(),
    "functions-4-ulp": lambda: single(200).tan(),
    "pow": lambda: half(200).abs() ** 2.3,
    "composed-functions": lambda: F.silu(single(200)),
    "other-functions": lambda: single(200).sinh(),
    "nan-sign": lambda: half(1).copysign(tensor([-512], dtype=torch.int16).view(torch.float16)),
    "topk-ties": lambda: tensor([3, 2, 3, 2, 1, 1]).topk(2).indices,
    "sort-ties": lambda: tensor([1, 2, 3, 3, 2, 1]).argsort(),
    "median-ties": lambda: torch.ones(4).median(0).indices,
    "mode-ties": lambda: classes(32, 12).mode(1),
    "elementwise-losses": lambda: F.mse_loss(half(50), half(50), reduction="none"),
    "margin-losses": lambda: [F.multi_margin_loss(half(9, 4), classes(9)) for _ in range(16)],
    "nll-loss": lambda: [F.nll_loss(single(99, 4), classes(99)) for _ in range(16)],
    "nll-loss-2d": lambda: F.nll_loss(half(300, 4, 2, 2), classes(300, 2, 2), reduction="sum"),
    "ctc-loss": lambda: F.ctc_loss(-single(5, 4).abs(), tensor([1, 2]), tensor(5), tensor(2)),
    "activation-gradients": lambda: gradient(F.glu, half(8)),
    "gathered-gradients": lambda: gradient(lambda x: F.embedding(classes(99), x), half(4, 8)),
    "atomic-gradients": lambda: gradient(lambda x: F.pad(x, (50, 50), "replicate"), half(4, 2)),
    "grid-sample-gradient": lambda: gradient(
        lambda x: F.grid_sample(x, single(1, 3, 3, 2) - 1, align_corners=True), single(1, 1, 4, 4)
    ),
    "weight-norm": lambda: aten._weight_norm_interface(half(4, 9), half(4, 1))[0],
    "unfold-gradient": lambda: gradient(lambda x: x.unfold(0, 30, 1), half(60)),
    "foreach": lambda: aten._foreach_add([half(4)], 2),
    "fused-optimisers": fused_step,
    "made-of-ops": lambda: F.bilinear(single(2, 3), single(2, 3), single(4, 3, 3)),
    "threshold": lambda: F.threshold(tensor([0.3]).half(), 0.3, 7),
    "stepwise": lambda: gradient(torch.sigmoid, half(99)),
    "truncating-division": lambda: (half(99) * 500).div(half(99), rounding_mode="trunc"),
    "sixths": lambda: F.hardsigmoid(single(99)),
    "pointwise-made-of-ops": lambda: half(99).abs().add(2).mvlgamma(3),
    "functions-3-ulp": lambda: single(200).asinh(),
    "log-gamma": lambda: single(200).lgamma(),
    "repeated-copy": lambda: single(1).index_copy(0, tensor([0, 0]), single(2)),
    "no-integer-kernel": lambda: classes(2, 2) @ classes(2, 2),
    "no-integer-max-pool": lambda: F.max_pool2d(classes(1, 2, 2), 2),
    "no-half-kernel": lambda: half(4).angle(),
    "huge-norm": lambda: F.layer_norm(single(8) * 1e30, [8]),
    "non-finite-grid": lambda: F.grid_sample(single(1, 1, 4, 4), single(1, 1, 1, 2) / 0, align_corners=False),
    "uneven-scale": lambda: F.interpolate(single(1, 1, 2, 4), scale_factor=1.25),
    "distances": lambda: F.pdist(single(3, 4)),
}

CPU = _SHARED | {
    "sum-per-thread": lambda: [half(40_000).sum() for _ in range(8)],
    "vector-norm": lambda: single(16, 500).norm(dim=1),
    "prod": lambda: (half(16, 50) / 99 + 1).prod(1),
    "scan": lambda: single(99).cumsum(0),
    "scan-half": lambda: tensor([2.0**15, 2.0**-10, -(2.0**15)]).half().cumsum(0),
    "log-softmax-last-dim": lambda: half(8, 50).log_softmax(1),
    "layer-and-group-norm": lambda: F.layer_norm(single(8, 200), [200]),
    "group-norm-channels-last": lambda: F.group_norm(last(single(2, 4, 5, 5) + 100), 2),
    "batch-norm": lambda: batch_norm(half(8, 4, 20), single(4)),
    "batch-norm-float32": lambda: batch_norm(single(8, 16, 20)),
    "batch-norm-channels-last": lambda: batch_norm(last(single(8, 16, 4, 5))),
    "batch-norm-half-parameters": lambda: batch_norm(half(8, 4, 20), half(4)),
    "addbmm": lambda: half(4, 4).addbmm(half(32, 4, 2), half(32, 2, 4)),
    "convolution": lambda: F.conv1d(single(1, 2, 9), single(2, 2, 3)),
    "transposed-convolution": lambda: F.conv_transpose1d(half(1, 2, 20), half(2, 2, 5)),
    "attention": lambda: attention(half(1, 2, 9, 8)),
    "adaptive-pooling-3d": lambda: F.adaptive_avg_pool3d(half(2, 8, 8, 8), 2),
    "scatter": lambda: added(single(99, 8)),
    "index-add-elementwise": lambda: added(torch.ones(3000).half()),
    "upsample-large": lambda: F.interpolate(half(1, 1, 9, 9), 70, mode="bilinear"),
    "upsample-bicubic": lambda: F.interpolate(half(1, 1, 4, 4), 7, mode="bicubic"),
    "arange-half": lambda: torch.arange(0.1, 9, 0.1, dtype=torch.float16),
    "linspace-integers": lambda: torch.linspace(4.3, -3, 50, dtype=torch.int64),
    "scalar-operand": lambda: half(99) + 0.1,
    "ties": lambda: classes(9).topk(2),
}
