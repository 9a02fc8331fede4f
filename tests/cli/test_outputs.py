"""An output replaces only an earlier one of its kind, and never an input."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch

import numerics
from tests.doubles import EXAMPLES, ROOT


@pytest.mark.parametrize(
    "options",
    [
        "--inputs bug_data.pt --repro bug.py",
        "--samples ./bug_data.pt --repro bug.py",
        "--candidate bug_data.pt --repro bug.py",
        "--inputs bug_data.pt --html bug_data.pt",
        "--inputs bug_data.pt --fix bug_data.pt",
        "--samples calls --repro calls/bug.py",
        "--samples calls --json calls/bug_data.pt",
        "--fix out.txt --html out.txt",
    ],
)
def test_diagnose_refuses_to_write_over_a_file_that_it_names(cli, tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "calls").mkdir()
    files = [tmp_path / "bug_data.pt", tmp_path / "calls" / "bug_data.pt"]
    for file in files:
        torch.save([torch.ones(2)], file)
    before = [file.read_bytes() for file in files]
    run = cli("diagnose", f"{EXAMPLES}:outlier", "--dtype", "float16", *options.split())
    assert run.status == 2
    assert "Write to another file" in " ".join(run.err.split())
    assert [file.read_bytes() for file in files] == before


def test_a_report_may_be_written_again_beside_a_recording(cli, tmp_path):
    report = tmp_path / "report.json"
    report.touch()
    assert cli("compare", f"{EXAMPLES}:large_mean", "--record", tmp_path, "--json", report).status == 0
    assert "results" in report.read_text()


OVERFLOWING = "diagnose models.py:overflowing -b cpu --dtype float16"
UNFUSED = "lint models.py:unfused --dtype float16"
PROBE = "probe -b cpu --op sum --dtype float32"
WRITERS = {
    "policy show --json out.json": ["out.json"],
    "policy init out.toml --force": ["out.toml"],
    f"{PROBE} --write-policy out.toml": ["out.toml"],
    f"{UNFUSED} --sarif out.sarif --write-baseline out.json --fix out.pt2": [
        "out.sarif",
        "out.json",
        "out.pt2",
    ],
    f"{OVERFLOWING} --fix out.toml --html out.html --repro out.py": [
        "out.toml",
        "out.html",
        "out.py",
        "out_data.pt",
    ],
    "diagnose square.py:make -b cpu --dtype float16 --fix out.onnx --repro cut.onnx": [
        "out.onnx",
        "cut.onnx",
        "cut_inputs.json",
    ],
}
SQUARE = """
import torch
class Norm(torch.nn.Module):
    def forward(self, x): return x / (x * x).mean(-1, keepdim=True).sqrt()
def make(): return Norm().eval(), (torch.randn(4, 8) * 400,)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "release" / "stored", tmp_path / "project"))
    Path("square.py").write_text(SQUARE)


def is_refused(cli, line, name):
    before, run = Path(name).read_bytes(), cli(*line.split())
    return run.status == 2 and name in run.err and Path(name).read_bytes() == before


@pytest.mark.parametrize("line", WRITERS)
def test_each_file_is_named_and_replaces_only_its_own_kind(cli, project, line):
    for name in WRITERS[line]:
        for theirs in ("my data", '{"kind": "mine", "schema": 1}', Path("models.py").read_text()):
            Path(name).write_text(theirs)
            assert is_refused(cli, line, name)
        Path(name).write_text("")
    for _ in ("over empty files", "over its own"):
        run = cli(*line.split())
        assert run.status in (0, 1), run.err
        named = " ".join(run.out.split()).lower().partition("wrote ")[2]
        assert [name for name in WRITERS[line] if name not in named or not Path(name).stat().st_size] == []


@pytest.mark.parametrize(
    ("line", "name"),
    [
        (f"{OVERFLOWING} --fix fix.toml", "fix.toml"),
        (f"{UNFUSED} --write-baseline lint-baseline.json", "lint-baseline.json"),
        (f"{UNFUSED} --json lint-report.json", "lint-report.json"),
    ],
)
def test_what_the_release_wrote_is_replaced(cli, project, line, name):
    Path(name).write_text(before := Path(name).read_text() + "\n\n")
    assert cli(*line.split()).status in (0, 1)
    assert Path(name).read_text() != before


@pytest.mark.parametrize(
    ("line", "name"),
    [
        (f"{OVERFLOWING} --policy fix.toml --fix ./fix.toml", "fix.toml"),
        (f"{OVERFLOWING} --policy ours.toml --fix fix.toml", "fix.toml"),
        (f"{OVERFLOWING} --fix ours.toml", "ours.toml"),
        (f"{OVERFLOWING} --fix pyproject.toml", "pyproject.toml"),
        (f"{PROBE} --write-policy fix.toml", "fix.toml"),
        (f"{UNFUSED} --baseline lint-report.json --json lint-report.json", "lint-report.json"),
        (f"{UNFUSED} --write-baseline lint-report.json", "lint-report.json"),
        ("policy init known.json --force", "known.json"),
    ],
)
def test_a_file_that_is_read_or_of_another_kind_is_kept(cli, project, line, name):
    Path("ours.toml").write_text('schema = 1\nextends = "fix.toml"\n')
    Path("pyproject.toml").touch()
    shutil.copy("lint-report.json", "known.json")
    assert is_refused(cli, line, name)


def test_a_users_own_models_are_kept(cli, project, monkeypatch):
    model, x = torch.nn.Linear(8, 64).eval(), torch.randn(4, 8)
    torch.export.save(torch.export.export(model, (x,)), "mine.pt2")
    assert is_refused(cli, f"{UNFUSED} --fix mine.pt2", "mine.pt2")

    def mend(target, path):
        return numerics.diagnose(target, x, backend="cpu", dtype="float16", fix=path).written

    monkeypatch.setattr("numerics.onnx.model._ONE_FILE", 0)
    assert mend(model, "a.onnx") == mend(model, "a.onnx") == ("a.onnx", "a.onnx.data")
    with pytest.raises(numerics.NumericsError, match="one of the inputs"):
        mend("a.onnx", "a.onnx")
    Path("b.onnx.data").write_text("my weights")
    with pytest.raises(numerics.NumericsError, match=r"b\.onnx\.data exists"):
        mend("a.onnx", "b.onnx")
    assert (Path("b.onnx.data").read_text(), Path("b.onnx").exists()) == ("my weights", False)
    mine = onnx.load("a.onnx")
    del mine.metadata_props[:]
    onnx.save(mine, "mine.onnx")
    with pytest.raises(numerics.NumericsError, match="no earlier mended ONNX file"):
        mend(model, "mine.onnx")


@pytest.mark.parametrize("kind", ["json", "html"])
def test_pytest_keeps_a_test_file_and_names_its_report(pytester, kind):
    test = pytester.makepyfile(test_mine="def test_a(): pass")
    assert pytester.runpytest(f"--numerics-{kind}", test.name).ret == pytest.ExitCode.USAGE_ERROR
    assert test.read_text() == "def test_a(): pass"
    for _ in range(2):
        run = pytester.runpytest(f"--numerics-{kind}=report")
        assert run.ret == pytest.ExitCode.OK
        run.stdout.fnmatch_lines(["wrote *report"])


def test_a_reader_that_leaves_costs_neither_the_report_nor_the_status(tmp_path):
    command = [sys.executable, "-m", "numerics", "policy", "show", "default", "--json", tmp_path / "p.json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 0
    assert json.loads((tmp_path / "p.json").read_text())["rules"]
