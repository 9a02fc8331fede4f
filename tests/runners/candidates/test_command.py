import os
import runpy
import select
import shlex
import subprocess
import sys

import pytest

from numerics._support.errors import NumericsError
from numerics._support.programs import LOG_BYTES, run_program
from numerics.model.runs import Run
from tests.doubles import ROOT

from .models import outcomes

COPY = "import os, shutil, sys; i, o = sys.argv[1:3]; copy = lambda k: shutil.copy(f'{i}/{k}.npz', o)\n"


def command(code, *words):
    return "cmd:" + shlex.join([sys.executable, "-S", "-c", COPY + code, "{inputs}", "{outputs}", *words])


def test_each_sample_has_its_own_outcome():
    code = """
copy(0), copy(4)
open(f'{o}/1.txt', 'w').write('\\033[1monly one\\033[0m\\nshape')
open(f'{o}/2.npz', 'w').write('PK')
open(f'{o}/timings.json', 'w').write('{"4": {"first_call": 2, "steady": 0.5}}')
print(sys.argv[3])"""
    first, refused, damaged, missing, last = outcomes(command(code, "$HOME; *"), 5)
    assert (first.seconds, last.seconds) == ({}, {"first_call": 2, "steady": 0.5})
    assert (last.names, last.outputs[0].tolist()) == (("x",), [4, 4])
    assert refused.reason == "only one shape"
    assert damaged.reason.startswith("the command's 2.npz cannot be read")
    assert missing.reason == "the command wrote no 3.npz after: $HOME; *"


def test_a_crash_never_leaves_every_sample_served():
    served, lost = outcomes(command("copy(0); sys.exit('no licence')"), 2)
    assert (type(served), lost.reason) == (Run, "the command exited with status 1 after: no licence")
    assert outcomes(command("copy(0); os.abort()"))[0].reason == "the command died of SIGABRT"


def test_a_hang_is_stopped_with_its_children(tmp_path):
    os.mkfifo(tmp_path / "held")
    held = os.open(tmp_path / "held", os.O_RDONLY | os.O_NONBLOCK)
    code = "import time; f = open(sys.argv[3], 'w'); print('loading', flush=True); os.fork(); time.sleep(60)"
    (stopped,) = outcomes(command(code, str(tmp_path / "held")), timeout=2)
    assert (stopped.at_limit, "limit of 2 s after: loading" in stopped.reason) == (True, True)
    assert select.select([held], [], [], 10)[0] == [held]  # It is readable once every writer has gone.
    os.close(held)


def test_only_the_end_of_a_log_is_kept(tmp_path):
    code = "import os; print('y' * 50_000_000, flush=True); print(os.fstat(1).st_size < 2**20)"
    status, log = run_program([sys.executable, "-S", "-c", code], 60, tmp_path)
    assert (status, len(log), log[-7:]) == (0, LOG_BYTES, b"y\nTrue\n")


def test_a_program_and_its_children_die_when_we_are_killed(tmp_path):
    os.mkfifo(fifo := tmp_path / "held")
    (scratch := tmp_path / "scratch").mkdir()
    code = f"import os, time; f = open({str(fifo)!r}, 'w'); "
    code += "os.fork() and print(file=f, flush=True); time.sleep(60)"
    ours = "from numerics._support.programs import run_program; import sys; "
    ours += "run_program(sys.argv[2:], 60, sys.argv[1])"
    with (
        subprocess.Popen([sys.executable, "-c", ours, scratch, sys.executable, "-S", "-c", code]) as parent,
        fifo.open("rb", buffering=0) as held,
    ):
        assert held.read(1) == b"\n"
        parent.kill()
        assert select.select([held], [], [], 10)[0] == [held]


@pytest.mark.parametrize("timings", ["[1]", '{"0": {"steady": NaN}}', '{"0": {"first": 1}}'])
def test_bad_timings_are_left_out_and_named(timings):
    (run,) = outcomes(command("copy(0); open(f'{o}/timings.json', 'w').write(sys.argv[3])", timings))
    assert (run.seconds, "timings.json was left out" in run.details["timings"]) == ({}, True)


def test_a_program_that_is_not_there_is_bad_input(tmp_path):
    with pytest.raises(NumericsError, match="is no program"):
        outcomes(f"cmd:{tmp_path}/absent {{outputs}}")


@pytest.mark.oneflow
@pytest.mark.skipif(
    not os.environ.get("NUMERICS_ONEFLOW_PYTHON"), reason="NUMERICS_ONEFLOW_PYTHON is not set"
)
@pytest.mark.parametrize("other_sizes", ["pass", "inconclusive"])
def test_oneflow(cli, tmp_path, monkeypatch, other_sizes):
    example, weights = ROOT / "examples" / "upsampler.py", tmp_path / "weights.npz"
    monkeypatch.setattr(sys, "argv", [str(example), str(weights)])
    runpy.run_path(str(example), run_name="__main__")
    words = [os.environ["NUMERICS_ONEFLOW_PYTHON"], example.with_name("oneflow_runner.py"), weights]
    words += ["{inputs}", "{outputs}", *["--one-graph"] * (other_sizes != "pass")]
    spec = "cmd:" + shlex.join(map(str, words))
    run = cli("compare", f"{example}:model", "--samples", f"{example}:sizes", "--candidate", spec)
    (result,) = run.json["results"]
    assert [each["verdict"] for each in result["samples"]] == ["pass", *[other_sizes] * 3, "pass"]
    assert other_sizes == "pass" or "ONLY accepts static inputs" in result["reason"]
