import math

import pytest
import torch

from numerics import NumericsError, assert_close


def test_a_failure_says_observed_allowed_and_the_rule():
    x = torch.randn(100)
    assert_close(x.exp(), x.double().exp(), op="exp")
    with pytest.raises(
        AssertionError, match=r"(?s)observed error .* allowed .*default.toml:\d+ rule \"pointwise\""
    ):
        assert_close(x.exp() * (1 + 3e-6), x.double().exp(), op="exp")


def test_the_tolerance_follows_the_op_and_its_data():
    x = torch.randn(4096)
    x = torch.cat([x, -x.flip(0) * (1 + 1e-6)])
    assert_close(x.sum(), x.double().sum(), op="sum", args=(x,))
    with pytest.raises(AssertionError, match="args="):
        assert_close(x.sum() + 1e-4, x.double().sum(), op="sum")
    with pytest.raises(AssertionError):
        assert_close(x.sum() + 1, x.double().sum(), op="sum", args=(x,))
    with pytest.raises(AssertionError):
        assert_close(torch.nextafter(x, x + 1), x, op="permute")


def test_a_policy_overrides(policy_file):
    policy = policy_file('[[rule]]\nop = "exp"\nrtol = 0.1')
    assert_close(torch.tensor(1.05), 1.0, op="exp", policy=policy)
    with pytest.raises(AssertionError, match=r"policy\.toml:2"):
        assert_close(torch.tensor(1.15), 1.0, op="exp", policy=policy)


@pytest.mark.parametrize(
    ("actual", "expected", "word"),
    [
        (torch.ones(2, 1), torch.ones(2), "shape"),
        (torch.ones(2), torch.ones(2).half(), "dtype"),
        (torch.ones(2), torch.ones(2).long(), "dtype"),
        (torch.tensor([math.nan]), torch.ones(1), "nan"),
        (torch.tensor([math.inf]).half(), torch.tensor([1e5]), "inf"),
        (torch.tensor([2**62]), torch.tensor([2**62 + 1]), "equal"),
        ({"a": torch.ones(1)}, {"b": torch.ones(1)}, "structures"),
        ((torch.ones(1), [torch.ones(1)]), (torch.ones(1), [torch.zeros(1)]), r"\[1\]\[0\]"),
        ([], [], "nothing"),
    ],
)
def test_what_is_never_close(actual, expected, word):
    with pytest.raises(AssertionError, match=word):
        assert_close(actual, expected)


def test_an_unclassified_op_is_refused():
    with pytest.raises(NumericsError, match="no class"):
        assert_close(torch.ones(1), torch.ones(1), op="linalg_eig")


@pytest.mark.parametrize(("fill", "count"), [(-1e9, 1), (-65504.0, 2000)])
def test_huge_values_widen_no_other_elements_tolerance(fill, count):
    x, huge = torch.randn(1000), torch.full([count], fill)
    expected = torch.cat([x, huge]).double()
    assert_close(torch.cat([x + 1e-6, huge]), expected)
    with pytest.raises(AssertionError, match="not close"):
        assert_close(torch.cat([x + 1e-3, huge]), expected)


def test_nested_structures_are_paired_by_name():
    a, b, top = torch.ones(2), torch.zeros(2), torch.arange(3.0).topk(2)
    assert_close(({"a": a, "b": b}, top), ({"b": b, "a": a}, tuple(top)))
    with pytest.raises(AssertionError, match="not close"):
        assert_close(({"a": a, "b": b}, top), ({"b": a, "a": b}, tuple(top)))
    for other in [({"b": a, "c": b},), ([a, b],), (a, b)]:
        with pytest.raises(AssertionError, match="structures differ"):
            assert_close(({"a": a, "b": b},), other)


@pytest.mark.parametrize("turn", [lambda x: x, lambda x: x.T, lambda x: x.view(10, 10, 5).permute(0, 2, 1)])
def test_large_columns_hide_no_small_one(turn):
    expected = torch.cat([torch.rand(100, 4) * 640, torch.rand(100, 1)], 1).double()
    actual = expected.bfloat16()
    assert_close(turn(actual), turn(expected))
    actual[:, 4] *= 0.9
    with pytest.raises(AssertionError, match="not close"):
        assert_close(turn(actual), turn(expected))


@pytest.mark.parametrize("rows", [1, 2, 3, 16])
def test_a_column_that_is_small_by_luck_raises_no_alarm(rows):
    x, y = torch.randn(rows, 256), torch.randn(256, 4000)
    assert_close(x @ y, x.double() @ y.double())
