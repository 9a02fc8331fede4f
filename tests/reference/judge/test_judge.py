import math

import pytest
import torch

from examples.models import encoder
from tests import faults
from tests.comparison.models import result
from tests.doubles import require, secretly_wide


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", secretly_wide])
def test_running_wider_is_no_pass_where_it_hides_a_fault(backend):
    require(backend)
    found = result(*faults.square_overflow(), backends=backend, dtype="float16")
    if found.verdict != "fail":  # On a processor with float16 arithmetic, the overflow is real.
        assert (found.verdict, found.ran_dtype) == ("inconclusive", "float32")
    assert result(*encoder(), backends=backend, dtype="float16").verdict == "pass"


def test_passes_that_would_say_nothing():
    def clobbering(module, inputs):
        return lambda x: (module(x)[0], x.zero_())[:1]

    assert result(lambda x: x * 2, torch.randn(8), backends=clobbering).verdict == "fail"
    assert result(torch.tanh, torch.full((8,), math.nan)).verdict == "inconclusive"
    assert result(lambda x: (1 + x).log(), torch.rand(100) * 1e-9, dtype="bfloat16").verdict == "fail"
    found = result(lambda x: x + 200 - 200, torch.randn(256), dtype="float16", backends=secretly_wide)
    assert (found.verdict, found.ran_dtype) == ("inconclusive", "float32")
