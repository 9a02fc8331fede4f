"""Pooling. Its edges are where runtimes differ: padding, `ceil_mode` and uneven windows."""

from functools import partial
from typing import Any

from torch.nn import functional as F

from .cases import HALVES, Case, Check, aten, call, each_case, single
from .inputs import INF, NAN, channels_last, distinct, holding, normal, uniform

LINE, IMAGE, VOLUME = distinct(2, 3, 17), distinct(2, 3, 10, 11), distinct(1, 2, 6, 7, 8)
EDGES: dict[str, Any] = {"kernel_size": 3, "stride": 2, "padding": 1}

CASES = [
    call("avg_pool2d/padding", partial(F.avg_pool2d, **EDGES), IMAGE),
    call(
        "avg_pool2d/large-window",
        partial(F.avg_pool2d, kernel_size=24),
        uniform(1, 4, 48, 48, low=80, high=200),
    ),
    single("avg_pool2d/padding-not-counted", partial(F.avg_pool2d, **EDGES, count_include_pad=False), IMAGE),
    single("avg_pool2d/ceil-mode", partial(F.avg_pool2d, **EDGES, ceil_mode=True), IMAGE),
    single("avg_pool2d/divisor", partial(F.avg_pool2d, kernel_size=(2, 3), divisor_override=5), IMAGE),
    single("avg_pool2d/channels-last", partial(F.avg_pool2d, kernel_size=2), channels_last(IMAGE)),
    call("avg_pool1d/edges", partial(F.avg_pool1d, **EDGES, ceil_mode=True, count_include_pad=False), LINE),
    # PyTorch has no 16-bit avg_pool3d on the CPU.
    single(
        "avg_pool3d/edges", partial(F.avg_pool3d, **EDGES, ceil_mode=True, count_include_pad=False), VOLUME
    ),
    single("avg_pool3d/divisor", partial(F.avg_pool3d, kernel_size=2, divisor_override=3), VOLUME),
    call("adaptive_avg_pool1d/uneven", lambda x: F.adaptive_avg_pool1d(x, 5), LINE),
    call("adaptive_avg_pool2d/global", lambda x: F.adaptive_avg_pool2d(x, 1), uniform(1, 4, 56, 56, high=60)),
    # Terms of one size all round the same way in a narrow sum.
    call(
        "adaptive_avg_pool2d/flat-image",
        lambda x: F.adaptive_avg_pool2d(x, 1),
        normal(1, 3, 112, 112, mean=1.1, std=0.01),
        dtypes=HALVES,
    ),
    single("adaptive_avg_pool2d/larger", lambda x: F.adaptive_avg_pool2d(x, (13, 4)), channels_last(IMAGE)),
    call("_adaptive_avg_pool2d/uneven", lambda x: aten._adaptive_avg_pool2d(x, [4, 3]), IMAGE),
    call("_adaptive_avg_pool3d/uneven", lambda x: aten._adaptive_avg_pool3d(x, [4, 3, 5]), VOLUME),
    # Padding with zeros would win here.
    call("max_pool2d/negative", partial(F.max_pool2d, **EDGES), uniform(2, 3, 10, 11, low=-9, high=-1)),
    single("max_pool2d/ceil-mode", partial(F.max_pool2d, **EDGES, ceil_mode=True), channels_last(IMAGE)),
    # The last window would start in the padding, so PyTorch leaves it out.
    single(
        "max_pool2d/window-in-padding",
        lambda x: F.max_pool2d(x, 2, 2, 1, ceil_mode=True),
        distinct(1, 2, 5, 5),
    ),
    single("max_pool2d/dilation", lambda x: F.max_pool2d(x, (2, 3), 1, dilation=(3, 2)), IMAGE),
    single(
        "max_pool2d/nan-inf",
        lambda x: F.max_pool2d(x, 2),
        holding(IMAGE, ((0, 0, 2, 2), NAN), ((1, 1), -INF)),
    ),
    single("max_pool1d/edges", partial(F.max_pool1d, **EDGES), LINE),
    call("max_pool2d_with_indices/edges", partial(F.max_pool2d, **EDGES, return_indices=True), IMAGE),
    call(
        "max_pool3d_with_indices/edges",
        partial(F.max_pool3d, **EDGES, ceil_mode=True, return_indices=True),
        VOLUME,
    ),
    single("adaptive_max_pool2d/uneven", lambda x: F.adaptive_max_pool2d(x, (4, 3)), IMAGE),
]


@each_case(CASES)
def test_pooling(check_numerics: Check, case: Case, dtype: str) -> None:
    check_numerics(*case.sample(dtype), dtype=dtype)
