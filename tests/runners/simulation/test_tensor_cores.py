from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from numerics import NumericsError, simulate
from numerics.runners.simulation.tensor_cores import tensor_core_dot
from tests.doubles import ROOT

MEASURED = Path(ROOT.parent / "shared" / "tensor-core" / "measured.npz")


@pytest.mark.skipif(not MEASURED.exists(), reason="the GPU measurements are not distributed with the project")
def test_tensor_cores_match_the_gpus_bit_for_bit():
    with np.load(MEASURED) as sets:
        assert len(sets.files) == 18
        for name in sets.files:
            table, (gpu, factors, result) = torch.from_numpy(sets[name]), name.split("_")
            a, b = table[:, :-2].chunk(2, 1)
            got = tensor_core_dot(a, b, table[:, -2], gpu=gpu, input=factors, output=result)
            assert torch.equal(got.view(torch.int32), table[:, -1].view(torch.int32)), name


def test_tensor_cores_on_odd_input():
    a = torch.tensor([[1.0, torch.inf], [0, 0], [torch.inf, -torch.inf]])
    got = tensor_core_dot(a, torch.ones(3, 2), torch.zeros(3), gpu="A100", input="bf16", output="fp32")
    assert str(got.tolist()) == "[inf, 0.0, nan]"
    with pytest.raises(NumericsError, match="v100 has no"):
        tensor_core_dot(a, a, torch.zeros(3), gpu="v100", input="tf32", output="fp32")


@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_products_use_tensor_cores_when_asked(model_policy, gpu):
    policy = model_policy(
        'class = ["matmul", "convolution"]\naccumulate = "float32"\ntf32 = true\ntensor_cores = true'
    )
    a, b = torch.randn(40, 36), torch.randn(36)
    wanted = tensor_core_dot(a, b.expand(40, 36), torch.zeros(40), gpu=gpu, input="tf32", output="fp32")
    with simulate(policy, gpu=gpu):
        assert torch.equal(a @ b, wanted)
        assert torch.equal(F.conv2d(a.view(40, 4, 3, 3), b.view(1, 4, 3, 3)).flatten(), wanted)
