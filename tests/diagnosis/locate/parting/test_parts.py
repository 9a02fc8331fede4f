"""Candidates whose values have fewer elements than the target's, or more: steps, tiles and padding."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from numerics.diagnosis.locate.parting import layouts
from tests.diagnosis.locate.parting.test_eager import blocks, code, diagnosed, places, two_faults


@pytest.mark.parametrize(("before", "dtype"), [(0, "float32"), (2, "bfloat16")])
def test_a_padded_sequence_is_matched_without_its_padding(before, dtype):
    def padded(model):
        two_faults(model)
        return lambda x: model(F.pad(x, (0, 0, before, 2 - before), value=0.3))[:, before : before + 5]

    found = diagnosed(padded, dtype)
    assert places(found) == [("0.act", "wrong_activation", True), ("2.up", "wrong_weight", True)]


def test_a_batch_that_is_filled_up_is_matched():
    def padded(model):
        model[2].act = nn.Tanh()
        return lambda x: model(torch.cat([x, x.new_ones(1, 5, 8)]))[:2]

    assert places(diagnosed(padded)) == [("2.act", "wrong_activation", True)]


def test_many_layers_with_no_match_confirm_nothing():
    def change(model):
        for weight in model.parameters():
            weight.data += 0.1

    def target():
        return nn.Sequential(*(nn.Linear(8, 8) for _ in range(5))), (torch.randn(4, 8),)

    assert places(diagnosed(change, target=target)) == [("0", "first_divergence", False)]


class Scan(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.gain, self.out = nn.Conv1d(4, 4, 3, padding=2), torch.rand(2), nn.Conv1d(4, 4, 1)

    def forward(self, x):
        chunks = self.conv(x)[..., :-2].tanh().unflatten(-1, (-1, 2))
        chunks = chunks * self.gain
        return self.out(chunks.cumsum(-2).flatten(-2))


def test_padding_that_leaks_twice_is_one_culprit():
    def padded(model):
        return lambda x: model(F.pad(x, (2, 0), value=1.0))[..., 2:]

    (culprit,) = diagnosed(padded, target=lambda: (Scan(), (torch.randn(1, 4, 8),))).culprits
    assert (culprit.confirmed, "F.pad" in code(culprit)) == (True, True)


def test_tiles_that_overlap_are_wrong_at_the_norm_and_not_at_the_rim():
    def decoder():
        layers = nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU(), nn.Conv2d(4, 3, 1)
        return nn.Sequential(*layers), (torch.randn(1, 2, 4, 16),)

    def tiled(model):
        return lambda z: torch.cat([model(z[..., :10])[..., :8], model(z[..., 6:])[..., 2:]], -1)

    assert places(diagnosed(tiled, target=decoder)) == [("1", "first_divergence", True)]


class Flattened(nn.Linear):
    def forward(self, x):
        return torch.addmm(self.bias, x.flatten(0, 1), self.weight.T).view(x.shape)


def test_each_step_is_held_against_its_own_position():
    def target():
        model, _ = blocks(1)
        model[0].up = Flattened(8, 8)
        return model, (torch.randn(2, 6, 8),)

    def stepwise(model):
        model[0].up.forward = lambda x, up=model[0].up: F.linear(x, up.weight, up.bias * 0.5)
        return lambda x: torch.cat([model(part) for part in x.split([3, 1, 1, 1], 1)], 1)

    assert [one.module for one in diagnosed(stepwise, target=target).culprits] == ["0.up"]


class LongRotary(nn.Module):
    """Its rate depends on the length so far, so keys in a cache go stale."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.head = nn.Linear(8, 24), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, start=0, cache=None):
        end = start + len(x)
        angles = torch.arange(start, end)[:, None] * (0.1 if end > 12 else 0.4)
        q, k, v = self.qkv(x).chunk(3, -1)
        q, k = (t * angles.cos() + t.flip(-1) * angles.sin() for t in (q, k))
        if cache is not None:
            cache[:] = k, v = (
                [torch.cat(pair) for pair in zip(cache, (k, v), strict=True)] if cache else (k, v)
            )
        return self.head((x[-1:] + self.out((q[-1:] @ k.T).softmax(-1) @ v)).tanh())


def test_a_cache_that_goes_stale_is_named_at_the_line_that_changes():
    def cached(model):
        def run(x):
            cache = []
            return [model(x[step : step + 1], step, cache) for step in range(len(x))][-1]

        return run

    (culprit,) = diagnosed(cached, target=lambda: (LongRotary(), (torch.randn(14, 8),))).culprits
    assert (culprit.confirmed, "angles" in code(culprit)) == (True, True)


def test_a_trial_that_an_op_refuses_ends_only_that_trial():
    def summed(x):
        return x.cumsum(-1)

    def change(model):
        model[0].act.forward = lambda x: summed(summed(x.flatten(0, 1)).view(2, 5, 2, 4)).flatten(2)

    assert [one.module for one in diagnosed(change, target=lambda: blocks(1)).culprits] == ["0.act"]


def test_figures_are_the_same_in_blocks(monkeypatch):
    tensor = torch.randn(9, 7).masked_fill(torch.eye(9, 7) > 0, -torch.inf)
    whole = layouts.figures(tensor)
    monkeypatch.setattr(layouts, "_BLOCK", 16)
    assert len(layouts.blocks(tensor)) > 1
    np.testing.assert_allclose(layouts.figures(tensor), whole)
