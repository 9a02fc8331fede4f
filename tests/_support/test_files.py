import errno
import os
import signal
from pathlib import Path

import pytest

from tests.doubles import EXAMPLES

ENCODER = f"{EXAMPLES}:encoder"


@pytest.mark.parametrize("fault", ["full", signal.SIGINT, signal.SIGTERM])
def test_a_write_that_is_cut_short_leaves_the_old_file(cli, tmp_path, monkeypatch, fault):
    report, whole = tmp_path / "report.json", Path.write_bytes
    assert cli("policy", "show", "strict", "--json", report).status == 0
    before = report.read_text()

    def cut(path, data):
        whole(path, data[:9])
        if len(data) > 9 and fault == "full":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if len(data) > 9:
            signal.raise_signal(fault)

    monkeypatch.setattr(Path, "write_bytes", cut)
    run = cli("policy", "show", "--json", report)
    assert run.status == (2 if fault == "full" else 130)
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("report.json", before)]


def test_a_report_never_replaces_an_input(cli, policy_file):
    path = policy_file("")
    assert cli("compare", ENCODER, f"--policy={path}", "--json", path).status == 2
    assert cli("compare", f"{path}:make", "--json", path).status == 2
    assert path.read_text() == "schema = 1\n"


def test_an_impossible_file_name(cli, tmp_path):
    run = cli("compare", ENCODER, "--json", tmp_path / ("x" * 5000))
    assert (run.status, "cannot write" in run.err) == (2, True)
