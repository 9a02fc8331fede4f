"""Plain tests, one for each way in which the CPU and CUDA differ, and a near miss of each.

test_assess.py runs this file. It knows nothing of the plugin, and some of its tests fail on the CPU.
"""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

both = pytest.mark.parametrize("near", [False, True], ids=["hit", "miss"])
half, double = torch.float16, torch.float64


@pytest.fixture(autouse=True)
def _seed():
    torch.default_generator.manual_seed(0)


def error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


def share_rounded_once(actual, expected):
    return float((actual == expected.to(actual.dtype)).double().mean())


@both
def test_var(near):
    x = torch.randn(64, 1000) + (0 if near else 3000)
    assert error(x.var(1), x.double().var(1)) < (1e-5 if near else 1e-7)


@both
def test_cumsum(near):
    assert torch.ones(1000 if near else 4096, 2, dtype=half).cumsum(0)[-1, 0] == (1000 if near else 4096)


@both
def test_cumprod(near):
    x = (1 + torch.randn(500, 32) / 100).half()
    assert error(x.cumprod(0), x.double().cumprod(0)) < (5e-2 if near else 5e-4)


@both
def test_batch_norm(near):
    x = torch.randn(64, 32, 64) + 1000
    running = torch.zeros(32), torch.ones(32)
    _, _, rstd = torch.native_batch_norm(x, None, None, *running, True, 0.1, 1e-5)
    assert error(rstd, (x.double().var((0, 2), correction=0) + 1e-5).rsqrt()) < (1e-3 if near else 1e-7)


@both
def test_scatter_add(near):
    count = 1000 if near else 4096
    total = torch.zeros(2, dtype=half).scatter_add(
        0, torch.zeros(count).long(), torch.ones(count, dtype=half)
    )
    assert total[0] == count


@both
def test_index_add(near):
    count = 1000 if near else 4096
    total = torch.zeros(2, 4, dtype=half).index_add(
        0, torch.zeros(count).long(), torch.ones(count, 4, dtype=half)
    )
    assert total[0, 0] == count


@both
def test_group_norm(near):
    x = (torch.randn(2, 8, 64) + (0 if near else 100)).half()
    assert error(F.group_norm(x, 2), F.group_norm(x.double(), 2)) < 1e-3


@both
def test_convolution_tf32(near):
    x, w = torch.randn(4, 32, 16, 16), torch.randn(32, 32, 3, 3)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=not near):
        assert error(F.conv2d(x, w), F.conv2d(x.double(), w.double())) < 1e-5


@both
def test_convolution_bias(near):
    x, w = (torch.rand(1, 8, 8, 8) + 10).half(), (torch.rand(1, 8, 3, 3) + 1).half()
    bias = torch.tensor([0.0 if near else -1130.0], dtype=half)
    assert error(F.conv2d(x, w, bias), F.conv2d(x.double(), w.double(), bias.double())) < 1e-3


@both
def test_matmul(near):
    a, b = torch.randn(16, 256 if near else 8192).half(), torch.randn(256 if near else 8192, 16).half()
    assert share_rounded_once(a @ b, a.double() @ b.double()) > 0.95


@both
def test_prod(near):
    x = (1 + torch.randn(16, 1024) / 100).half()
    assert error(x.prod(1), x.double().prod(1)) < (0.2 if near else 1e-3)


@both
def test_log_softmax(near):
    assert torch.zeros(7000 if near else 70000, dtype=half).log_softmax(0).isfinite().all()


@both
def test_sum_threads(near):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        ones = torch.ones(30000 if near else 70000, dtype=half)
        assert torch.cat([ones, -ones]).sum() == 0
    finally:
        torch.set_num_threads(threads)


@both
def test_group_norm_channels_last(near):
    x = (torch.randn(2, 8, 16, 16) + 100).to(
        memory_format=torch.contiguous_format if near else torch.channels_last
    )
    assert error(F.group_norm(x, 2), F.group_norm(x.double(), 2)) < 1e-4


@both
def test_adaptive_avg_pool3d(near):
    x = torch.rand(1, 4, 16, 16, 16).half()
    assert error(F.adaptive_avg_pool3d(x, 2), F.adaptive_avg_pool3d(x.double(), 2)) < (1e-1 if near else 5e-4)


