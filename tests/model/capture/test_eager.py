"""Weights are shared with the user's model, which is still never written to."""

import copy

import pytest
import torch
from torch import nn

from numerics import compare
from numerics._support.formats.precision import Precision
from numerics.model.source import open_source
from numerics.model.target import Target


def addresses(tensors):
    return {each.data_ptr() for each in tensors}


def test_weights_are_copied_only_when_they_are_cast():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
    source = open_source(Target.checked(model, torch.randn(3, 4)), Precision("float16"), 0)
    theirs = addresses(model.state_dict().values())
    assert source.eager.only_reads
    assert addresses(source.original.weights.tensors()) <= theirs
    assert not addresses(source.narrowed.weights.tensors()) & theirs


def through_numpy(weight):
    weight.detach().numpy()[0] = 7


def only_in_eager(weight):
    if not torch.compiler.is_exporting():
        weight.add_(1)


def forgiving(weight):
    try:
        weight.mul_(2)
    except RuntimeError:
        return


WRITES = {
    "in place": lambda weight: weight.mul_(2),
    "data": lambda weight: weight.data.add_(1),
    "view": lambda weight: weight[0].zero_(),
    "out": lambda weight: torch.ones(4, 4, out=weight),
    "list": lambda weight: torch._foreach_add_([weight], 1),
    "renorm": lambda weight: nn.functional.embedding(torch.arange(2), weight, max_norm=0.01),
    "numpy": through_numpy,
    "bare numpy": lambda weight: weight.numpy().fill(7),
    "only in eager": only_in_eager,
    "forgiving": forgiving,
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_model_that_writes_to_its_weights_is_left_as_it_was(write):
    class Writing(nn.Linear):
        def forward(self, x):
            write(self.weight)
            return super().forward(x)

    model = Writing(4, 4).eval()
    before = copy.deepcopy(model)
    compare(model, torch.randn(3, 4))
    assert torch.equal(model.weight, before.weight)


def test_a_backend_that_edits_its_graph_leaves_the_model_alone():
    def zeroing(module, inputs):
        for each in module.parameters():
            each.data.zero_()
        return module

    model = nn.Linear(4, 4).eval()
    assert compare(model, torch.randn(3, 4), backends=[zeroing]).verdict == "fail"
    assert model.weight.all()
