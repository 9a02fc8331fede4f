"""A fix holds for every sample and has headroom, for a module and for its ONNX file alike."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from numerics import compare, diagnose
from numerics.comparison.request import Request
from numerics.diagnosis.diagnose import run_diagnosis
from numerics.diagnosis.search.limits import Limits
from numerics.model.program.sample import Sample
from numerics.model.target import Target
from numerics.onnx.convert import Converter
from tests.diagnosis.search.test_search import Stack
from tests.onnx_files import exported


class Length(nn.Module):
    def forward(self, x):
        return x / (x * x).mean(-1, keepdim=True).sqrt()


class Two(nn.Module):
    """Each input has a place of its own at which to overflow."""

    def __init__(self):
        super().__init__()
        self.left, self.right = Length(), Length()

    def forward(self, a, b):
        return self.left(a) + self.right(b)


def pair(left, right):
    return tuple(torch.randn(4, 32).clamp(-2, 2) * each for each in (left, right))


@pytest.fixture(params=["module", "file"])
def target(request, tmp_path):
    def make(model, args):
        return (
            model.eval() if request.param == "module" else exported(tmp_path / "m.onnx", model.eval(), args)
        )

    return make


def test_a_sample_that_the_fix_fails_on_joins_the_search(target):
    samples = [pair(300, 1), pair(1, 300), pair(1, 1), pair(2, 2)]
    found = diagnose(target(Two(), samples[0]), samples=samples, backend="cpu", dtype="float16")
    assert {(each.module, each.confirmed) for each in found.culprits} == {("left", True), ("right", True)}
    assert [each.verdict for each in found.fix.after.samples] == ["pass"] * 4
    assert (found.fix.samples, found.fix.held_out.samples, found.fix.held_out.passed) == (4, 1, 1)


def test_a_held_out_sample_is_scored_before_it_is_learnt_from(target):
    samples = [pair(3000, 1), pair(1, 1), tuple(each * 1 for each in pair(1, 1))]
    samples[2][1][0, 0] = 300
    found = diagnose(target(Two(), samples[0]), samples=samples, backend="cpu", dtype="float16")
    assert (found.fix.held_out.samples, found.fix.held_out.passed, found.fix.verified) == (1, 0, True)


def test_a_targets_built_in_inputs_join_the_search():
    others = tuple(Sample(pair(*each)) for each in ((1, 300), (1, 1), (3, 3), (300, 300)))
    target = replace(Target.checked(Two().eval(), pair(300, 1)), others=others)
    fix = run_diagnosis(target, Request.of("cpu", dtype="float16"), "two", Limits()).fix
    assert {each.module for each in fix.ops} == {"left", "right"}
    assert (fix.samples, fix.held_out.samples, fix.held_out.passed) == (5, 2, 2)


def test_what_comes_close_to_the_limit_is_kept_wide_too(target, tmp_path):
    args = pair(300, 1)
    args[1][0, 0] = 245  # Its square is 60,025.
    model = target(Two(), args)
    fix = diagnose(model, args, backend="cpu", dtype="float16", fix=tmp_path / "fix.toml").fix
    assert [(each.module, round(each.largest)) for each in fix.near_limit] == [("right", 60025)]
    args[1][0, 0] = 300
    after = compare(model, args, backends=["cpu"], dtype="float16", policy=tmp_path / "fix.toml")
    assert after.verdict == "pass"


def test_the_headroom_of_other_samples_counts(target):
    samples = [pair(300, 1), pair(1, 1), pair(1, 1)]
    samples[1][1][0, 0] = 245
    fix = diagnose(target(Two(), samples[0]), samples=samples, backend="cpu", dtype="float16").fix
    assert [(each.module, round(each.largest)) for each in fix.near_limit] == [("right", 60025)]


def test_the_cost_is_the_share_that_stays_wide(target):
    class Wide(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(8, 24, bias=False), nn.Linear(24, 24, bias=False)
            self.first.weight.data *= 3e4

        def forward(self, x):
            return self.second(self.first(x) / 3e4)

    args = (torch.randn(16, 8) * 5,)
    cost = diagnose(target(Wide(), args), args, backend="cpu", dtype="float16").fix.cost
    assert (cost.weights, cost.multiplications) == pytest.approx((0.25, 0.25), abs=0.002)


def test_a_files_trials_do_not_convert_it_and_its_repeats_are_kept_whole(tmp_path, monkeypatch):
    model, args, calls, convert = Stack([1, 3, 4]).eval(), (torch.randn(4, 16),), [], Converter.__call__
    monkeypatch.setattr(Converter, "__call__", lambda self, kept: calls.append(kept) or convert(self, kept))
    found = diagnose(exported(tmp_path / "m.onnx", model, args), args, backend="cpu", dtype="float16")
    assert (len(calls), found.fix.verified, len(found.culprits)) == (2, True, 3)
    assert [each.module for each in found.fix.ops if each.op == "Pow"] == [f"norms.{at}" for at in range(6)]


class Spiking(nn.Module):
    """Adds a value past float16's limit to the stream, if its own channel of the input asks for one."""

    def __init__(self, channel):
        super().__init__()
        self.channel = channel

    def forward(self, stream, asked):
        return stream + asked[:, self.channel, None] * 400


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(map(Spiking, range(9)))

    def forward(self, x, asked):
        for block in self.blocks:
            x = block(x, asked)
        return x / 1000


def test_a_stream_that_overflows_late_is_kept_wide_from_its_start(tmp_path):
    x, (early, late) = torch.randn(2, 8), (torch.eye(9)[at] * torch.tensor([[300], [250]]) for at in (1, 7))
    diagnose(Stream(), (x, late), dtype="float16", fix=tmp_path / "fix.toml")
    assert compare(Stream(), (x, early), dtype="float16", policy=tmp_path / "fix.toml").verdict == "pass"


def test_a_precaution_names_no_op_of_a_branch_that_the_fix_leaves():
    class Clamping(nn.Module):
        def __init__(self, channel):
            super().__init__()
            self.spike = Spiking(channel)

        def forward(self, stream, asked):
            stream = self.spike(stream, asked)
            return stream.clamp(-6e4, 6e4) if stream.dtype == torch.float16 else stream

    model, args = Stream(), (torch.randn(2, 8), torch.eye(9)[1] * torch.tensor([[300], [250]]))
    model.blocks = nn.ModuleList(map(Clamping, range(4)))
    fix = diagnose(model, args, dtype="float16").fix
    assert (fix.verified, len(fix.modules), fix.patched.adequate) == (True, 4, True)
    assert "aten.clamp" not in fix.policy