@both
def test_upsample(near):
    x, size = torch.randn(1, 2, *[16 if near else 50] * 2).half(), 37 if near else 137
    assert share_rounded_once(*(F.interpolate(each, size, mode="bilinear") for each in (x, x.double()))) > 0.9


@both
def test_add_scalar(near):
    x, scalar = torch.randn(1000).half(), 0.5 if near else 0.1
    assert share_rounded_once(x + scalar, x.double() + scalar) > 0.99


@both
def test_mean_order(near):
    x = 100 + 100 * torch.rand(3, 4, 256, 1024)
    assert error(x.mean(), x.double().mean()) < (1e-2 if near else 1e-6)


@both
def test_sum_order(near):
    x = torch.randint(9, (1000,)).float() if near else torch.rand(100_000)
    assert error(x.sum(), x.double().sum()) < 3e-7


@both
def test_linalg_vector_norm_order(near):
    x = torch.rand(16, 20_000)
    assert error(x.norm(dim=1), x.double().norm(dim=1)) < (1e-4 if near else 6e-7)


@both
def test_matmul_order(near):
    a, b = torch.rand(16, 20_000), torch.rand(20_000, 16)
    assert error(a @ b, a.double() @ b.double()) < (1e-4 if near else 1e-6)


@both
def test_arange(near):
    step = 0.5 if near else 0.1
    assert share_rounded_once(torch.arange(0, 1.4, step), torch.tensor(np.arange(0, 1.4, step))) > 0.9


@both
def test_div(near):
    x, divisor = torch.rand(100), 4 if near else 255
    assert (x / divisor).tolist() == (x.numpy() / np.float32(divisor)).tolist()


@both
def test_exp(near):
    x = torch.randn(1000)
    assert (x.exp().double() / x.double().exp() - 1).abs().max() < (1e-6 if near else 1.2e-7)


@both
def test_to_int(near):
    assert torch.tensor([-5.5 if near else float("inf")]).int() < 0


@both
def test_topk(near):
    assert (torch.arange(1000, 0, -1) if near else torch.zeros(1000)).float().topk(3).indices.tolist() == [
        0,
        1,
        2,
    ]


@both
def test_sort(near):
    assert torch.zeros(8).sort(stable=near).indices.tolist() == list(range(8))


@both
def test_layer_norm(near):
    x = torch.randn(4, 8, dtype=torch.float32 if near else half)
    assert torch.native_layer_norm(x, [8], None, None, 1e-5)[1].dtype == x.dtype


@both
def test_avg_pool3d(near):
    assert F.avg_pool3d(torch.ones(1, 1, 4, 4, 4, dtype=torch.float32 if near else half), 2).eq(1).all()


@both
def test_logsumexp_weak(near):
    assert torch.zeros(7000 if near else 70000, dtype=half).logsumexp(0).isfinite()


@both
def test_linspace_weak(near):
    end = 64 if near else 0.7
    assert (
        share_rounded_once(torch.linspace(0, end, 65, dtype=half), torch.tensor(np.linspace(0, end, 65)))
        > 0.95
    )


@both
def test_index_add_1d(near):
    values = torch.tensor([1.0] * 64 + [64.0 if near else 2048.0], dtype=half)
    assert torch.zeros(1, dtype=half).index_add(0, torch.zeros(65).long(), values) == (128 if near else 2112)


@both
def test_div_of_integers(near):
    pixels, divisor = torch.arange(256, dtype=torch.uint8), 256 if near else 255
    assert (pixels / divisor).tolist() == (pixels.numpy() / np.float32(divisor)).tolist()


@both
def test_sort_of_integers(near):
    assert (torch.arange(10) * near).argsort().tolist() == list(range(10))


@both
def test_scatter_repeated(near):
    assert torch.zeros(2).scatter(0, torch.tensor([near, 0]).long(), torch.tensor([1.0, 2.0]))[0] == 2


@both
def test_matmul_in_a_gru(near):
    gru, x = torch.nn.GRU(64, 64).requires_grad_(False), torch.randn(4, 8, 64)
    assert error(gru(x)[0], gru.double()(x.double())[0]) < (1e-2 if near else 1e-5)
