import pytest
import torch

from numerics.model.quantised.causes import cause_of
from numerics.model.quantised.records import Operand


def _rounded(x, reach, steps=127):
    return (x / reach * steps).round().clamp(-steps, steps) * reach / steps


def _spiked(x, *spikes):
    x[0, : len(spikes)] = torch.tensor(spikes)
    return x


@pytest.mark.parametrize(
    ("change", "reach", "is_weight", "cause"),
    [
        (lambda x: x, 0.5, False, "clipping"),
        (lambda x: _spiked(x, 300.0), 4, False, "clipping"),
        (lambda x: _spiked(x, 300.0), 300, False, "outlier_range"),
        (lambda x: _spiked(x, 300.0, 400.0, 450.0), 300, False, "outlier_range"),
        (lambda x: x, 300, False, "outlier_range"),
        (lambda x: x, 4.5, False, "coarse_activations"),
        (lambda x: x, 4.5, True, "coarse_weights"),
        (lambda x: x * torch.logspace(0, -3, 32)[:, None], 4.5, True, "per_tensor_scale"),
        (lambda x: _spiked(x, 300.0), 300, True, "outlier_range"),
    ],
)
def test_the_cause_is_read_from_the_values(change, reach, is_weight, cause):
    x = change(torch.randn(32, 64))
    assert cause_of(Operand("x", x, _rounded(x, reach), is_weight, reach), 256)[0] == cause


def test_clipping_is_counted():
    x = torch.arange(100.0)
    evidence = cause_of(Operand("x", x, x.clamp(max=59)), 256)[1]
    assert evidence.startswith("40 of the 100 values of x (40.0%) are clipped: the range is 0 to 59")
