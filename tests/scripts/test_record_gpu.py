import json
import os
import re
import subprocess
import sys
import time
import zipfile
from types import SimpleNamespace

import pytest
import torch

import numerics.cli
from benchmarks import printed
from scripts import predictions, record_gpu
from tests.doubles import ROOT
from tests.runners.recording.models import replay

MARKED = f"import pytest\ngpu = pytest.mark.{'gpu'}\n"  # Spelled so that this file is not collected.


def test_predictions_are_counted_by_kind():
    def rows(verdicts):
        return [
            {"case": f"c{i}", "dtype": "float16", "verdict": each} for i, each in enumerate(verdicts.split())
        ]

    real, simulated = "pass fail fail pass pass inconclusive pass", "pass fail pass fail inconclusive pass"
    assert predictions.verdict_lines(rows(real), rows(simulated), "sim") == [
        "sim predicted the real verdict in 2 of 5 (40.0%) cases",
        "  real failures foreseen: 1 of 2 (50.0%)",
        "  false passes: 1, false alarms: 1, no prediction: 1",
        "  not counted: 2 with no real verdict, or not simulated in time",
        "  real fail, simulated pass: c2",
        "  real pass, simulated fail: c3",
    ]


def test_printed_results_that_the_simulation_gets_wrong_are_named():
    devices = {
        "right": {"measured": "1", "simulated": "1", "as_printed": True, "as_simulated": True},
        "wrong": {"measured": "2", "simulated": "3", "as_printed": True, "as_simulated": False},
        "old": {"error": "no bfloat16\nmore"},
    }
    assert predictions.printed_lines([{"name": k, "device": v} for k, v in devices.items()], "sim") == [
        "this device gave what was printed in 2 of 2 (100.0%) public results",
        "sim gave this device's values in 1 of 2 (50.0%) of them",
        "  real 2, simulated 3: wrong",
        "  not run: old: no bfloat16",
    ]


def test_only_the_tests_marked_gpu_run_and_each_outcome_is_told(tmp_path):
    (tmp_path / "reports").mkdir()
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpu")
    (tmp_path / "test_unmarked.py").write_text("import a_missing_package")
    (tmp_path / "test_broken.py").write_text(f"{MARKED}import a_missing_package")
    bodies = {"passes": "pass", "fails": "raise ValueError('wrong')", "skips": "pytest.skip('no TensorRT')"}
    tests = "".join(f"@gpu\ndef test_{name}(): {body}\n" for name, body in bodies.items())
    (tmp_path / "test_marked.py").write_text(f"{MARKED}{tests}def test_other(): 1 / 0")
    job = record_gpu.start_tests(tmp_path, tmp_path)
    record_gpu.finish([job], time.monotonic() + 300)
    assert job.problem() is None
    assert predictions.gpu_test_lines(job.rows()) == [
        "tests marked gpu: 1 passed, 2 failed, 1 skipped",
        "  failed: test_broken: collection failure",
        "  failed: test_marked.test_fails: ValueError: wrong",
        "  1 skipped: no TensorRT",
    ]


def test_the_script_runs_from_a_checkout_and_refuses_an_output_that_it_cannot_write(tmp_path):
    command = [sys.executable, ROOT / "scripts" / "record_gpu.py", "--output=."]
    bare = os.environ | {"PYTHONPATH": ""}
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=bare)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert done.stderr.startswith("error: ")


def test_without_a_gpu_nothing_is_written(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["record_gpu.py", f"--output={tmp_path / 'gpu.zip'}"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert (record_gpu.main(), list(tmp_path.iterdir())) == (3, [])
    assert capsys.readouterr().err.startswith("cuda cannot run here")


class InThisProcess:
    """Stands in for `Popen` of `python -m ...`. Six jobs would take 40 seconds to import torch."""

    def __init__(self, command, **_):
        module, *arguments = command[2:]
        entry = {"numerics": numerics.cli.main, "pytest": pytest.main, "benchmarks.printed": printed.main}
        try:
            self.returncode = entry[module](arguments)
        except SystemExit as stop:
            self.returncode = stop.code

    def poll(self, timeout=None):
        return self.returncode

    wait = poll


def test_record_gpu_with_the_cpu_in_place_of_the_gpu(cli, tmp_path, monkeypatch, capfd):
    from suites.catalog import all_cases

    archive = tmp_path / "gpu.zip"
    arguments = ["--backend=cpu", f"--output={archive}", "--op=sum", "--dtype=float32"]
    arguments += ["-k=sum/short-rows-float16", str(ROOT / "suites/test_reductions.py")]
    monkeypatch.setattr(sys, "argv", ["record_gpu.py", *arguments])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    monkeypatch.setattr(
        record_gpu, "subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": InThisProcess})
    )
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpu")
    (tmp_path / "test_on_a_gpu.py").write_text(f"{MARKED}@gpu\ndef test_it(): pass")
    monkeypatch.setattr(record_gpu, "TESTS", tmp_path)
    monkeypatch.setattr(printed, "SETS", {"some": printed.KNOWN[:2]})
    status, (out, err) = record_gpu.main(), capfd.readouterr()
    assert status == 0, out + err
    summary = out.partition("against cpu:")[2]
    assert "predicted the real verdict in 1 of 1" in summary
    assert re.search(r"gave this device's values in \d of 2", summary)
    assert "tests marked gpu: 1 passed, 0 failed" in summary

    with zipfile.ZipFile(archive) as opened:
        live = json.loads(opened.read("reports/probes-on-cpu.json"))["probes"]
        assert {"reports/printed-results.json", "reports/tests-marked-gpu.xml"} <= set(opened.namelist())
    probed = cli("probe", "--backend", f"replay:{archive}", "--op", "sum", "--dtype", "float32").json
    assert (probed["basis"], probed["probes"], live[0]["accumulate"]) == ("recorded", live, "float32")
    case = next(each for each in all_cases() if each.id == "sum/short-rows")
    (result,) = replay(archive, *case.sample("float16"), dtype="float16")
    assert (result.verdict, result.details["recorded"]["backend"]) == ("pass", "cpu")
