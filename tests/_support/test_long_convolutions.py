import pytest
import torch

from numerics._support.long_convolutions import conv1d


@pytest.mark.parametrize(("taps", "padding", "dilation", "has_bias"), [(1, 0, 1, False), (7, 9, 3, True)])
def test_it_gives_what_torch_does(taps, padding, dilation, has_bias):
    torch.manual_seed(0)
    signal, weight = torch.randn(2, 8, 2100).double(), torch.randn(40, 8, taps).double()
    arguments = signal, weight, torch.randn(40).double() if has_bias else None, [1], [padding], [dilation]
    torch.testing.assert_close(conv1d(*arguments), torch.conv1d(*arguments), rtol=0, atol=1e-12)
