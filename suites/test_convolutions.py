"""Convolutions, with every argument away from its default."""

from functools import partial

from torch import nn
from torch.nn import functional as F

from .cases import SINGLE, Case, Check, aten, call, each_case, layer, single
from .inputs import NAN, channels_last, holding, normal, uniform

IMAGE, KERNEL, BIAS = normal(2, 4, 9, 11), normal(6, 4, 3, 3), normal(6)

CASES = [
    call("conv2d/padding", partial(F.conv2d, padding=1), IMAGE, KERNEL, BIAS),
    call("conv2d/channels-last", F.conv2d, channels_last(IMAGE), channels_last(KERNEL)),
    # Terms of one sign, so that a narrow accumulator stalls.
    call("conv2d/many-channels", F.conv2d, uniform(1, 320, 5, 5), uniform(4, 320, 3, 3, high=0.05)),
    call("conv2d/large-kernel", F.conv2d, uniform(1, 2, 33, 33), uniform(3, 2, 31, 31, high=0.05)),
    call("conv2d/offset", F.conv2d, normal(1, 4, 9, 11, mean=50), KERNEL),
    single(
        "conv2d/stride-dilation",
        partial(F.conv2d, stride=(2, 1), padding=(0, 2), dilation=(1, 2)),
        IMAGE,
        KERNEL,
    ),
    single("conv2d/groups", partial(F.conv2d, groups=2), IMAGE, normal(6, 2, 3, 2), BIAS),
    # An even kernel is padded more on one side.
    single("conv2d/same-even-kernel", partial(F.conv2d, padding="same"), IMAGE, normal(3, 4, 2, 4)),
    single("conv2d/unbatched", F.conv2d, normal(4, 9, 11), KERNEL),
    single("conv2d/nan", F.conv2d, holding(IMAGE, ((0, 1, 4, 5), NAN)), KERNEL),
    layer("conv2d/weights", lambda: nn.Conv2d(16, 16, 3, padding=1), normal(1, 16, 12, 12)),
    layer("conv2d/pointwise", lambda: nn.Conv2d(32, 8, 1), channels_last(normal(2, 32, 5, 5))),
    layer("conv2d/depthwise", lambda: nn.Conv2d(4, 8, 5, stride=2, padding=2, groups=4), IMAGE),
    layer(
        "conv2d/reflect", lambda: nn.Conv2d(4, 3, 3, padding=1, padding_mode="reflect"), IMAGE, dtypes=SINGLE
    ),
    # Compilers fold the norm into the weights, and must carry its epsilon along.
    layer(
        "conv2d/batch-norm-relu",
        lambda: nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8, eps=1e-3), nn.ReLU()),
        IMAGE,
    ),
    call(
        "conv1d/dilation",
        partial(F.conv1d, stride=2, padding=3, dilation=3),
        normal(2, 4, 31),
        normal(6, 4, 3),
        BIAS,
    ),
    call(
        "conv3d/stride",
        partial(F.conv3d, stride=(1, 2, 1), padding=1),
        normal(1, 2, 4, 7, 5),
        normal(3, 2, 2, 3, 3),
    ),
    call(
        "conv_transpose2d/output-padding",
        partial(F.conv_transpose2d, stride=2, padding=1, output_padding=(1, 0)),
        normal(1, 6, 5, 4),
        KERNEL,
        normal(4),
    ),
    layer(
        "conv_transpose1d/groups-dilation",
        lambda: nn.ConvTranspose1d(4, 6, 3, stride=3, groups=2, dilation=2),
        normal(2, 4, 9),
        dtypes=SINGLE,
    ),
    call(
        "convolution/groups",
        lambda x, w, b: aten.convolution(x, w, b, [2, 1], [1, 2], [1, 2], False, [0, 0], 2),
        IMAGE,
        normal(6, 2, 3, 3),
        BIAS,
    ),
    single(
        "convolution/transposed",
        lambda x, w: aten.convolution(x, w, None, [2, 3], [1, 0], [1, 1], True, [1, 2], 2),
        IMAGE,
        normal(4, 3, 3, 2),
    ),
]


@each_case(CASES)
def test_convolution(check_numerics: Check, case: Case, dtype: str) -> None:
    check_numerics(*case.sample(dtype), dtype=dtype)
