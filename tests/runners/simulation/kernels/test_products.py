import pytest
import torch
import torch.nn.functional as F

from numerics import simulate
from numerics._support.formats.rounding import round_to
from numerics.runners.simulation.device import device_for

CHOICE = "tf32-small-convolution"
LAST = torch.channels_last
CONVOLUTIONS = {
    "large": ((8, 64, 16, 16), (128, 64, 1, 1), {}, "always"),
    "few products": ((1, 64, 16, 16), (128, 64, 1, 1), {}, "by choice"),
    "three channels": ((24, 3, 32, 32), (16, 3, 3, 3), {}, "by choice"),
    "one channel, long filter": ((1, 1, 33, 33), (1, 1, 33, 33), {}, "by choice"),
    "one channel": ((1, 1, 16, 16), (1, 1, 3, 3), {}, "never"),
    "depthwise": ((1, 4, 8, 8), (8, 1, 3, 3), {}, "never"),
    "depthwise, input channels last": ((1, 4, 8, 8), (4, 1, 3, 3), {"input": LAST}, "by choice"),
    "depthwise, filter channels last": ((1, 4, 8, 8), (4, 1, 3, 3), {"weight": LAST}, "by choice"),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_where_a_convolution_uses_tf32(name):
    shape, filters, layouts, expected = CONVOLUTIONS[name]
    x = torch.full(shape, 1 + 2**-12).to(memory_format=layouts.get("input", torch.contiguous_format))
    weight = torch.empty(filters, memory_format=layouts.get("weight", torch.contiguous_format)).fill_(1)
    groups = shape[1] // filters[1]

    def cut(*choices):
        with simulate("pytorch-cuda", choices=choices):
            return bool(F.conv2d(x, weight, groups=groups).eq(weight[0].numel()).all())

    assert (cut(), cut(CHOICE)) == (expected == "always", expected != "never")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert not cut(CHOICE)
    device = device_for("pytorch-cuda")
    args = x, weight, None, [1, 1], [0, 0], [1, 1], False, [0, 0], groups
    site = device.site(torch.ops.aten.convolution.default, args, {}, torch.float32, None)
    assert device.open_choices(site) == ({CHOICE} if expected == "by choice" else set())


def test_tf32_ties_go_away_from_zero():
    edges = [1 + 2**-11, -1 - 2**-11, 3e-42, 3.4028e38, torch.inf, torch.nan]
    x = torch.cat([torch.tensor(edges), torch.randn(500)])
    with simulate("pytorch-cuda", choices=CHOICE):
        got = F.conv1d(x[None, None], torch.ones(2, 1, 1))[0, 0]
    assert got[:2].tolist() == [1 + 2**-10, -1 - 2**-10]
    expected = round_to(x.double(), "tf32", "nearest_away").float()
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
