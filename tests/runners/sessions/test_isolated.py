import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from numerics import compare, load_policy
from numerics._support import workers
from numerics.runners.backends import registry
from numerics.runners.runner import Runner
from tests import doubles
from tests.doubles import EXAMPLES, ROOT, job_of, named, run_job


@pytest.mark.parametrize(
    ("backend", "stage", "word"),
    [
        (doubles.raises, "compile", "no converter"),
        (doubles.aborts, "compile", "SIGABRT after: about to give up"),
        (doubles.spins, "compile", "limit of CPU time"),
        (doubles.exits, "compile", "SystemExit"),
        (doubles.crashes_running, "run", "SIGSEGV"),
        (doubles.hangs, "compile", "no answer within 3 s"),
        (doubles.returns_nothing, "compile", "must return a callable"),
    ],
)
def test_a_broken_compiler_is_inconclusive_and_the_others_still_run(backend, stage, word):
    timeout = 3 if backend is doubles.hangs else 120
    if backend is doubles.hangs:  # A worker that has imported it already, since that alone may take 3 s.
        compare(torch.exp, torch.ones(3), backends=named(doubles.honest))
        with workers.borrowed(named(doubles.honest)) as worker:
            workers._idle[named(backend)] = worker
    comparison = compare(torch.exp, torch.ones(3), backends=[named(backend), "cpu"], timeout=timeout)
    broken, cpu = comparison.results
    assert (broken.verdict, broken.stage, cpu.verdict) == ("inconclusive", stage, "pass")
    assert word in broken.reason
    assert comparison.verdict == "inconclusive"


def test_workers_stay_warm_quiet_and_without_telemetry(monkeypatch, capfd):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.delenv("OPENVINO_TELEMETRY_OPTOUT")
    runner = Runner(registry.find_backend(named(doubles.reports_process)), load_policy("default"), 0, 60)
    job = job_of(torch.exp, torch.ones(1))
    first, second = (run_job(runner, job).outputs[0].tolist() for _ in range(2))
    assert first == second
    assert first[0] != os.getpid()
    assert first[1] == 2
    assert "noise" not in "".join(capfd.readouterr())
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    assert run_job(runner, job).outputs[0][1] == 1


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_the_command(tmp_path, how):
    notice = tmp_path / "pid"
    command = [sys.executable, "-m", "numerics", "compare", f"{EXAMPLES}:encoder", "-b", named(doubles.hangs)]
    environment = os.environ | {"HANG_NOTICE": str(notice), "TMPDIR": str(tmp_path)}
    process = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE)
    while not (notice.exists() and notice.read_text()):
        assert process.poll() is None
        time.sleep(0.1)
    (scratch,) = tmp_path.glob("numerics-worker-*")
    (scratch / "model.onnx").write_text("half of it")
    process.send_signal(how)
    assert b"Traceback" not in process.communicate()[1]
    assert process.returncode not in (0, 1)
    for _ in range(100):
        # The worker leads a session, which holds all that it started.
        states = subprocess.run(["ps", "-o", "stat=", "-s", notice.read_text()], capture_output=True).stdout
        if all(state.startswith(b"Z") for state in states.split()) and not scratch.exists():
            return
        time.sleep(0.1)
    pytest.fail("a process or a file of the worker is left")


def test_a_worker_killed_for_memory_says_so_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("HANG_NOTICE", str(tmp_path / "notice"))
    (result,) = compare(
        torch.exp, torch.ones(3), backends=f"{ROOT}/tests/comparison/shapes/models.py:killed"
    ).results
    assert (result.verdict, result.stage) == ("inconclusive", "compile")
    assert "when memory runs out. Use smaller inputs" in result.reason
    pid, folder = (tmp_path / "notice").read_text().split(" ", 1)
    assert not Path(folder).exists()
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True).stdout
    assert state[:1] in (b"", b"Z")


@pytest.mark.parametrize("allocate", [bytearray, torch.empty])
def test_a_failed_allocation_is_named(allocate):
    (result,) = compare(torch.exp, torch.ones(3), backends=lambda *_: allocate(2**58)).results
    assert result.reason.startswith("out of memory")
