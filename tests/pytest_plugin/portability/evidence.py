"""Plain tests where CUDA differs in more than arithmetic, and near misses. test_assess.py runs this file."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FIRST = pytest.approx(1.5410, abs=1e-3)
TALL = torch.tensor([[1.0, 0], [0, 2], [1, 1]])


@contextlib.contextmanager
def deterministic(**options):
    torch.use_deterministic_algorithms(True, **options)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@torch.library.custom_op("evidence::copied", mutates_args=(), device_types="cpu")
def copied(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


def test_no_kernel():
    assert torch.histogram(torch.arange(4.0), 2).hist.tolist() == [2, 2]


def test_no_kernel_for_shapes():
    assert torch.histogramdd(TALL, [2, 2]).hist.shape == (2, 2)


def test_no_kernel_in_inference_mode():
    with torch.inference_mode():
        test_no_kernel_for_shapes()


def test_no_sparse_kernel():
    assert torch.sparse.mm(TALL.to_sparse_csr(), torch.eye(2), "amax").shape == (3, 2)


def test_falls_back():
    try:
        counts = torch.histogram(torch.ones(4), 1).hist
    except NotImplementedError:
        counts = torch.tensor([4.0])
    assert counts.tolist() == [4]


def test_kernel_left_on_the_cpu():
    assert torch.histogram(torch.arange(4.0), 2).hist.to(DEVICE).tolist() == [2, 2]


def test_kernels_chosen_for_the_cpu():
    x = torch.ones(1, 1, 4, 8, requires_grad=True)
    F.scaled_dot_product_attention(x, x, x).sum().backward()
    assert torch.nn.LSTM(8, 2)(x[0])[0].shape == (1, 4, 2)


def test_integer_shapes():
    assert (torch.ones(2, 2).long() @ torch.ones(2, 2).long()).shape == (2, 2)


def test_custom_shapes():
    assert copied(TALL).shape == (3, 2)


def test_driver():
    assert torch.linalg.lstsq(TALL, TALL, driver="gelsd").rank == 2


def test_driver_by_device():
    assert torch.linalg.lstsq(TALL, TALL, driver="gels" if TALL.is_cuda else "gelsd").solution.shape == (2, 2)


def solved(x: torch.Tensor):
    return torch.linalg.lstsq(x, x, driver="gels" if x.is_cuda else "gelsd")[0]


def test_driver_in_a_script():
    scripted = torch.jit.script(solved)
    assert scripted(TALL).shape == (2, 2)


def test_rank_deficient():
    solution = torch.linalg.lstsq(torch.ones(3, 2), torch.ones(3, 1)).solution
    torch.testing.assert_close(solution, torch.full((2, 1), 0.5))


def test_rank_of_the_default_driver():
    assert torch.linalg.lstsq(TALL, TALL).rank.numel() == 1


def test_full_rank():
    torch.testing.assert_close(torch.linalg.lstsq(TALL, TALL).solution, torch.eye(2))


def pools():
    F.adaptive_avg_pool2d(torch.ones(1, 1, 4, 4, requires_grad=True), 3).sum().backward()


def test_forbidden():
    with deterministic():
        pools()


def test_only_warned():
    with deterministic(warn_only=True):
        pools()


def test_disputed():
    with deterministic():
        assert torch.ones(3).cumsum(0).shape == (3,)


def test_forbidden_in_a_case(check_numerics):
    with deterministic():
        check_numerics(lambda x: x.cumsum(0), torch.ones(4))


def test_golden():
    torch.manual_seed(0)
    assert torch.randn(3)[0].item() == FIRST


def test_golden_weights():
    torch.manual_seed(0)
    assert torch.nn.Linear(1, 1).bias.item() == pytest.approx(0.5364, abs=1e-3)


def test_golden_dropout():
    torch.manual_seed(0)
    mask = F.dropout(torch.ones(64)).bool()
    assert mask.equal(torch.empty(64).bernoulli_(0.5, generator=torch.Generator().manual_seed(0)).bool())


@pytest.fixture(scope="module")
def drawn():
    torch.manual_seed(0)
    return torch.randn(3)


def test_golden_fixture(drawn):
    assert drawn[0].item() == FIRST


def test_golden_on_the_device():
    generator = torch.Generator(DEVICE).manual_seed(0)
    assert torch.randn(3, device=DEVICE, generator=generator)[0].item() == FIRST


def test_golden_moved_to_the_device():
    torch.manual_seed(0)
    assert torch.randn(3).to(DEVICE)[0].item() == FIRST


def test_cpu_generator():
    assert torch.randn(3, generator=torch.Generator().manual_seed(0))[0].item() == FIRST


def test_lucky_seed():
    torch.manual_seed(0)
    assert torch.randn(3, device=DEVICE)[0] > 0


def test_any_stream():
    torch.manual_seed(0)
    x = torch.randn(4000)
    assert abs(x.mean()) < 0.1
    assert x.relu().min() == 0


def test_repeatable():
    torch.manual_seed(1)
    first, state, second = torch.rand(5), torch.get_rng_state(), torch.rand(5)
    assert not first.equal(second)
    torch.set_rng_state(state)
    assert torch.rand(5).equal(second)
    torch.manual_seed(1)
    assert torch.rand(5).equal(first)


def test_second_sign():
    assert torch.linalg.eigh(torch.tensor([[1.0, 0], [0, 2]])).eigenvectors[1, 1] > 0


def test_repeated_eigenvalue():
    assert torch.linalg.eigh(torch.eye(2)).eigenvectors[0, 0].abs() == 1


def test_eigenvalue_order():
    assert torch.linalg.eigvals(torch.tensor([[1.0, 0], [0, 2]])).tolist() == [1, 2]


def test_any_decomposition():
    for x in (TALL, torch.eye(3).expand(2, 3, 3), torch.eye(5, 2)):
        u, s, vh = torch.linalg.svd(x)
        torch.testing.assert_close(u[..., : s.shape[-1]] @ s.diag_embed() @ vh, x)
        torch.testing.assert_close(torch.matmul(*torch.linalg.qr(x)), x)


def test_flag_by_monkeypatch(monkeypatch):
    if torch.cuda.is_available():
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    x, w = torch.randn(4, 32, 16, 16), torch.randn(32, 32, 3, 3)
    assert (F.conv2d(x, w) - F.conv2d(x.double(), w.double())).abs().max() < 1e-3


def test_golden_after_another_draw():
    """Other numbers lead it to a draw that the first ones never reach, in the place of one on the CPU."""
    torch.manual_seed(0)
    if torch.randn(3, device=DEVICE)[0].item() != FIRST:
        torch.manual_seed(0)
        assert torch.randn(3, device=DEVICE)[0].item() == FIRST
    torch.randn(3)
