import pytest
import torch

from examples.models import encoder
from numerics import NumericsError, compare


@pytest.mark.parametrize("backend", ["sim:pytorch-cpu", "sim:pytorch-cuda@a100", "sim:tensorrt"])
def test_sound_models_pass_and_say_that_it_is_simulated(backend):
    (result,) = compare(*encoder(), backends=backend, dtype="float16").results
    assert (result.verdict, result.basis) == ("pass", "simulated")
    assert result.details["evidence"]


def test_tensorrt_says_which_choice_breaks():
    args = torch.rand(4, 16384), torch.rand(16384, 4)

    def model(a, b):
        return (a @ b).mean(-1)

    (result,) = compare(model, args, backends="sim:tensorrt", dtype="float16", policy="strict").results
    assert result.verdict == "fail"
    assert "float16-matmul" in result.reason
    assert result.details["choices"]["float16-reduce"] == "pass"
    assert compare(model, args, backends="sim:tensorrt+float16-reduce", dtype="float16").verdict == "pass"


def test_what_is_not_modelled_is_no_pass():
    (result,) = compare(torch.linalg.inv, torch.eye(3) * 2, backends="sim:pytorch-cuda").results
    assert (result.verdict, "linalg_inv" in result.reason) == ("inconclusive", True)
    with pytest.raises(NumericsError, match="no model rule"):
        compare(torch.exp, torch.ones(1), backends="sim:default")
