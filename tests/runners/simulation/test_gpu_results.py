"""Results that real NVIDIA GPUs gave. Each key is the issue of pytorch/pytorch whose reporter printed it."""

import pytest
import torch
import torch.nn.functional as F
from torch import tensor

from numerics import simulate

BF16 = torch.bfloat16


def negative_nan():
    return tensor([-512], dtype=torch.int16).view(torch.float16)


LITERAL = {
    140796: (lambda: torch.special.xlog1py(tensor(1.9609, dtype=BF16), tensor(41, dtype=BF16)), 7.34375),
    140252: (lambda: tensor(0.0835, dtype=BF16).logit(), -2.390625),
    141802: (lambda: tensor([2.4375, -0.334, -0.3711], dtype=BF16).logcumsumexp(0), [2.4375, 2.5, 2.5625]),
    158419: (lambda: torch.ones(1).half().copysign(negative_nan()), [1]),
    170168: (lambda: torch.linspace(4.3, -3, 50, dtype=torch.int64)[[14, 21]], [1, 0]),
    169058: (lambda: tensor(128.0).to(torch.int8), -128),
    186618: (lambda: tensor([49.5]) / 50, [0.9899999499320984]),
    180156: (lambda: (torch.randn(1000) * 1e19 + 1e20).std(), torch.inf),
    127196: (lambda: tensor([3, 2, 3, 2, 1, 1]).topk(2).indices, [2, 0]),
    103909: (lambda: tensor([1, 2, 3, 3, 2, 1]).argsort(), [5, 0, 1, 4, 2, 3]),
    161841: (lambda: torch.ones(3, 4, dtype=torch.float64).median(1).indices, [0, 0, 0]),
}


def on_gpu(function, *args, **kwargs):
    with simulate("pytorch-cuda", gpu="a100") as simulation:
        result = function(*args, **kwargs)
    assert simulation.unmodelled == []
    return result


def gap_to_the_cpu(*shapes):
    args = [torch.randn(shape) for shape in shapes]
    return F.conv2d(*args, padding=1) - on_gpu(F.conv2d, *args, padding=1)


@pytest.mark.parametrize("issue", LITERAL)
def test_a_printed_result(issue):
    function, printed = LITERAL[issue]
    assert on_gpu(function).tolist() == printed


def test_the_tf32_error_of_issue_50568():
    gap = gap_to_the_cpu((8, 32, 32, 32), (64, 32, 3, 3), (64,))
    assert gap.max().item() == pytest.approx(0.0249, abs=6e-5)


def test_three_channels_get_no_tf32_as_in_issue_70589():
    gap = gap_to_the_cpu((64, 3, 32, 32), (16, 3, 3, 3))
    assert (gap.abs() > 1e-5).float().mean() < 0.08  # The GPU's was 0.03, and TF32 gives nearly 1.


def test_only_the_larger_batch_gets_tf32_as_in_issue_107514():
    torch.manual_seed(42)
    x, weight = torch.randn(8, 64, 16, 16), torch.nn.Conv2d(64, 128, 1, bias=False).weight.detach()
    gap = on_gpu(F.conv2d, x, weight)[0] - on_gpu(F.conv2d, x[:1], weight)[0]
    assert gap[0, 0, :3].tolist() == pytest.approx([9.2685e-05, -2.4992e-04, 1.5020e-04], abs=1e-6)
