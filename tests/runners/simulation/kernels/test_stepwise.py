"""Values that follow from the source of CUDA's pointwise kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch import inf, tensor

from numerics import simulate

aten = torch.ops.aten


def half(*values):
    return tensor(values, dtype=torch.float16)


def on_gpu(function):
    with simulate("pytorch-cuda") as simulation:
        result = function()
    assert simulation.unmodelled == []
    return result


VALUES = {
    "70,000 overflows on the way": (lambda: half(70, 1.2344).round(decimals=3), [inf, 1.234375]),
    "negative decimals": (lambda: half(1250, 1350).round(decimals=-2), [1200, 1400]),
    "1024.999 is rounded up first": (lambda: half(1026).div(half(1.001), rounding_mode="trunc"), [1025]),
    "but not by a number": (lambda: half(1026).div(1.0009765625, rounding_mode="trunc"), [1024]),
    "nor for a floor": (lambda: half(1026).div(half(1.001), rounding_mode="floor"), [1024]),
    "the square overflows": (lambda: half(300, 2) ** -2, [0, 0.25]),
    "the outer product overflows": (lambda: torch.addr(half(-6e4), half(300), half(300)), [[inf]]),
    "beta of 0 hides a NaN": (lambda: torch.addr(half(torch.nan), half(3), half(2), beta=0), [[6]]),
    "the square of tanh is rounded": (lambda: aten.tanh_backward(half(1), half(1 - 2**-7)), [2**-6]),
    "0.3 is held as 0.30005": (lambda: F.threshold(half(0.3, 0.5), 0.3, 7), [7, 0.5]),
    "and so for its gradient": (lambda: aten.threshold_backward(half(1, 1), half(0.3, 0.5), 0.3), [0, 1]),
    "five times a sixth": (lambda: F.hardsigmoid(tensor([2.0, -4, 4])), [0.8333333730697632, 0, 1]),
    "the first copy wins": (
        lambda: tensor([0, 0]).index_copy(0, tensor([1, 1]), tensor([2**40 + 1, 6])),
        [0, 2**40 + 1],
    ),
}


@pytest.mark.parametrize("name", VALUES)
def test_a_value(name):
    function, expected = VALUES[name]
    assert on_gpu(function).tolist() == expected


def calls(dtype):
    x = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0)).to(dtype)
    return {
        "activations": lambda: (F.hardswish(x), F.logsigmoid(x), F.celu(x, 2), F.celu_(x.clone(), 2)),
        "functions": lambda: (x.asinh(), (x.abs() + 1).acosh(), x.tanh().erfinv(), x.hypot(x.mT), x.lgamma()),
        "made of ops": lambda: (x.ldexp(x.mT), (x.abs() + 2).mvlgamma(3), x.ldexp(x.int())),
        "windows": lambda: [
            getattr(torch, f"{name}_window")(9, dtype=dtype) for name in ("hann", "hamming", "blackman")
        ],
        "frequencies": lambda: (torch.fft.fftfreq(7, dtype=dtype), torch.fft.rfftfreq(7, 3, dtype=dtype)),
        "grid": lambda: F.affine_grid(x[:, 0, :2, :3], x.shape, align_corners=False),
        "antialias": lambda: [F.interpolate(x, 5, mode=m, antialias=True) for m in ("bilinear", "bicubic")],
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", calls(torch.float32))
def test_the_function_is_kept(name, dtype):
    call = calls(dtype)[name]
    torch.testing.assert_close(on_gpu(call), call())


def test_an_op_that_both_devices_make_of_other_ops_gives_the_cpus_result():
    x = torch.randn(99).half()
    assert torch.equal(on_gpu(lambda: x.ldexp(x.flip(0))), x.ldexp(x.flip(0)))
