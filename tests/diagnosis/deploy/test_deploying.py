"""The fix as an edit and as a patch, and the error from step to step."""

import runpy
import subprocess

import pytest
import torch
from torch import nn

from examples.models import RMSNorm
from numerics import compare, diagnose
from tests.doubles import honest

BODIES = {
    "one line": (
        "return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)",
        "return x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True).to(x.dtype) + 1e-6)",
    ),
    "variables": (
        "é = x * 3; squares = é * é\nsize = squares.flatten(1).sum(-1, keepdim=True)\n"
        "x = x / size.sqrt()\nreturn x",
        "squares = é.float() * é.float()",
    ),
    "a layer": (
        "return self.fc(x * 50 + 1) / 1e4",
        "torch.nn.functional.linear((x * 50 + 1).float(), self.fc.weight.float(), self.fc.bias.float())",
    ),
    "a chain": (
        "size = (\n    (x + 1)\n    .square()\n    .mean(-1, True)\n)\nreturn x / size.sqrt()",
        ".float()",
    ),
}


@pytest.mark.parametrize(("name", "backend"), [*((name, "cpu") for name in BODIES), ("one line", honest)])
def test_the_diff_applies_and_mends_the_model(name, backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (body, wanted), path = BODIES[name], tmp_path / "norm.py"
    text = """\
import torch
class Norm(torch.nn.Module):
  def __init__(self):
    super().__init__()
    self.fc = torch.nn.Linear(64, 64)
    self.fc.weight.data *= 30
  def forward(self, x):
"""
    path.write_text(text := text + "".join(f"    {line}\n" for line in body.splitlines()))

    def model():
        return nn.Sequential(runpy.run_path(str(path))["Norm"](), nn.Linear(64, 4)).eval()

    x = torch.randn(4, 64).index_fill(1, torch.tensor(5), 400)
    code = type((before := model())[0]).forward.__code__
    diff = diagnose(before, x, backend=backend, dtype="float16").fix.source_change
    assert (path.read_text(), type(before[0]).forward.__code__) == (text, code)
    subprocess.run(["git", "apply", "-p0"], input=diff.encode(), check=True)
    assert wanted in path.read_text()
    assert compare(model(), x, dtype="float16").verdict == "pass"


def test_no_diff_is_offered_that_would_not_work():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("gain", torch.full((8,), 1e5))

        def forward(self, x):
            return x * self.gain / 1e3

    fix = diagnose(Scaled().eval(), torch.randn(8) / 9, dtype="float16").fix
    assert (fix.source_change, fix.patched.adequate, fix.patched.size) == (None, True, 1)


@pytest.mark.parametrize(("backend", "steps"), [("cpu", "generated token"), (honest, "position")])
def test_a_language_model_shows_its_tokens(backend, steps):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, use_cache=False)
    config.bos_token_id = config.eos_token_id = None
    model = transformers.GPT2LMHeadModel(config).eval()
    model.transformer.ln_f = RMSNorm(16)
    model.transformer.h[0].mlp.c_proj.bias.data[3] = 400
    ids = torch.randint(50, (2, 5))
    progression = diagnose(model, {"input_ids": ids}, backend=backend, dtype="float16").progression
    wanted = model(ids).logits[0, -1 if backend == "cpu" else 0].argmax()
    assert progression.of.startswith(steps)
    assert (progression.before.first_token.step, progression.before.first_token.expected) == (0, wanted)
    assert min(progression.before.errors) > 0.5
    assert (max(progression.after.errors) < 0.01, progression.after.first_token) == (True, None)
