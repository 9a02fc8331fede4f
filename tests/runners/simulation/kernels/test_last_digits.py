"""The kernels that printed results called for, on inputs other than the printed ones."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import inf, nan, tensor

from numerics import simulate
from numerics.policy.arithmetic import Arithmetic
from numerics.runners.simulation.summation import scan


def on_gpu(function, *args, **kwargs):
    with simulate("pytorch-cuda", gpu="a100") as simulation:
        result = function(*args, **kwargs)
    assert simulation.unmodelled == []
    return result


@pytest.mark.parametrize("count", [1, 2, 63, 64, 65, 64 * 32 + 1, 64 * 70 + 9])
def test_a_tiled_scan_takes_each_term_once(count):
    values = torch.randint(-9, 10, (3, count)).float()
    how = Arithmetic(accumulate="float32", order="tiled", block=32, run=2)
    assert torch.equal(scan(values, how), values.cumsum(-1))


@pytest.mark.parametrize(
    ("dtype", "run"), [(torch.float16, 30), (torch.bfloat16, 30), (torch.float32, 15), (torch.float64, 7)]
)
def test_one_thread_of_a_scan_loses_small_terms_that_the_next_keeps(dtype, run):
    small = torch.finfo(dtype).eps / 2
    sums = on_gpu(torch.cumsum, tensor([1] + [small] * 2 * run, dtype=dtype), 0)
    assert (sums[: 2 * run] == 1).all()
    assert sums[-1] > 1


@pytest.mark.parametrize("order", [0, 1, 2, 3, 6])
def test_polygamma_stays_close_to_the_cpus_and_keeps_its_poles(order):
    x = torch.cat([torch.logspace(-3, 6, 200), torch.arange(-6.0, 11), -torch.arange(20) - 0.3])
    x = torch.cat([x, tensor([-0.0, inf, -inf, nan])])
    torch.testing.assert_close(on_gpu(x.polygamma, order), x.polygamma(order), equal_nan=True)


def test_zeta_broadcasts_and_keeps_its_special_values():
    power, start = tensor([0.5, 1, 2, 2.5, 30, nan])[:, None], tensor([-2, -1.25, 0, 0.5, 3, 1e4, nan])
    for args in ((power, start), (2.0, start), (power, 1.5)):
        torch.testing.assert_close(
            on_gpu(torch.special.zeta, *args), torch.special.zeta(*args), equal_nan=True
        )


def test_a_sum_of_too_many_terms_is_not_modelled():
    with simulate("pytorch-cuda") as simulation:
        tensor([-5000.5]).polygamma(2)
    assert simulation.unmodelled == ["aten.polygamma.default"]


@pytest.mark.parametrize("function", [torch.log2, torch.log10])
def test_a_float64_logarithm_is_within_a_step_of_the_cpus(function):
    x = torch.cat([torch.randn(500, dtype=torch.float64).mul(9).exp(), tensor([0, 1, -1, inf, nan])])
    result = on_gpu(function, x)
    torch.testing.assert_close(result, function(x), rtol=2**-52, atol=0, equal_nan=True)
    assert (result != function(x))[:500].any()


def test_a_square_root_is_correctly_rounded():
    x = torch.rand(4000)
    assert on_gpu(x.sqrt).tolist() == tensor([math.sqrt(each) for each in x.tolist()]).tolist()


@pytest.mark.parametrize(
    ("function", "negative"),
    [
        (torch.maximum, [1, 0, 0]),
        (torch.fmax, [1, 0, 0]),
        (torch.minimum, [1, 1, 1]),
        (torch.fmin, [1, 1, 1]),
    ],
)
def test_a_negative_zero_is_the_smaller(function, negative):
    first, second = tensor([-0.0, -0.0, 0.0, 2, nan]), tensor([-0.0, 0.0, -0.0, 3, 1])
    result = on_gpu(function, first, second)
    assert result[:3].signbit().tolist() == negative
    torch.testing.assert_close(result, function(first, second), equal_nan=True)


def test_a_0d_tensor_is_rounded_and_a_number_is_not():
    x = tensor([100.0], dtype=torch.float16)
    assert on_gpu(torch.div, x, tensor(100_000)) == 0
    assert on_gpu(torch.div, x, 100_000) > 0


def test_an_infinite_tap_meets_the_padding_unless_the_kernel_is_depthwise():
    weight = tensor([inf, 1, 1]).expand(2, 1, 3)
    assert on_gpu(F.conv1d, torch.ones(1, 1, 3), weight, padding=1)[0, :, 0].isnan().all()
    finite = on_gpu(F.conv1d, torch.ones(1, 2, 3), weight, padding=1, groups=2)
    torch.testing.assert_close(
        finite, F.conv1d(torch.ones(1, 2, 3), weight, padding=1, groups=2), equal_nan=True
    )


def test_channels_last_pooling_multiplies_by_a_rounded_share():
    x = torch.full((1, 2, 6, 6), 3.0, dtype=torch.bfloat16)
    x[..., ::3, ::3] = 7  # Each window sums to 31, and bfloat16 holds 1/9 as 0.111328125.
    with simulate("pytorch-cuda"):
        plain, last = (
            torch.nn.functional.adaptive_avg_pool2d(each, 2)
            for each in (x, x.contiguous(memory_format=torch.channels_last))
        )
    assert (plain.unique().tolist(), last.unique().tolist()) == ([3.4375], [3.453125])
