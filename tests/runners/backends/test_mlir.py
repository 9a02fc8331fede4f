import sys

import pytest
import torch

from numerics import compare
from numerics.runners.backends import base, mlir_lowering
from tests.doubles import job_of, require


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is set on Linux only")
def test_a_lowering_that_never_ends_is_stopped(monkeypatch):
    require("mlir")
    monkeypatch.setattr("torch_mlir.fx.export_and_import", lambda *args, **options: bytearray(64 << 30))
    with pytest.raises(base.BackendError, match="does not end"):
        mlir_lowering.lower(job_of(torch.exp, torch.ones(1)))
    assert torch.empty(4 << 30, dtype=torch.uint8).numel()


def test_mlir_names_the_op_that_it_cannot_lower():
    require("mlir")
    (result,) = compare(lambda x: x.cummax(0).values, torch.rand(4), backends="mlir").results
    assert (result.stage, "cummax" in result.reason) == ("compile", True)


def test_mlir_keeps_float64():
    require("mlir")
    assert (
        compare(lambda x: x * x + x, torch.randn(50).double(), backends="mlir").results[0].relative_l2 < 1e-15
    )
