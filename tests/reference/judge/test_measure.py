import math

import numpy as np
import pytest
import torch

from numerics import NumericsError, measure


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
