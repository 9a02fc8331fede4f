import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from numerics._support.formats.rounding import round_to


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.floats(-1e5, 1e5) | st.floats(-1e-4, 1e-4) | st.floats())
def test_rounding_matches_numpy(value):
    with np.errstate(over="ignore"):
        wanted = np.float64(value).astype(np.float16)
    np.testing.assert_equal(round_to(torch.tensor(value, dtype=torch.float64), "float16").item(), wanted)
