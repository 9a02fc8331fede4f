"""Plain tests that use pytest in every way that a rerun must bear. test_assess.py runs this file."""

import functools
import os
import random
import unittest
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F


def note(name):
    with open(os.path.join(os.path.dirname(__file__), "log"), "a") as log:
        print(name, file=log)


def count(n=4096):
    return torch.ones(n, 2, dtype=torch.half).cumsum(0)[-1, 0]


@torch.library.custom_op("mixed::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    return x / 2


@pytest.fixture
def fresh():
    note("setup")
    yield [torch.rand(3), np.random.rand(), random.random()]
    note("teardown")


@pytest.fixture(scope="module")
def shared():
    return {"count": count(), "uses": []}


@pytest.fixture(scope="module")
def breaks_last():
    yield
    raise RuntimeError("in teardown")


def test_untouched():
    note("untouched")
    torch.testing.assert_close(torch.ones(3).half() * 2 + 1, torch.full((3,), 3.0).half())


def test_fixtures_and_random_numbers(fresh, tmp_path):
    fresh.append(torch.rand(1))
    assert len(fresh) == 4
    assert not list(tmp_path.iterdir())
    (tmp_path / "mark").touch()
    note(f"numbers {fresh}")
    assert torch.ones(4).sum() == 4


def test_blame_among_bystanders():
    x = torch.rand(50).exp().softmax(0).sum()
    total = count()
    assert total + (x / 3).mean().int() == 4096


def test_shared_first(shared):
    assert torch.ones(2).sum() == 2
    shared["uses"].append(1)


def test_shared_later(shared):
    assert shared["count"] == 4096


def test_reruns_left_no_trace(shared):
    assert shared["uses"] in ([], [1])
    assert shared["count"].tolist() == 4096


def test_backward():
    x = torch.ones(4096, 2, dtype=torch.half, requires_grad=True)
    x.cumsum(0).sum().backward()
    assert x.grad[0, 0] == 4096


RUNS = []


def test_flaky():
    RUNS.append(torch.ones(3).sum().item())
    assert len(RUNS) == 1


def test_fails_anyway():
    assert torch.ones(3).sum() == 4


def test_unmodelled():
    assert torch.linalg.inv(torch.eye(2))[0, 0] == 1


MATRIX = torch.rand(8, 8, generator=torch.Generator().manual_seed(0))
INVERSE = torch.linalg.inv(MATRIX)


def test_unmodelled_to_the_last_bit():
    assert torch.equal(torch.linalg.inv(MATRIX), INVERSE)


def test_integer_product():
    assert torch.arange(3) @ torch.arange(3) == 5


def test_uneven_scale():
    assert torch.nn.functional.interpolate(torch.ones(1, 1, 4), scale_factor=1.2).sum() == 4


def test_unmodelled_signs():
    x = torch.tensor([[2.0, 1.0], [1.0, 3.0]])
    assert torch.linalg.svd(x).U[0, 0] < 0


def test_custom_op():
    assert halved(torch.ones(1)) == 0.5


def test_only_shapes():
    note("only shapes")
    assert (count().float() / 3).shape == ()


def test_read_by_numpy():
    assert np.asarray(count()) == 4096


def test_read_through_a_view():
    whole = torch.zeros(2, dtype=torch.half)
    whole[1:].add_(count())
    assert whole.tolist() == [0, 4096]


def test_read_through_shared_memory():
    whole = np.zeros(1, np.float16)
    torch.from_numpy(whole).add_(count())
    assert whole[0] == 4096


def test_small_convolution():
    x, w = torch.randn(1, 3, 8, 8), torch.randn(4, 3, 3, 3)
    assert (F.conv2d(x, w) - F.conv2d(x.double(), w.double())).abs().max() < 1e-4


def test_depthwise_convolution():
    x, w = torch.randn(1, 3, 16, 16), torch.randn(3, 1, 5, 5)
    assert (F.conv2d(x, w, groups=3) - F.conv2d(x.double(), w.double(), groups=3)).abs().max() < 1e-4


@pytest.fixture
def checked_afterwards():
    found = []
    yield found
    assert found[0] == 4096


def test_checked_in_teardown(checked_afterwards):
    checked_afterwards.append(count())


class TestWideTeardown:
    @pytest.fixture(scope="class")
    @classmethod
    def gathered(cls):
        found = []
        yield found
        assert found[0] == 4096

    def test_checked_in_a_wide_teardown(self, gathered):
        gathered.append(count())

    def test_after_the_one_that_gathered(self, gathered):
        pass


def test_complex():
    assert torch.ones(2, dtype=torch.cfloat).sum() == 2


cached_count = functools.cache(count)


def test_cached():
    assert cached_count() == 4096


def test_cached_earlier():
    assert cached_count() == 4096


KEPT = {}


def test_fills_a_dict():
    KEPT.setdefault("count", count())


def test_reads_a_dict():
    assert KEPT["count"] == 4096


def test_fills_a_dict_once():
    if "number" not in KEPT:
        KEPT["number"] = count().item()
    assert KEPT["number"] == 4096


def test_skipped():
    pytest.skip("no reason")


@pytest.mark.xfail(strict=True)
def test_expected_to_fail():
    assert count() == 2048


@pytest.mark.numerics_accept("CPU only")
def test_accepted():
    assert count() == 4096


def test_subtests(subtests):
    for n in (100, 4096):
        with subtests.test(n=n):
            assert count(n) == n


def test_dies_under_simulation():
    if count() != 4096:
        os._exit(1)


def test_needs_no_dispatch_mode():
    assert torch._C._len_torch_dispatch_stack() == 0


def test_a_case(check_numerics):
    check_numerics(lambda x: x.cumsum(0), torch.ones(4096, 2).half())


def test_a_case_and_more(check_numerics):
    assert check_numerics(torch.sin, torch.ones(3) / 3).verdict == "pass"
    assert count() == 4096


def test_in_a_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(count).result() == 4096


@pytest.mark.parametrize("x", [torch.ones(4)])
def test_writes_to_its_parameter(x):
    assert x.add_(1).sum() == 8


@pytest.fixture(scope="module")
def lasting():
    return torch.nn.Linear(2, 1), torch.Generator().manual_seed(0)


def test_uses_up_a_fixture(lasting):
    model, generator = lasting
    model(torch.ones(2)).sum().backward()
    assert model.bias.grad == 1
    assert torch.rand(1, generator=generator) == torch.rand(1, generator=torch.Generator().manual_seed(0))


class TestMethods:
    def test_new_self(self):
        assert not hasattr(self, "seen")
        self.seen = torch.ones(2).sum()


class Unit(unittest.TestCase):
    def setUp(self):
        self.total = count()

    def test_unit(self):
        assert self.total == 4096


def test_last(breaks_last):
    assert torch.ones(2).sum() == 2
