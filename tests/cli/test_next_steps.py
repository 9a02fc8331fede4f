import os
import shlex
import subprocess
import sys

import pytest

from tests.doubles import ROOT
from tests.onnx_files import RMS_NORM, parsed


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def suggested(run):
    *_, why, command = (line for line in run.out.splitlines() if not line.startswith("wrote "))
    assert why.startswith("next: ")
    return command.strip()


def test_the_next_commands_lead_from_a_hidden_overflow_to_a_mended_file(cli, tmp_path):
    name = parsed(tmp_path / "it's $(my) norm.onnx", RMS_NORM).name
    (tmp_path / "mended.onnx").write_text("the user's own")
    run = cli("compare", name, "--dtype", "float16", "-b", "onnxruntime", "--seed", "3")
    seen = []
    while "next: " in run.out:
        seen.append(shlex.split(suggested(run)))
        run = cli(*seen[-1][1:])
    options = [name, "--backend", "cpu", "--dtype", "float16", "--seed", "3"]
    assert seen == [
        ["numerics", "compare", *options],
        ["numerics", "diagnose", *options],
        ["numerics", "diagnose", *options, "--fix", "mended-2.onnx"],
    ]
    assert (tmp_path / "mended-2.onnx").exists()


def test_only_the_backend_that_fails_is_diagnosed(cli, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\n"
        "def make(): return torch.nn.Tanh(), (torch.randn(8),)\n"
        "def off(model, args): return lambda x: model(x) * 1.1\n"
    )
    run = cli("compare", "mine.py:make", "-b", "cpu", "-c", "mine.py:off")
    assert "computes something wrongly" in run.out
    assert suggested(run) == "numerics diagnose mine.py:make --candidate mine.py:off"
    assert "next" not in cli("compare", "mine.py:make", "-b", "cpu").out


def test_a_written_policy_leads_to_patch(cli):
    run = cli("diagnose", f"{ROOT}/tests/faults.py:square_overflow", "--dtype", "half", "--fix", "fix.toml")
    assert suggested(run) == 'numerics.patch(model, "fix.toml", dtype="float16")'


def test_an_accent_in_an_ascii_locale(tmp_path):
    (tmp_path / "ours.toml").write_text('schema = 1\ndescription = "Café"\n', encoding="utf-8")
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "numerics", "policy", "show", "ours.toml"]
    assert b"Caf\\xe9" in subprocess.run(command, env=ascii_only, capture_output=True, check=True).stdout


def test_the_policy_of_a_function_leads_to_apply_policy(cli, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\ndef make(): return lambda x: x * x.pow(2).mean().rsqrt(), (torch.arange(400.0),)\n"
    )
    run = cli("diagnose", "mine.py:make", "--dtype", "half", "--fix", "fix.toml")
    assert suggested(run) == 'numerics.apply_policy(model, args, "fix.toml", dtype="float16")'
