"""The fix as an edit and as a patch, and the error from step to step."""

import runpy
import subprocess

import pytest
import torch
from torch import nn

from examples.models import RMSNorm
from numerics import compare, diagnose, measure, patch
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


class Denoiser(nn.Module):
    """Its values grow at each step, until the norm's square overflows on the fourth. Each calls it twice."""

    def __init__(self):
        super().__init__()
        self.norm, self.mix = RMSNorm(16), nn.Linear(16, 16)

    def forward(self, x):
        for step in range(6):
            plain, guided = (self.mix(self.norm(x * 4**step * 3 + prompt)) for prompt in (0, 1))
            x = x - 0.3 * (plain + 2 * (guided - plain))
        return x


def test_a_denoising_loop_shows_the_step_at_which_it_goes_wrong(tmp_path):
    model, x = Denoiser().eval(), torch.randn(4, 16)
    found = diagnose(model, x, dtype="float16", fix=tmp_path / "fix.toml")
    before, after = found.progression.before, found.progression.after
    assert [each > 0.01 for each in before.errors] == [False] * 3 + [True] * 3
    assert (len(after.errors), max(after.errors) < 0.01, before.has_tokens) == (6, True, False)
    assert measure(patch(model, tmp_path / "fix.toml", dtype="float16")(x), model(x)).relative_l2 < 0.01


def test_a_decoding_loop_shows_the_first_token_that_differs():
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.norm, self.head = nn.Embedding(50, 16), RMSNorm(16), nn.Linear(16, 50)

        def forward(self, token):
            tokens = []
            for step in range(4):
                scores = self.head(self.norm(self.embed(token) * (400 if step == 2 else 1)))
                tokens.append(token := scores.argmax(-1))
            return torch.stack(tokens, 1)

    model, start = Decoder().eval(), torch.tensor([7])
    progression = diagnose(model, start, dtype="float16").progression
    change = progression.before.first_token
    assert (change.step, change.expected, change.actual) == (2, model(start)[0, 2], model.head.bias.argmax())
    assert (progression.after.has_tokens, progression.after.first_token) == (True, None)


def test_blocks_with_weights_of_their_own_are_no_loop():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), RMSNorm(8)) for _ in range(4))).eval()
    assert diagnose(model, torch.randn(4, 8) * 900, dtype="float16").progression is None


def test_one_pass_of_a_language_model_shows_its_tokens():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, use_cache=False)
    config.bos_token_id = config.eos_token_id = None
    model = transformers.GPT2LMHeadModel(config).eval()
    model.transformer.ln_f = RMSNorm(16)
    model.transformer.h[0].mlp.c_proj.bias.data[3] = 400
    ids = torch.randint(50, (2, 5))
    progression = diagnose(model, {"input_ids": ids}, backend=honest, dtype="float16").progression
    wanted = model(ids).logits[0, 0].argmax()
    assert progression.of.startswith("position")
    assert (progression.before.first_token.step, progression.before.first_token.expected) == (0, wanted)
    assert min(progression.before.errors) > 0.5
    assert (max(progression.after.errors) < 0.01, progression.after.first_token) == (True, None)
