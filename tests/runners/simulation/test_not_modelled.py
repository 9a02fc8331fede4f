"""What `pytorch-cuda` cannot give is named, keeps the CPU's result, and leaves its neighbours modelled."""

import pytest
import torch
import torch.nn.functional as F

import numerics

X = torch.linspace(-2, 2, 16).view(1, 1, 4, 4)
COUNTS = torch.arange(16).view(1, 1, 4, 4)
GRID = torch.zeros(1, 1, 1, 2)


def resized(scale, mode="nearest"):
    x = X.clone().requires_grad_()
    return torch.autograd.grad(F.interpolate(x, scale_factor=scale, mode=mode).sum(), x)


def sampled(grid):
    return F.grid_sample(X, grid, align_corners=False)


CALLS = {  # The op, a call that is not modelled, and one like it that is.
    "bmm": (lambda: COUNTS @ COUNTS, lambda: COUNTS * COUNTS.sum()),
    "convolution": (lambda: F.conv2d(COUNTS, COUNTS), lambda: F.conv2d(X, X)),
    "avg_pool2d": (lambda: F.avg_pool2d(COUNTS, 2), lambda: F.avg_pool2d(X, 2)),
    "max_pool2d_with_indices": (lambda: F.max_pool2d(COUNTS, 2), lambda: F.max_pool2d(X, 2)),
    "upsample_bilinear2d": (
        lambda: F.interpolate(COUNTS.byte(), 7, mode="bilinear"),
        lambda: F.interpolate(COUNTS.byte(), 7),
    ),
    "igamma": (lambda: X.abs().half().igamma(X.abs().half()), lambda: X.abs().igamma(X.abs())),
    "native_layer_norm": (lambda: F.layer_norm(X * 1e30, [4]), lambda: F.layer_norm(X * 1e18, [4])),
    "native_group_norm": (lambda: F.group_norm(X.bfloat16() * 1e30, 1), lambda: F.group_norm(X / 0, 1)),
    "grid_sampler_2d": (lambda: sampled(GRID + torch.inf), lambda: sampled(GRID + 9)),
    "upsample_nearest2d_backward": (lambda: resized(1.2), lambda: resized(1.3)),
    "upsample_bilinear2d_backward": (lambda: resized(2.1, "bilinear"), lambda: resized(2.0, "bilinear")),
    "_fft_r2c": (lambda: torch.fft.rfft(X), lambda: torch.hann_window(8)),
}


@pytest.mark.parametrize("op", CALLS)
def test_a_call_that_is_not_modelled(op):
    call, neighbour = CALLS[op]
    with numerics.simulate("pytorch-cuda") as simulation:
        neighbour()
        assert simulation.unmodelled == []
        found = call()
    assert f"aten.{op}.default" in simulation.unmodelled
    torch.testing.assert_close(found, call(), rtol=0, atol=0, equal_nan=True)


def test_the_cpu_has_integer_products():
    with numerics.simulate("pytorch-cpu") as simulation:
        COUNTS @ COUNTS
    assert simulation.unmodelled == []


def test_a_model_that_cuda_would_refuse_does_not_pass():
    report = numerics.compare(lambda x: x @ x, (COUNTS,), backends="sim:pytorch-cuda")
    assert [each.verdict for each in report.results] == ["inconclusive"]
