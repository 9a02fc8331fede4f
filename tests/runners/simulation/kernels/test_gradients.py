"""Training steps: the gradients, the losses and the kernels that spread a gradient."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from numerics import measure, simulate

PICTURES, VOLUMES, ROWS = (2, 4, 7, 6), (2, 2, 5, 4, 6), (6, 5)
CLASSES = torch.tensor([0, 3, 1, 4, 2, 3])
WORDS = torch.tensor([[0, 3, 3], [1, 3, 5]])
SIGNS = torch.tensor([1.0, -1, -1, 1, 1])


def attention(*args):
    return F.scaled_dot_product_attention(*args, is_causal=True, enable_gqa=True)


def batch_norm(x, weight, bias, training):
    return F.batch_norm(x, x.new_full([4], 0.5), x.new_full([4], 2), weight, bias, training)


def resized(mode, **options):
    return partial(F.interpolate, scale_factor=1.7, mode=mode, **options)


LAYERS = {
    "layer norm": (lambda x, *affine: F.layer_norm(x, (7, 6), *affine), PICTURES, (7, 6), (7, 6)),
    "bare layer norm": (lambda x: F.layer_norm(x, [6]), PICTURES),
    "group norm": (lambda x, *affine: F.group_norm(x, 2, *affine), PICTURES, [4], [4]),
    "batch norm": (partial(batch_norm, training=True), PICTURES, [4], [4]),
    "frozen batch norm": (partial(batch_norm, training=False), PICTURES, [4], [4]),
    "instance norm": (F.instance_norm, PICTURES),
    "convolution": (
        partial(F.conv2d, stride=(2, 3), padding=(1, 2), dilation=(1, 2), groups=2),
        *(PICTURES, (6, 2, 3, 2), [6]),
    ),
    "1-D convolution": (partial(F.conv1d, stride=2), (2, 4, 8), (3, 4, 3)),
    "transposed convolution": (
        partial(F.conv_transpose2d, stride=(2, 3), padding=(1, 0), output_padding=(1, 2), groups=2),
        *(PICTURES, (4, 3, 3, 2), [6]),
    ),
    "attention": (attention, (2, 4, 7, 8), (2, 2, 7, 8), (2, 2, 7, 8)),
    "reflection": (partial(F.pad, pad=(2, 3, 1, -1), mode="reflect"), PICTURES),
    "replication": (partial(F.pad, pad=(2, 3, 1, 0, 1, 1), mode="replicate"), VOLUMES),
    "max pool": (partial(F.max_pool2d, kernel_size=3, stride=1), PICTURES),
    "3-D max pool": (partial(F.max_pool3d, kernel_size=3, stride=1), VOLUMES),
    "adaptive max pool": (partial(F.adaptive_max_pool2d, output_size=(5, 4)), PICTURES),
    "average pool": (partial(F.avg_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True), PICTURES),
    "3-D average pool": (partial(F.avg_pool3d, kernel_size=2, stride=1, divisor_override=3), VOLUMES),
    "adaptive average pool": (partial(F.adaptive_avg_pool2d, output_size=(5, 4)), PICTURES),
    "nearest": (resized("nearest"), PICTURES),
    "linear": (resized("linear"), (2, 4, 8)),
    "bilinear": (resized("bilinear", align_corners=True), PICTURES),
    "bicubic": (resized("bicubic"), PICTURES),
    "trilinear": (resized("trilinear"), VOLUMES),
    "embedding": (partial(F.embedding, WORDS, padding_idx=1, scale_grad_by_freq=True), ROWS),
    "embedding bag": (partial(F.embedding_bag, WORDS), ROWS),
    "unfold": (partial(F.unfold, kernel_size=3, padding=1, stride=(1, 2)), PICTURES),
    "windows": (lambda x: x.unfold(2, 3, 2), PICTURES),
    "bilinear layer": (F.bilinear, ROWS, ROWS, (3, 5, 5), [3]),
    "distance": (torch.dist, ROWS, ROWS),
    "glu": (F.glu, PICTURES),
    "leaky relu": (F.leaky_relu, ROWS),
}
LOSSES = {
    "mse": (F.mse_loss, ROWS, ROWS),
    "smooth l1": (partial(F.smooth_l1_loss, beta=0.5), ROWS, ROWS),
    "huber": (partial(F.huber_loss, delta=0.5), ROWS, ROWS),
    "binary": (
        lambda x, y, **how: F.binary_cross_entropy(x.sigmoid(), y.sigmoid(), 2 + SIGNS.to(x), **how),
        *(ROWS, ROWS),
    ),
    "logits": (
        lambda x, y, **how: F.binary_cross_entropy_with_logits(x, y, pos_weight=2 + SIGNS.to(x), **how),
        *(ROWS, ROWS),
    ),
    "soft margin": (lambda x, **how: F.soft_margin_loss(x, SIGNS.to(x).expand(ROWS), **how), ROWS),
    "margin": (partial(F.multi_margin_loss, target=CLASSES, p=2), ROWS),
    "multilabel": (partial(F.multilabel_margin_loss, target=torch.arange(3, -2, -1).expand(ROWS)), ROWS),
    "pixels": (partial(F.cross_entropy, target=CLASSES.expand(2, 7, 6), ignore_index=3), (2, 5, 7, 6)),
}
STEPS = LAYERS | {
    f"{name}, {reduction}": (partial(loss, reduction=reduction), *shapes)
    for name, (loss, *shapes) in LOSSES.items()
    for reduction in ("none", "mean", "sum")
}


def step(name, dtype):
    """The output and every gradient, from values that each dtype holds exactly."""
    function, *shapes = STEPS[name]
    torch.manual_seed(0)
    leaves = [torch.randn(shape).half().to(dtype).requires_grad_() for shape in shapes]
    output = function(*leaves)
    return output.detach(), *torch.autograd.grad(output, leaves, torch.randn(output.shape).half().to(dtype))


def assert_right(name, dtype, policy):
    with simulate(policy) as simulation:
        found = step(name, dtype)
    assert simulation.unmodelled == []
    for each, truth in zip(found, step(name, torch.float64), strict=True):
        assert each.dtype == dtype
        assert measure(each, truth).relative_l2 < 8 * torch.finfo(dtype).eps


@pytest.mark.parametrize("name", STEPS)
def test_a_training_step_is_modelled_and_right(name, model_policy):
    for dtype in (torch.float16, torch.float32, torch.float64):
        assert_right(name, dtype, "pytorch-cuda")
    assert_right(name, torch.float32, model_policy('accumulate = "float32"\norder = "pairwise"'))


def test_tf32_reaches_a_convolutions_gradients_but_not_its_bias():
    x, weight, bias = (torch.ones(shape, requires_grad=True) for shape in ((1, 2, 1), (2, 2, 1), [2]))
    with simulate("pytorch-cuda", choices="tf32-small-convolution"):
        F.conv1d(x, weight, bias).backward(torch.full((1, 2, 1), 1 + 2**-12))
    assert [each.grad.max().item() for each in (x, weight, bias)] == [2, 1, 1 + 2**-12]


def test_a_float16_loss_overflows_in_its_steps():
    x = torch.tensor([300.0, 0, 0, 0]).half()
    with simulate("pytorch-cuda"):
        assert F.mse_loss(x, torch.zeros_like(x)).isposinf()


def test_a_sparse_gradient_is_reported_as_not_modelled():
    weight = torch.ones(ROWS, requires_grad=True)
    with simulate("pytorch-cuda") as simulation:
        F.embedding_bag(WORDS, weight, mode="sum", sparse=True).sum().backward()
    assert weight.grad.to_dense()[3, 0] == 3
    assert "aten._embedding_bag_backward.default" in simulation.unmodelled
