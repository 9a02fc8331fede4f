"""Calls whose outputs pass and whose gradients do not."""

import pytest
import torch
from torch import nn

import numerics
from tests.comparison.test_training import small, steep_tanh, steeper


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)

    def forward(self, points):
        h = self.a(points)
        h = h + self.b(h)
        return h + h.amax(1, keepdim=True)


class Faint(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.net, self.weight = small()[0], weight

    def forward(self, x):
        return self.net(x).float().square().mean() * self.weight


def place(culprit):
    return culprit.backward, culprit.module, culprit.cause, culprit.confirmed


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="the fault is that of torch 2.13")
def test_inductor_loses_the_maximum_that_it_computes_again():
    model, x = Pooled().bfloat16(), torch.randn(2, 12, 8).bfloat16()
    found = numerics.diagnose(model, x, backend="inductor", gradients=True)
    (culprit,) = found.culprits
    assert place(culprit) == ("AmaxBackward0", "", "recomputed_value", True)
    assert (culprit.line, found.fix.verified) == (Pooled.forward.__code__.co_firstlineno + 3, True)
    assert numerics.compare(model, x, backends="dynamo:aot_eager", gradients=True).verdict == "pass"


def test_a_compilers_wrong_backward_is_named_with_its_factor():
    found = numerics.diagnose(*small(), backend=steep_tanh(3), gradients=True)
    (culprit,) = found.culprits
    assert (culprit.op, culprit.module, culprit.confirmed) == ("aten.tanh_backward.default", "1", True)
    assert "3 times the target's" in culprit.evidence


def test_a_candidate_is_named_at_the_line_whose_backward_is_wrong():
    def build(model, args):
        return lambda x: model[2](steeper(model[:2](x), 3))

    found = numerics.diagnose(*small(), build=build, gradients=True)
    (culprit,) = found.culprits
    assert place(culprit) == ("MulBackward0", "", "wrong_backward", True)
    assert culprit.line == steeper.__code__.co_firstlineno + 2


class InNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(gradient.numpy() / 2)


def test_a_backward_outside_pytorch_is_named_and_not_the_layer_before():
    def build(model, args):
        model[1].forward = InNumpy.apply
        return model

    (culprit,) = numerics.diagnose(*small(), build=build, gradients=True).culprits
    assert place(culprit) == ("InNumpyBackward", "1", "wrong_backward", True)


def test_underflow_gets_a_loss_scale_that_mends_it():
    model, x = Faint(1e-6), torch.randn(64, 8)
    found = numerics.diagnose(model, x, autocast="float16", gradients=True)
    assert (found.verdict, found.culprits[0].cause) == ("fail", "underflow")
    model.weight *= found.loss_scale
    assert numerics.compare(model, x, autocast="float16", gradients=True).verdict == "pass"
    assert numerics.compare(Faint(1e-6), x, autocast="bfloat16", gradients=True).verdict == "pass"


def test_a_forward_that_fails_is_diagnosed_first():
    x = torch.randn(4, 8) * 1000
    found = numerics.diagnose(lambda x: x * x.pow(2).mean().rsqrt(), x, dtype="float16", gradients=True)
    assert place(found.culprits[0]) == (None, "", "overflow", True)
    assert "of the forward" in found.notes[0]
