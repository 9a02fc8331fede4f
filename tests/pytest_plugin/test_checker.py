import json
import subprocess
import sys

import pytest
import torch

from tests import doubles

TESTS = """
import pytest, torch

@pytest.mark.parametrize("scale", [1, 300])
def test_square(check_numerics, scale):
    check_numerics(lambda x: x * x, torch.full((4,), 1.5 * scale), dtype="float16")

@pytest.mark.numerics_known_failure("overflows", dtype="half")
def test_known(check_numerics):
    check_numerics(torch.exp, torch.full((4,), 20.0), dtype="float16")

@pytest.mark.numerics_known_failure("used to overflow")
def test_mended(check_numerics):
    check_numerics(torch.exp, torch.ones(4))

def test_random(check_numerics):
    check_numerics(torch.poisson, torch.ones(4))
"""


def run(pytester, *options):
    outcome = pytester.runpytest_subprocess("--numerics-json", "out.json", *options)
    path = pytester.path / "out.json"
    rows = (
        [{**row, "seconds": None, "details": None} for row in json.loads(path.read_text())["results"]]
        if path.exists()
        else None
    )
    return outcome, rows


def section(outcome):
    start = next(index for index, line in enumerate(outcome.outlines) if "= numerics =" in line)
    end = next(index for index, line in enumerate(outcome.outlines) if index > start and line.startswith("="))
    return outcome.outlines[start:end]


def test_the_plugin_does_not_import_torch(pytester):
    pytester.makepyfile("import sys\ndef test_plain(): assert 'torch' not in sys.modules")
    pytester.runpytest_subprocess().assert_outcomes(passed=1)
    code = "import sys, numerics.pytest_plugin; sys.exit('torch' in sys.modules or 'pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_serial_and_parallel_runs_report_alike(pytester):
    pytester.makepyfile(test_model=TESTS)
    # Workers report in any order, so this one is given the reverse.
    backwards = [f"test_model.py::test_{name}" for name in ("random", "mended", "known", "square")]
    modes = ["-p", "no:xdist"], ["-n", "1", *backwards]
    runs = [run(pytester, "--numerics-backends", "cpu", *mode) for mode in modes]
    for outcome, rows in runs:
        outcome.assert_outcomes(passed=1, failed=3, xfailed=1)
        assert rows == runs[0][1]
        assert section(outcome) == section(runs[0][0])
    assert {row["case"].partition("::")[2]: row["verdict"] for row in rows} == {
        "test_square[1]": "pass",
        "test_square[300]": "fail",
        "test_known": "fail",
        "test_mended": "pass",
        "test_random": "inconclusive",
    }


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_backend_skips_unless_it_was_named(pytester):
    pytester.makepyfile(
        "import torch\ndef test_exp(check_numerics): check_numerics(torch.exp, torch.ones(2))"
    )
    run(pytester)[0].assert_outcomes(passed=1, skipped=1)
    outcome, rows = run(pytester, "--numerics-backends", f"cuda,{doubles.named(doubles.honest)}")
    outcome.assert_outcomes(passed=1, failed=1)
    assert len({row["case"] for row in rows}) == 1


def test_a_dead_worker_gets_a_row(pytester):
    pytester.makepyfile("import os\ndef test_dies(check_numerics): os._exit(1)")
    outcome, rows = run(pytester, "--numerics-backends", "cpu", "-n", "1")
    assert outcome.ret == 1
    assert [(row["backend"], row["verdict"]) for row in rows] == [("cpu", "inconclusive")]


@pytest.mark.parametrize(
    "option", ["--numerics-backends=cpuu", "--numerics-policy=strikt", "--numerics-json=absent/x"]
)
def test_a_wrong_option_stops_the_run(pytester, option):
    outcome = pytester.runpytest_subprocess(option)
    assert outcome.ret == pytest.ExitCode.USAGE_ERROR
    assert "Traceback" not in outcome.stderr.str()
