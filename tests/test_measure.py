import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from numerics import NumericsError, assert_close, measure
from numerics.simulation.rounding import round_to


@pytest.mark.parametrize("shape", [(), (5,), (3, 70_001), (700, 300)])
@pytest.mark.parametrize("scale", [1.0, 1e-200, 1e200])
def test_agrees_with_the_definitions(shape, scale):
    expected = torch.randn(shape, dtype=torch.float64)
    actual = expected + 0.01 * torch.randn(shape, dtype=torch.float64)
    if len(shape) == 2:
        actual = actual.t().contiguous().t()
    found = measure(actual * scale, expected * scale)
    error = (actual - expected).abs()
    assert found.relative_l2 == pytest.approx(float(error.norm() / expected.norm()))
    assert found.cosine == pytest.approx(float((actual * expected).sum() / actual.norm() / expected.norm()))
    assert found.max_abs_error / scale == pytest.approx(float(error.max()))
    assert error[found.worst.index] == error.max()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_neighbours_are_one_ulp_apart(dtype):
    values = torch.tensor([0.0, 1.0, 1000.0], dtype=dtype)
    assert measure(torch.nextafter(values, values + 100), values).max_ulp == 1


def test_nan_and_inf_must_match():
    values = torch.tensor([1.0, math.nan, math.inf, -math.inf])
    assert measure(values, values).relative_l2 == 0
    found = measure(values.abs(), values)
    assert (found.nonfinite_mismatches, found.worst.index, found.relative_l2) == (1, (3,), math.inf)
    assert math.isnan(found.cosine)


def test_odd_inputs():
    assert measure(torch.empty(0, 3), torch.empty(0, 3)).worst is None
    assert measure(torch.tensor([2**62 + 1]), torch.tensor([2**62])).max_abs_error == 1
    assert measure(torch.tensor([True, False]), np.array([True, True])).max_abs_error == 1
    assert measure(torch.tensor([1 + 2j]), torch.tensor([1 + 3j])).max_abs_error == 1
    assert (measure(torch.ones(2), torch.zeros(2)).relative_l2, measure([0.0], [1.0]).cosine) == (math.inf, 0)
    with pytest.raises(NumericsError, match="shapes differ"):
        measure(torch.ones(2, 1), torch.ones(2))


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.floats(-1e5, 1e5) | st.floats(-1e-4, 1e-4) | st.floats())
def test_rounding_matches_numpy(value):
    with np.errstate(over="ignore"):
        wanted = np.float64(value).astype(np.float16)
    np.testing.assert_equal(round_to(torch.tensor(value, dtype=torch.float64), "float16").item(), wanted)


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


@pytest.mark.parametrize("noise", [0.0, 1e-7, 1e-3, 10.0])
def test_large_float32_tensors_measure_as_widened_ones_do(noise):
    expected = torch.randn(2**22 + 5)
    expected[:70_000], expected[100_000], expected[200_000] = 0, math.inf, 0
    actual = expected * (1 + noise * torch.rand(len(expected)))
    narrow, wide = measure(actual, expected), measure(actual, expected.double())
    assert narrow.worst == wide.worst
    assert narrow.max_ulp == pytest.approx(wide.max_ulp)
    assert narrow.relative_l2 == pytest.approx(wide.relative_l2, rel=1e-4)
    assert 1 - narrow.cosine == pytest.approx(1 - wide.cosine, rel=1e-3, abs=1e-14)


@pytest.mark.parametrize(("fill", "count"), [(-1e9, 1), (-65504.0, 2000)])
def test_huge_values_widen_no_other_elements_tolerance(fill, count):
    x, huge = torch.randn(1000), torch.full([count], fill)
    expected = torch.cat([x, huge]).double()
    assert_close(torch.cat([x + 1e-6, huge]), expected)
    with pytest.raises(AssertionError, match="not close"):
        assert_close(torch.cat([x + 1e-3, huge]), expected)
