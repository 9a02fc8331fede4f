"""A fix is verified only if it holds in the way that it is deployed."""

import pytest
import torch
from torch import nn

import numerics
from examples.models import RMSNorm
from numerics.diagnosis.deploy import as_deployed
from tests.doubles import honest
from tests.onnx_files import RMS_NORM, parsed


class Branching(nn.Module):
    """torch.export rejects it, and its write makes the trace take composite ops apart."""

    def __init__(self, first):
        super().__init__()
        self.first, self.norm = first, nn.GroupNorm(2, 8)
        self.first.weight.data *= 1e5

    def forward(self, x):
        y = self.norm(self.first(x))
        y += 1
        return y if x.abs().max() > 0 else x


def says_none(diagnosis, words):
    notes = [note for note in diagnosis.notes if note.startswith("no fix was found") and words in note]
    return diagnosis.fix is None and len(notes) == 1 and not diagnosis.written


def rms(x):
    return x * x.pow(2).mean(-1, keepdim=True).rsqrt()


@pytest.mark.parametrize(("layer", "whole"), [(nn.Conv1d, False), (nn.Linear, True)])
def test_patch_takes_the_fix_of_a_traced_module(layer, whole, tmp_path):
    model, x = Branching(layer(8, 8, 1)).eval(), torch.randn(2, 8, 8)
    fix = numerics.diagnose(model, x, dtype="float16", fix=tmp_path / "fix.toml").fix
    assert (fix.verified, fix.deployed_by, bool(fix.modules)) == (True, "patch", whole)
    patched = numerics.patch(model, tmp_path / "fix.toml", dtype="float16")
    assert numerics.measure(patched(x.half()), model(x)).relative_l2 < 0.01


@pytest.mark.parametrize("backend", ["cpu", honest])
def test_a_fix_that_fails_once_patched_is_none(backend, tmp_path, monkeypatch):
    def without_rules(model, policy, **options):
        return numerics.patch(model, "default", **options)

    model, x = nn.Sequential(RMSNorm(16), nn.Linear(16, 4)).eval(), torch.randn(4, 16) * 300
    assert numerics.diagnose(model, x, backend=backend, dtype="float16").fix.deployed_by == "patch"
    monkeypatch.setattr(as_deployed, "patch", without_rules)
    found = numerics.diagnose(model, x, backend=backend, dtype="float16", fix=tmp_path / "fix.toml")
    assert says_none(found, "the patched module does not pass")
    assert not (tmp_path / "fix.toml").exists()


def test_a_function_needs_apply_policy_to_take_it():
    x = torch.randn(4, 16) * 300
    assert numerics.diagnose(rms, x, dtype="float16").fix.deployed_by == "apply_policy"
    found = numerics.diagnose(lambda x: rms(x) if x.max() > 0 else x, x, dtype="float16")
    assert says_none(found, "apply_policy cannot deploy")
    assert found.culprits[0].confirmed


def test_everything_in_float32_is_no_fix():
    model = nn.Linear(16, 16).eval()
    model.weight.data *= 1e6
    found = numerics.diagnose(model, torch.randn(4, 16) / 1e3, dtype="float16")
    assert says_none(found, "everything in float32")
    assert found.culprits[0].confirmed


def test_wide_arithmetic_on_narrow_data_is_a_fix():
    x = torch.randn(4, 256).index_fill(1, torch.tensor(7), 900)
    backend = "sim:tensorrt+float16-normalization"
    assert numerics.diagnose(nn.LayerNorm(256).eval(), x, backend=backend, dtype="float16").fix.verified


def test_a_files_fix_is_checked_from_a_file_that_nobody_asked_for(tmp_path):
    path, x = parsed(tmp_path / "norm.onnx", RMS_NORM), torch.linspace(-2, 2, 16).reshape(2, 8)
    fix = numerics.diagnose(path, x, backend="cpu", dtype="float16").fix
    assert (fix.verified, fix.deployed_by, fix.after.candidate is not None) == (True, "file", True)


def test_a_file_cannot_run_in_eager(cli, tmp_path):
    graph = """(float[1,2,4,4] x) => (float[1,2,4,4] y) <float small = {1e-20}, float large = {1e20}> {
        a = Mul(x, large) b = Abs(a) c = Mul(b, small) y = MatMul(c, b)
    }"""
    run = cli("diagnose", parsed(tmp_path / "net.onnx", graph), "--backend", "onnxruntime")
    assert (run.json["fix"], "no fix was found" in run.out) == (None, True)
    assert "--backend onnxruntime:disable=MatMulScaleFusion" in run.out
    assert "--repro repro.onnx" in run.out


def test_the_fix_of_a_backward_passes_once_patched():
    class Faint(nn.Module):
        """The backward of rsqrt cubes a result of about 60."""

        def forward(self, x):
            return rms(x / 40)

    model = nn.Sequential(nn.Linear(16, 16), Faint(), nn.Linear(16, 4)).eval()
    fix = numerics.diagnose(model, torch.randn(8, 16), dtype="float16", gradients=True).fix
    assert (fix.verified, fix.deployed_by, fix.modules) == (True, "patch", ("1",))
