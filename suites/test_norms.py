"""Layer, group, batch and RMS norms: offsets, outliers, and variances small enough for epsilon to count."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .cases import Case, Check, aten, call, each_case, layer, single
from .inputs import NAN, by_dtype, channels_last, holding, normal, transposed, uniform

ROWS, IMAGE = normal(2, 5, 48), normal(2, 12, 5, 7)
ROW_AFFINE, AFFINE = (normal(48, mean=1, std=0.3), normal(48)), (normal(12, mean=1, std=0.3), normal(12))
STATISTICS = normal(12), uniform(12, low=0.5, high=2)

NORMS: dict[str, tuple[Callable[..., Tensor], tuple[int, ...]]] = {
    "layer_norm": (lambda x, **options: F.layer_norm(x, x.shape[-1:], **options), (6, 320)),
    "group_norm": (lambda x, **options: F.group_norm(x, 4, **options), (2, 12, 9, 9)),
    "instance_norm": (F.instance_norm, (2, 3, 15, 15)),
    "rms_norm": (lambda x, eps=1e-6: F.rms_norm(x, x.shape[-1:], eps=eps), (6, 320)),
}


def _hazards(name: str, norm: Callable[..., Tensor], shape: tuple[int, ...]) -> Iterator[Case]:
    yield call(f"{name}/small-variance", norm, normal(*shape, std=0.003))
    yield single(f"{name}/epsilon", partial(norm, eps=1e-3), normal(*shape, std=0.05))
    # The outlier's square does not fit float16.
    yield call(f"{name}/outlier", norm, holding(normal(*shape), ((1,) * len(shape), 900)))
    # The mean of the squares less the square of the mean cancels here.
    offset = by_dtype(normal(*shape, mean=300), bfloat16=normal(*shape, mean=30))
    yield call(f"{name}/offset", norm, offset)


def _spelled_out_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def _training_batch_norm(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Any:
    mean, variance = mean.clone(), variance.clone()
    return aten._native_batch_norm_legit(x, weight, bias, mean, variance, True, 0.3, 1e-3)[0], mean, variance


CASES = [
    call("layer_norm/affine", lambda x, w, b: F.layer_norm(x, (48,), w, b), ROWS, *ROW_AFFINE),
    *(case for name, (norm, shape) in NORMS.items() for case in _hazards(name, norm, shape)),
    call("layer_norm/long-rows", NORMS["layer_norm"][0], normal(3, 8209, mean=2)),
    single("layer_norm/two-dims", lambda x: F.layer_norm(x, (5, 48)), ROWS),
    single("layer_norm/strided", NORMS["layer_norm"][0], transposed(ROWS)),
    single("layer_norm/bias-only", lambda x, b: F.layer_norm(x, (48,), None, b), ROWS, normal(48)),
    single(
        "layer_norm/zero-and-nan-rows", NORMS["layer_norm"][0], holding(ROWS, ((0, 1), 0), ((1, 2, 3), NAN))
    ),
    layer("layer_norm/weights", lambda: nn.LayerNorm(48, eps=1e-12), normal(7, 48, std=0.01)),
    call(
        "native_layer_norm/affine",
        lambda x, w, b: aten.native_layer_norm(x, [48], w, b, 1e-3)[0],
        ROWS,
        *ROW_AFFINE,
    ),
    single(
        "native_layer_norm/statistics", lambda x: aten.native_layer_norm(x, [5, 48], None, None, 1e-5), ROWS
    ),
    call("group_norm/affine", lambda x, w, b: F.group_norm(x, 3, w, b), IMAGE, *AFFINE),
    call("group_norm/channels-last", NORMS["group_norm"][0], channels_last(normal(2, 12, 9, 9, mean=1))),
    call("group_norm/large-groups", lambda x: F.group_norm(x, 2), normal(1, 8, 48, 48, mean=2)),
    layer("group_norm/weights", lambda: nn.GroupNorm(32, 64, eps=1e-6), normal(1, 64, 6, 6, std=0.01)),
    call(
        "native_group_norm/affine",
        lambda x, w, b: aten.native_group_norm(x, w, b, 2, 12, 35, 4, 1e-3)[0],
        IMAGE,
        *AFFINE,
    ),
    single(
        "native_group_norm/statistics",
        lambda x: aten.native_group_norm(x, None, None, 2, 12, 35, 6, 1e-5),
        IMAGE,
    ),
    layer("rms_norm/weights", lambda: nn.RMSNorm(48, eps=1e-5), ROWS),
    call("rms_norm/spelled-out", _spelled_out_rms_norm, holding(ROWS, ((1, 1, 1), 900)), ROW_AFFINE[0]),
    call("batch_norm/inference", F.batch_norm, IMAGE, *STATISTICS, *AFFINE),
    call(
        "batch_norm/small-variance",
        F.batch_norm,
        normal(2, 12, 5, std=0.01),
        normal(12, std=0.01),
        uniform(12, low=7e-5, high=3e-4),
    ),
    single("batch_norm/epsilon", partial(F.batch_norm, eps=1e-3), channels_last(IMAGE), *STATISTICS),
    call(
        "batch_norm/batch-statistics",
        lambda x: F.batch_norm(x, None, None, training=True),
        normal(4, 3, 9, 9, mean=0.5),
    ),
    call(
        "_native_batch_norm_legit_no_training/affine",
        lambda *inputs: aten._native_batch_norm_legit_no_training(*inputs, 0.1, 1e-3)[0],
        IMAGE,
        *AFFINE,
        *STATISTICS,
    ),
    call(
        "_native_batch_norm_legit/no-statistics",
        lambda *inputs: aten._native_batch_norm_legit.no_stats(*inputs, True, 0.1, 1e-3)[0],
        IMAGE,
        *AFFINE,
    ),
    # The running variance is the unbiased one, although the output uses the biased one.
    single("_native_batch_norm_legit/momentum", _training_batch_norm, IMAGE, *AFFINE, *STATISTICS),
    call(
        "_native_batch_norm_legit/inference",
        lambda *inputs: aten._native_batch_norm_legit(*inputs, False, 0.1, 1e-3)[0],
        IMAGE,
        *AFFINE,
        *STATISTICS,
    ),
    call("normalize/rows", F.normalize, normal(7, 67, std=5)),
    single("normalize/epsilon", partial(F.normalize, p=1.0, eps=0.05), normal(7, 67, std=0.001)),
]


@each_case(CASES)
def test_norm(check_numerics: Check, case: Case, dtype: str) -> None:
    check_numerics(*case.sample(dtype), dtype=dtype)
