"""The command: lowerings, the policy's say, baselines and outputs."""

import json

import pytest
import torch

from numerics import NumericsError, lint
from tests import faults
from tests.doubles import ROOT, require_download

SOURCE = """
import torch

class Head(torch.nn.Module):
    def forward(self, x):
        y = x.double().sin().to(x.dtype)
        return y.sigmoid().float().clamp(0.1).log()

def model():
    return torch.nn.Sequential(Head()), (torch.randn(4, 8).half(),)
"""
X = torch.randn(4, 8)


@pytest.fixture
def target(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    (tmp_path / "linted.py").write_text(SOURCE)
    return "linted.py:model"


def summary(report):
    return [(each.rule, each.introduced_by, each.source_op) for each in report.findings]


def variance(x):
    return x.var(-1), x.cos().double()


def test_torch_mlir_widens_a_half_variance():
    pytest.importorskip("torch_mlir")
    report = lint(variance, (X,), dtype="float16", backend="mlir")
    assert summary(report) == [("f64-upcast", "model", None), ("f64-upcast", "lowering", "aten.var.dim")]
    assert {(each.file, each.line) for each in report.findings} == {
        (__file__, variance.__code__.co_firstlineno + 1)
    }


def test_inductor_makes_a_fractional_range_in_float64():
    def ranges(x):
        return x[0, 0] * torch.arange(0.0, 5.0, 0.5), x[0, 0] * torch.arange(10, dtype=torch.float32)

    assert lint(ranges, (X,))
    assert summary(lint(ranges, (X,), backend="inductor")) == [
        ("needless-f64", "lowering", "aten.arange.start_step")
    ]


def test_inductor_decomposes_pooling():
    assert lint(torch.nn.MaxPool2d(3, 2), (torch.randn(1, 2, 8, 8),), backend="inductor")


def test_the_onnx_exporter_deletes_an_epsilon():
    pytest.importorskip("onnxscript")
    (finding,) = lint(*faults.eps_add_removed(), backend="onnxruntime").findings
    assert (finding.rule, finding.introduced_by, finding.module) == ("vanishing-epsilon", "lowering", "d")


def test_a_fault_in_a_branch_is_the_models_and_is_reported_once():
    def branching(x):
        return torch.cond(x.sum() > 0, lambda x: x.double().sin().half(), lambda x: x.cos(), (x,))

    assert summary(lint(branching, (X.half(),), backend=["inductor", "cpu"])) == [
        ("f64-upcast", "model", None)
    ]


def test_what_cannot_be_exported_or_lowered_never_passes():
    def branching(x):
        return x.double() if x.abs().sum() > 0 else x

    assert lint(branching, (X,)).verdict == "inconclusive"
    assert summary(lint(branching, (X.half(),))) == [("f64-upcast", "model", None)]
    with pytest.raises(NumericsError, match="raised in eager"):
        lint(lambda x: x @ x, (X,))
    pytest.importorskip("torch_mlir")
    report = lint(torch.special.airy_ai, (X,), backend="mlir")
    assert (report.verdict, report.unchecked[0].backend) == ("inconclusive", "mlir")


def test_the_policy_decides(policy_file):
    def rules(function, text, **options):
        return [
            each.rule for each in lint(function, (X.half(),), policy=policy_file(text), **options).findings
        ]

    assert rules(torch.Tensor.double, '[[rule]]\ndtype = "float16"\nwidest = "float64"') == []
    assert rules(torch.mean, "", backend="sim:tensorrt") == ["narrow-accumulation"]
    assert rules(torch.mean, "", backend="sim:tensorrt+") == []
    assert rules(torch.sum, "", backend="sim:tensorrt") == []  # The exporter casts it.
    assert rules(torch.sum, "", backend="torch-tensorrt") == ["narrow-accumulation"]
    assert rules(torch.nn.LayerNorm(8).half(), "", backend="sim:tensorrt") == []
    for text, found in {"": [], 'extends = "strict"': ["narrow-accumulation"]}.items():
        assert rules(torch.nn.Conv1d(len(X), 2, 3).half(), text, backend="torch-tensorrt") == found
    assert rules(lambda x: x > torch.arange(8, dtype=torch.float64), "") == ["f64-upcast"]
    assert rules(torch.mean, 'extends = "tensorrt"') == ["narrow-accumulation"]
    assert rules(torch.mean, '[[rule]]\nop = "mean"\naccumulate = "float16"', backend="sim:tensorrt") == []
    assert (
        rules(
            torch.mean, '[[rule]]\nrole = "apply"\nop = "mean"\ncompute = "float32"', backend="sim:tensorrt"
        )
        == []
    )


@pytest.mark.parametrize(("severity", "status", "count"), [("error", 1, 1), ("note", 0, 1), ("off", 0, 0)])
def test_severities(cli, target, policy_file, severity, status, count):
    run = cli("lint", target, "--policy", policy_file(f'[lint.severity]\nf64-upcast = "{severity}"'))
    assert (run.status, [each["severity"] for each in run.json["findings"]]) == (status, [severity] * count)


def test_suppressions_and_unused_ones(cli, target, policy_file):
    entry = '[[lint.suppress]]\nrule = "{}"\nfile = "linted.py"\nreason = "Measured."\n'
    run = cli(
        "lint", target, "--policy", policy_file(entry.format("f64-upcast") + entry.format("unfused-log"))
    )
    assert (run.status, run.json["findings"], run.json["suppressed"][0]["reason"]) == (0, [], "Measured.")
    assert [(each["rule"], each["line"]) for each in run.json["unused_suppressions"]] == [("unfused-log", 6)]
    assert "covers no finding" in run.out


def test_a_baseline_survives_unrelated_edits_and_fails_on_new_findings(cli, target, tmp_path):
    def edited(*changes):
        text = SOURCE
        for old, new in changes:
            text = text.replace(old, new)
        (tmp_path / "linted.py").write_text(text)
        run = cli("lint", f"{tmp_path}/{target}", "--baseline", "known.json")
        return run.status, [each["line"] for each in run.json["findings"]], run.json["fixed"]

    assert cli("lint", target, "--write-baseline", "known.json").status == 0
    assert edited(("  y =", "  x = x.float().cos().half()\n        y ="), ("4, 8", "2, 3")) == (0, [], 0)
    assert edited(("  y =", "  x = (x + 1).double().half()\n        y =")) == (1, [6], 0)
    assert edited(("x.double().sin()", "x.double().exp()")) == (1, [6], 1)


@pytest.mark.parametrize(
    "text", ["", "[]", '{"kind": "lint-baseline", "schema": 9}', '{"kind": "lint", "schema": 1}']
)
def test_a_broken_baseline_is_bad_input(cli, target, tmp_path, text):
    (tmp_path / "known.json").write_text(text)
    run = cli("lint", target, "--baseline", "known.json")
    assert (run.status, "--write-baseline" in run.err) == (2, True)


def test_several_targets_and_every_output(cli, target, tmp_path):
    class Sound(torch.nn.Module):
        def forward(self, x):
            return x.log_softmax(-1)

    torch.export.save(torch.export.export(Sound(), (X,)), "sound.pt2")
    run = cli("lint", "sound.pt2", target, "--sarif", "out.sarif", "--github", "--json", "out.json")
    report = json.loads((tmp_path / "out.json").read_text())
    (finding,) = report["findings"]
    assert (run.status, report["kind"], len(report["graphs"])) == (1, "lint", 2)
    assert (finding["op"], finding["module"], finding["line"]) == ("aten.to.dtype", "0", 6)
    assert "::error file=linted.py,line=6" in run.out
    assert json.loads((tmp_path / "out.sarif").read_text())["runs"][0]["results"][0]["ruleId"] == "f64-upcast"
    assert cli("lint", target, "--baseline", "out.json").status == 0


def test_the_fixed_program_lints_clean(cli, target, tmp_path):
    (tmp_path / "linted.py").write_text(SOURCE.replace(".double().sin()", ".double().sum(-1)"))
    run = cli("lint", target, "--fix", "fixed.pt2")
    assert (run.status, bool(run.json["fix"]["kept"])) == (1, True)
    assert cli("lint", "fixed.pt2").status == 0


@pytest.mark.parametrize(
    "options", [("--backend", "inducter"), ("--sarif", "no/such.sarif"), ("other.onnx", "--fix", "out.pt2")]
)
def test_bad_usage(cli, target, options):
    assert cli("lint", target, *options).status == 2


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_sound_model_is_quiet(cli, dtype):
    run = cli("lint", f"{ROOT}/examples/models.py:encoder", "--dtype", dtype)
    assert (run.status, run.json["findings"]) == (0, [])


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2", "microsoft/resnet-50"]
)
def test_pretrained_models_are_quiet(cli, name):
    pytest.importorskip("transformers")
    require_download(name)
    run = cli("lint", f"hf:{name}")
    assert (run.status, run.json["findings"]) == (0, [])
