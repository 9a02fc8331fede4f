"""Upsampling and grid sampling, where each runtime has its own idea of where a pixel lies."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .cases import SINGLE, Case, Check, aten, call, each_case, single
from .inputs import Data, channels_last, integers, normal, uniform

IMAGE = normal(2, 3, 7, 9)
GRID = uniform(2, 5, 6, 2, low=-1.3, high=1.3)
PHOTOS = (((500, 400), (256, 256)), ((1200, 1300), (200, 300)), ((300, 400), (600, 700)))


def _resize(mode: str, **options: Any) -> Callable[[Tensor], Tensor]:
    return partial(F.interpolate, mode=mode, **options)


def _sample(mode: str, padding: str, corners: bool = False) -> Callable[..., Tensor]:
    return partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=corners)


def _coarse_grid(data: Data) -> Tensor:
    """PyTorch turns a grid into pixel coordinates in the grid's own dtype. These stay exact in 16 bits."""
    return data.tensor(data.random.randint(-10, 11, (2, 5, 6, 2)) / 8)


def _photos() -> Iterator[Case]:
    for before, after in PHOTOS:
        sizes = "{}x{}-to-{}x{}".format(*before, *after)
        pixels = {
            "uint8": integers(1, 3, *before, high=256, dtype=torch.uint8),
            "float": uniform(1, 3, *before),
        }
        for kind, image in pixels.items():
            for layout, source in {"contiguous": image, "channels-last": channels_last(image)}.items():
                id = f"upsample_nearest2d/{sizes}-{kind}-{layout}"
                yield call(id, _resize("nearest", size=after), source, dtypes=SINGLE, heavy=True)


CASES = [
    call("upsample_nearest2d/double", _resize("nearest", scale_factor=2.0), IMAGE),
    call("upsample_nearest2d/uneven", _resize("nearest", size=(10, 4)), channels_last(IMAGE)),
    single(
        "upsample_nearest2d/uint8",
        _resize("nearest", size=(5, 16)),
        integers(1, 3, 7, 9, high=256, dtype=torch.uint8),
    ),
    # The factor that was given picks the pixels, and not the ratio of the sizes.
    single("upsample_nearest2d/fractional-factor", _resize("nearest", scale_factor=(1.7, 0.63)), IMAGE),
    single("upsample_nearest2d/exact", _resize("nearest-exact", size=(11, 5)), IMAGE),
    single("upsample_nearest1d/uneven", _resize("nearest", size=16), normal(2, 3, 7)),
    single("upsample_nearest3d/double", _resize("nearest", scale_factor=2.0), normal(1, 2, 3, 4, 5)),
    *_photos(),
    call("upsample_bilinear2d/double", _resize("bilinear", scale_factor=2.0), IMAGE),
    call("upsample_bilinear2d/align-corners", _resize("bilinear", size=(12, 5), align_corners=True), IMAGE),
    # These coordinates have no fraction left in 16 bits.
    call("upsample_bilinear2d/wide", _resize("bilinear", size=(3, 1500)), normal(1, 1, 2, 1100)),
    single("upsample_bilinear2d/smaller", _resize("bilinear", size=(3, 4)), channels_last(IMAGE)),
    single("upsample_bilinear2d/fractional-factor", _resize("bilinear", scale_factor=1.7), IMAGE),
    single("upsample_bilinear2d/one-pixel", _resize("bilinear", size=(1, 1)), normal(2, 3, 6, 8)),
    single("upsample_bilinear2d/antialias", _resize("bilinear", size=(3, 4), antialias=True), IMAGE),
    call("upsample_bicubic2d/larger", _resize("bicubic", size=(12, 14)), IMAGE),
    single("upsample_bicubic2d/align-corners", _resize("bicubic", size=(12, 5), align_corners=True), IMAGE),
    single("upsample_linear1d/larger", _resize("linear", size=16), normal(2, 3, 7)),
    single("upsample_trilinear3d/larger", _resize("trilinear", size=(4, 7, 6)), normal(1, 2, 3, 4, 5)),
    call(
        "grid_sampler_2d/bilinear",
        lambda x, grid: aten.grid_sampler_2d(x, grid, 0, 0, False),
        IMAGE,
        _coarse_grid,
    ),
    single("grid_sample/align-corners", _sample("bilinear", "zeros", corners=True), IMAGE, GRID),
    single("grid_sample/border", _sample("bilinear", "border"), IMAGE, GRID),
    single("grid_sample/reflection", _sample("bilinear", "reflection"), IMAGE, GRID),
    single("grid_sample/nearest", _sample("nearest", "zeros"), IMAGE, GRID),
    single("grid_sample/bicubic", _sample("bicubic", "border"), IMAGE, GRID),
]


@each_case(CASES)
def test_resampling(check_numerics: Check, case: Case, dtype: str) -> None:
    check_numerics(*case.sample(dtype), dtype=dtype)
