import os
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import numerics
from numerics import NumericsError, compare, diagnose, patch, watch

SCRIPT = """
import os, sys, torch
from torch import nn

class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 8)

    def forward(self, x):
        return self.mix(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True)))

if __name__ == "__main__":
    model = Norm().eval()
    torch.set_grad_enabled(False)
    os.chdir("/")
    for scale in sys.argv[2:]:
        print(model(torch.randn(4, 8) * float(scale)).shape)
    sys.exit(0)
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "app.py").write_text(SCRIPT)


def test_a_script_is_diagnosed_at_its_step_and_its_fix_holds(cli, script, tmp_path):
    before = sys.argv, sys.modules["__main__"]
    run = cli("diagnose", "run:app.py --scales 1 900 2", "--dtype", "float16", "--fix", "fix.toml")
    (result,) = run.json["results"]
    assert (run.status, result["module"], run.json["fix"]["verified"]) == (1, "model", True)
    assert [row["verdict"] for row in result["samples"]] == ["pass", "fail", "pass"]
    assert result["reason"].startswith("on step 1, ")
    assert run.json["culprits"][0]["op"].startswith("aten.pow")
    assert run.json["culprits"][0]["call"] == 1
    assert (result["details"]["calls"], result["details"]["scope"]) == (3, "")
    assert "torch.Size" not in run.out
    assert (os.getcwd(), torch.is_grad_enabled(), sys.argv, sys.modules["__main__"]) == (
        str(tmp_path),
        True,
        *before,
    )
    fixed = cli(
        "compare",
        "run:app.py",
        "--dtype",
        "float16",
        "--policy",
        "fix.toml",
        "--json",
        "r.json",
        "--",
        "--scales",
        "900",
    )
    assert fixed.status == 0


def test_a_script_that_stops_is_no_pass(cli, script):
    run = cli("compare", "run:app.py --scales 1 oops")
    assert (run.status, run.json["results"][0]["unchecked"][0]["item"]) == (3, "exit")
    for target, message in [
        ("run:app.py --scales oops", "before it called a module"),
        ("run:app.py", "called no nn.Module"),
        ("run:none.py", "there is no file none.py"),
        ("run:", "names no script"),
        ("run:app.py 'a", "Quote it"),
    ]:
        run = cli("compare", target)
        assert (run.status, message in run.err) == (2, True), run.err


class Norm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True))


class Timed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = Norm(), nn.Linear(8, 8)

    def forward(self, x, timestep):
        return self.mix(self.norm(x)) + timestep.float().sin().to(x.dtype)


@pytest.fixture
def watched():
    holder = SimpleNamespace(first=Timed().eval(), second=nn.Sequential(Norm(), nn.Linear(8, 8)).eval())
    with watch() as calls, torch.no_grad():
        holder.second(900 * holder.first(900 * torch.randn(4, 8), torch.tensor(981.3)))
    return holder, calls


def test_one_fix_covers_the_components(watched, tmp_path):
    (holder, calls), fix = watched, tmp_path / "fix.toml"
    found = diagnose(calls, dtype="float16", fix=fix)
    assert {culprit.module for culprit in found.culprits} == {"first.norm", "second.0"}
    assert (found.fix.verified, found.written) == (True, (str(fix),))
    mended, x, timestep = patch(holder, fix, dtype="float16"), 900 * torch.randn(4, 8), torch.tensor(981.3)
    assert numerics.measure(mended.first(x.half(), timestep), holder.first(x, timestep)).relative_l2 < 0.01
    assert numerics.measure(mended.second(x.half()), holder.second(x)).relative_l2 < 0.01
    assert holder.first.mix.weight.dtype == torch.float32
    with pytest.raises(NumericsError, match="no such module"):
        patch({"first": holder.first}, fix, dtype="float16")


def test_a_fix_for_one_component_is_extended_for_the_next(watched, tmp_path):
    first, both = tmp_path / "first.toml", tmp_path / "both.toml"
    diagnose(watched[1], dtype="float16", modules="second", fix=first)
    found = diagnose(watched[1], dtype="float16", policy=first, fix=both)
    assert ([row.verdict for row in found.results], found.fix.verified) == (["fail", "pass"], True)


def test_a_float16_program_that_ends_in_nan_still_gets_a_fix():
    class Step(nn.Linear):
        def forward(self, x):
            return super().forward(x * x / x.abs().amax())

    model, x = Step(8, 8).half().eval(), torch.randn(4, 8).half()
    with pytest.raises(ValueError, match="black"), watch() as calls, torch.no_grad():  # noqa: PT012
        for scale in (1, 2000, 1):
            x = model(x * scale)
        raise ValueError("a black picture")
    found = diagnose(calls)
    (result,) = found.results
    assert [row.verdict for row in result.samples] == ["pass", "fail"]
    assert {"spoiled:model", "exit"} <= {claim.item for claim in result.unchecked}
    assert found.fix.verified


def test_a_timestep_stays_uncast(watched):
    assert compare(watched[1], dtype="bfloat16", modules="first").verdict == "pass"


def test_lint_and_the_fixture_take_a_program(watched, check_numerics):
    holder = SimpleNamespace(head=nn.Sequential(nn.Linear(8, 8)))
    holder.head[0].weight.data *= 1e6
    with watch() as calls:
        holder.head(torch.randn(2, 8))
    found = numerics.lint(calls, dtype="float16").findings
    assert {(finding.rule, finding.module) for finding in found} == {("constant-overflow", "head.0")}
    assert check_numerics(watched[1], dtype="float32").verdict == "pass"


def test_coverage_sums_the_components(cli, script):
    run = cli("coverage", "run:app.py --scales 1", "--backend", "tensorrt")
    (part,) = run.json["components"]
    assert (run.status, part["module"], run.json["segments"], run.json["total_ops"]) == (
        0,
        "model",
        1,
        part["total_ops"],
    )


def test_generation_is_judged_with_its_caches():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, eos_token_id=None)
    model = transformers.GPT2LMHeadModel(config).eval()
    with watch() as calls:
        model.generate(torch.tensor([[1, 5, 7]]), max_new_tokens=2, pad_token_id=0)

    def late_position(model, args):
        model.transformer.wpe.register_forward_pre_hook(lambda _, ids: ids[0] + (ids[0].shape[-1] == 1))
        return model

    sound, late = compare(calls, backends="cpu", build=late_position).results
    assert {row.backend: [call.verdict for call in row.samples] for row in (sound, late)} == {
        "cpu": ["pass", "pass"],
        "late_position": ["pass", "fail"],
    }


def test_a_saved_pipeline_is_a_target(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DModel(
        sample_size=4,
        block_out_channels=(8,),
        layers_per_block=1,
        norm_num_groups=2,
        add_attention=False,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        mid_block_type=None,
    )
    pipeline = diffusers.DDIMPipeline(unet.eval(), diffusers.DDIMScheduler())
    pipeline.save_pretrained(tmp_path)
    (result,) = compare(f"hf:{tmp_path}", kwargs={"num_inference_steps": 2}).results
    assert (result.module, result.verdict, len(result.samples)) == ("unet", "pass", 2)
    narrow = patch(pipeline, "default", dtype="bfloat16")
    assert (type(narrow), narrow.unet.dtype, unet.dtype) == (type(pipeline), torch.bfloat16, torch.float32)
