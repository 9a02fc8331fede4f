import random

import pytest
import torch

from numerics.linting.passes.arange import integer_arange
from tests.linting.passes.programs import exported, nodes, reloaded


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_range_keeps_every_bit_or_is_left(dtype):
    rng = random.Random(0)
    bounds = [
        (0.0, 5.0, 0.5),
        (3, -4, -0.25),
        (2.0, 2.0, 1.0),
        (0, 1, 0.1),
        (2**24 - 3, 2**24 + 9, 1),
        (0, 5000, 1),
    ]
    for _ in range(25):
        start, step = rng.choice([0, 1, -2.5, 0.3, 1000]), rng.choice([1, -3, 0.125, 0.1, -0.7, 1e-3])
        bounds.append((start, start + step * rng.uniform(0, 70), step))

    def function(x):
        return [torch.arange(*each, dtype=dtype) for each in bounds]

    after = integer_arange(exported(function, torch.ones(1)))
    torch.testing.assert_close(after.module()(torch.ones(1)), function(None), rtol=0, atol=0)
    kinds = [node.meta["val"].dtype for node in nodes(after, "arange")]
    assert kinds[:3] == [torch.int64] * 3
    assert dtype in kinds
    assert "float64" not in after.graph_module.code


def test_ranges_of_a_dynamic_length_and_in_float64():
    def function(x):
        n = x.shape[0]
        fixed = (
            (torch.arange(10).double() * 0.5 + 1).float(),
            torch.arange(0, 5, 0.5, dtype=torch.float64).half(),
        )
        left = (
            torch.arange(0, n, 0.1),
            torch.arange(n, dtype=torch.bfloat16),
            torch.arange(3, dtype=torch.float64),
        )
        return x + torch.arange(n, dtype=torch.float32), torch.arange(n, -1, -0.75), *fixed, *left

    after = reloaded(integer_arange(exported(function, torch.ones(4), dynamic=True)))
    assert [node.meta["val"].dtype == torch.int64 for node in nodes(after, "arange")].count(False) == 3
    for length in (2, 5, 700):
        x = torch.ones(length)
        torch.testing.assert_close(after.module()(x), function(x), rtol=0, atol=0)
