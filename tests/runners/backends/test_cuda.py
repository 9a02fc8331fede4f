import pytest
import torch
from torch import nn

from numerics import load_policy
from numerics.runners.backends import cuda
from numerics.runners.backends.cuda_flags import set_flags
from numerics.runners.backends.options import RuntimeFlags
from numerics.runners.runner import Runner
from tests.doubles import job_of


@pytest.mark.parametrize(("policy", "allowed"), [("default", False), ("relaxed", True)])
def test_cuda_flags_follow_the_policy(policy, allowed, torch_flags):
    job = job_of(nn.Linear(2, 2), torch.ones(2))
    flags = set_flags(Runner(cuda.Cuda(), load_policy(policy), 0, 60).options(job.program))
    assert flags["cuda.matmul.allow_tf32"] is flags["cudnn.allow_tf32"] is allowed
    assert flags["cuda.matmul.allow_bf16_reduced_precision_reduction"] is False


def test_convolutions_do_not_inherit_tf32_from_the_whole_process(torch_flags, monkeypatch):
    monkeypatch.setattr(torch_flags, "fp32_precision", "tf32")
    assert not any(on for name, on in set_flags(RuntimeFlags()).items() if "tf32" in name)
    assert torch_flags.cudnn.conv.fp32_precision == torch_flags.cudnn.rnn.fp32_precision == "ieee"


def test_a_program_moves_to_a_device_whole():
    layer = nn.Linear(2, 2)
    job = job_of(lambda x: layer(x) + torch.arange(2) + torch.tensor([1.0, 2.0]), torch.ones(2))
    (output,) = job.program.module_on(torch.device("meta"))(torch.ones(2, device="meta"))
    assert output.is_meta
