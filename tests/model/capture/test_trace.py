"""Models that torch.export rejects."""

import numpy as np
import pytest
import torch
from torch import nn

from numerics import compare, diagnose
from tests.doubles import miscompiling, require


class Norm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class Step(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def converge(x):
    root = x.abs() + 1
    while ((better := (root + (x.abs() + 1) / root) / 2) - root).abs().max().item() > 1e-2:
        root = better
    return root * x


def in_place(x):
    y = x.clone()
    y[:, 0] = 0.5
    if y.abs().sum() > 0:
        y[:, 1:3].mul_(2)
    return y


REJECTED = {
    "branch": lambda x: x * 2 if x.abs().sum() > 0 else -x,
    "item": lambda x: x / float(x.abs().max()),
    "loop": converge,
    "numpy": lambda x: torch.from_numpy(np.tanh(x.float().numpy())).to(x.dtype),
    "list": lambda x: x * max(x[0].tolist()),
    "count": lambda x: x * len(x[x > -100]) / x.numel(),
    "equal": lambda x: x if torch.equal(x, x) and torch.allclose(x, x) else -x,
    "in-place": in_place,
}


def model(kind, outlier=False):
    layers = {"norm": Norm(), "step": Step(REJECTED[kind]), "head": nn.Linear(16, 8)}
    x = torch.randn(4, 16)
    x[1, 3] = 400 if outlier else 1
    net = nn.Sequential()
    for name, layer in layers.items():
        net.add_module(name, layer)
    return net.eval(), (x,)


@pytest.mark.parametrize("kind", REJECTED)
def test_a_sound_model_passes_with_a_warning(kind):
    for dtype in ("float32", "float16"):
        found = compare(*model(kind), backends=["cpu", "sim:pytorch-cuda"], dtype=dtype)
        assert [(each.verdict, each.reason) for each in found.results] == [("pass", None)] * 2
        assert "torch.export rejects" in found.warnings[0]


@pytest.mark.parametrize("kind", ["branch", "item", "numpy", "in-place"])
def test_the_faulty_module_is_named_and_mended(kind):
    found = diagnose(*model(kind, outlier=True), dtype="float16")
    assert [(c.module, c.cause, c.confirmed, c.file) for c in found.culprits] == [
        ("norm", "overflow", True, __file__)
    ]
    assert found.fix.verified


def test_a_backend_that_needs_an_export_is_inconclusive():
    require("onnxruntime")
    (result,) = compare(*model("branch"), backends="onnxruntime").results
    assert (result.verdict, result.stage) == ("inconclusive", "capture")


@pytest.mark.parametrize("kind", ["branch", "numpy", "item"])
def test_a_fault_that_only_python_reads_does_not_pass(kind):
    op = {"branch": "aten.sum", "numpy": "aten.rsqrt", "item": "aten.max"}[kind]
    (result,) = compare(*model(kind), backends=miscompiling(op, lambda right, *_: -right)).results
    if kind == "branch":  # What a decision weighs is judged as an output.
        assert (result.verdict, result.blame) == ("fail", "runtime")
    else:
        assert result.verdict == "inconclusive"
        assert "test_trace.py" in result.reason


def test_float32_error_before_numpy_is_seen():
    def variance(x):
        return torch.from_numpy(((x * x).mean(-1) - x.mean(-1) ** 2).numpy())

    assert compare(variance, torch.randn(8, 64) + 3000).verdict == "fail"


def test_state_is_checked_and_left_alone():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total += x
            return x.mul_(2) if self.total.sum() > 0 else x

    net, x = Counting().eval(), torch.ones(3)
    (result,) = compare(net, x).results
    assert {(each.name, each.verdict) for each in result.outputs} == {
        (name, "pass") for name in ("output", "buffer total", "input x")
    }
    assert (net.total.sum(), x.sum()) == (0, 3)
