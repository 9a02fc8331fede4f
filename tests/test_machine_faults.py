"""What happens when the machine, and not the model, is at fault."""

import errno
import json
import os
import signal
from pathlib import Path

import pytest

from .doubles import EXAMPLES

ENCODER = f"{EXAMPLES}:encoder"
HUGE = 2**44


@pytest.mark.parametrize(
    "body",
    [
        f"return torch.relu, (torch.ones({HUGE}),)",
        f"return torch.relu, (torch.ones(1).expand({HUGE}),)",
        f"return (lambda x: x.repeat({HUGE})), (torch.ones(1),)",
    ],
)
@pytest.mark.parametrize("command", ["compare", "diagnose"])
def test_a_model_too_large_for_memory(cli, tmp_path, command, body):
    (tmp_path / "big.py").write_text(f"import torch\ndef make(): {body}")
    run = cli(command, f"{tmp_path}/big.py:make")
    assert run.status == 2
    assert "memory" in run.err
    assert "Use smaller inputs" in " ".join(run.err.split())
    assert "shapes and dtypes" not in run.err


@pytest.mark.parametrize("fault", ["full", signal.SIGINT, signal.SIGTERM])
def test_a_write_that_is_cut_short_leaves_the_old_file(cli, tmp_path, monkeypatch, fault):
    report, whole = tmp_path / "report.json", Path.write_bytes
    report.write_text("{}")

    def cut(path, data):
        whole(path, data[:9])
        if len(data) > 9 and fault == "full":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if len(data) > 9:
            signal.raise_signal(fault)

    monkeypatch.setattr(Path, "write_bytes", cut)
    run = cli("policy", "show", "--json", report)
    assert run.status == (2 if fault == "full" else 130)
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("report.json", "{}")]


def test_a_report_never_replaces_an_input(cli, policy_file):
    path = policy_file("")
    assert cli("compare", ENCODER, f"--policy={path}", "--json", path).status == 2
    assert cli("compare", f"{path}:make", "--json", path).status == 2
    assert path.read_text() == "schema = 1\n"


def test_an_impossible_file_name(cli, tmp_path):
    run = cli("compare", ENCODER, "--json", tmp_path / ("x" * 5000))
    assert (run.status, "cannot write" in run.err) == (2, True)


def test_the_same_seed_gives_the_same_diagnosis(cli):
    def once():
        text = json.dumps(cli("diagnose", f"{EXAMPLES}:outlier", "--dtype", "float16", "--seed", 5).json)
        return json.loads(text, object_hook=lambda table: {k: v for k, v in table.items() if k != "seconds"})

    first = once()
    assert first["culprits"]
    assert once() == first
