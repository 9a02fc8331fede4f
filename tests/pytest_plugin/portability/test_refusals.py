import pytest
import torch
import torch.nn.functional as F

from numerics._support.torch_internals.dispatch_table import cpu_only_keys
from numerics.pytest_plugin.portability.watch import Differences, Watch
from numerics.runners.simulation.device import device_for

aten = torch.ops.aten
INDEX = torch.zeros(4).long()
FORBIDDEN = {
    "avg_pool3d": lambda x: F.avg_pool3d(x, 2),
    "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x, 3),
    "adaptive_avg_pool3d": lambda x: F.adaptive_avg_pool3d(x, 3),
    "adaptive_max_pool2d": lambda x: F.adaptive_max_pool2d(x, 3),
    "fractional_max_pool2d": lambda x: F.fractional_max_pool2d(x, 2, 2),
    "fractional_max_pool3d": lambda x: F.fractional_max_pool3d(x, 2, 2),
    "linear1d": lambda x: F.interpolate(x[0], 8, mode="linear"),
    "bilinear2d": lambda x: F.interpolate(x, 8, mode="bilinear"),
    "bicubic2d": lambda x: F.interpolate(x, 8, mode="bicubic"),
    "reflection_pad1d": lambda x: F.pad(x[0], (1, 1), "reflect"),
    "nll_loss2d": lambda x: F.nll_loss(x, INDEX.expand(1, 4, 4)),
    "embedding_bag": lambda x: F.embedding_bag(INDEX[None], x[0, 0], mode="max"),
    "put": lambda x: x.clone().put_(INDEX, x[0, 0, 0], accumulate=True),
    "histc": lambda x: x.detach().histc(),
    "bincount": lambda x: INDEX.bincount(x.detach()[0, 0, 0]),
    "median": lambda x: x.median(1).values,
    "grid_sampler_2d": lambda x: F.grid_sample(x, x[..., :2], align_corners=True),
    "cumsum": lambda x: x.cumsum(1),
    "scatter_reduce": lambda x: x[0, 0, 0].scatter_reduce(0, INDEX, x[0, 0, 1], "prod"),
}
ALLOWED = {
    "global pooling": lambda x: F.adaptive_avg_pool2d(x, 1),
    "nearest": lambda x: F.interpolate(x, 8),
    "unreduced loss": lambda x: F.nll_loss(x, INDEX.expand(1, 4, 4), reduction="none"),
    "bag of sums": lambda x: F.embedding_bag(INDEX[None], x[0, 0], mode="sum"),
    "counts": lambda x: INDEX.bincount().cumsum(0),
    "whole median": lambda x: x.median(),
    "scattered sum": lambda x: x[0, 0, 0].scatter_reduce(0, INDEX, x[0, 0, 1], "sum"),
}


def refused(function, deterministic=False):
    torch.use_deterministic_algorithms(deterministic)
    try:
        with Watch(Differences(device_for("pytorch-cuda"))) as watch:
            if (result := function(torch.rand(1, 4, 4, 4, requires_grad=True))).requires_grad:
                result.sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    return list(watch.refused)


@pytest.mark.parametrize("name", FORBIDDEN)
def test_deterministic_mode_forbids_what_torch_says(name):
    assert any(name in op for op in refused(FORBIDDEN[name], deterministic=True))
    assert refused(FORBIDDEN[name]) == []


@pytest.mark.parametrize("name", ALLOWED)
def test_deterministic_mode_allows_their_near_misses(name):
    assert refused(ALLOWED[name], deterministic=True) == []


def test_a_dtype_is_refused():
    assert refused(lambda x: x.detach().half().histc()) == ["aten.histc.default"]


def test_the_table_knows_cuda_in_any_build():
    assert cpu_only_keys(aten.histogram.bin_ct) == {"CPU"}
    assert cpu_only_keys(aten.topk.default) == {"QuantizedCPU"}
    assert cpu_only_keys(aten.mm.default) == cpu_only_keys(aten.pixel_shuffle.default) == set()
