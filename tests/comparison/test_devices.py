"""`--device` and code that is written for CUDA, on a machine with no GPU."""

import re
import subprocess
import sys

import pytest
import torch

from numerics import NumericsError, compare
from numerics.comparison.request import Request
from numerics.policy.rules import backend_matches
from tests.comparison import cuda_models as models
from tests.doubles import ROOT

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")


@pytest.mark.skipif(sys.platform != "linux" or torch.version.cuda, reason="it needs a CPU build, on Linux")
def test_the_gpu_tests_pass_on_a_stand_in_and_what_they_exported_opens_here(cli, tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.stand_in_cuda", "-p", "no:cacheprovider"]
    command += [f"--basetemp={tmp_path / 'there'}", "tests/comparison/test_on_cuda.py", "-k", "not _real_"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert re.search(r"^\d+ passed, \d+ deselected", done.stdout, re.MULTILINE), done.stdout + done.stderr

    saved = next(tmp_path.rglob("model.pt2"))
    assert cli("compare", saved, "-b", "cpu,sim:pytorch-cuda", "--dtype", "float16").status == 0
    run = cli("compare", f"{models.__file__}:attention", "--candidate", saved)
    assert (run.status != 0, "saved on CUDA" in run.out + run.err) == (True, True)


def test_code_that_names_cuda_is_judged_on_the_cpu_with_a_warning():
    assert compare(*models.names_cuda(), backends="sim:pytorch-cuda").warnings == ()
    found = compare(lambda x: x.to(0) + 1, (torch.ones(2),))
    assert (found.verdict, "meant for CUDA" in found.warnings[0]) == ("pass", True)
    assert compare(*models.names_cuda(), device="cpu").warnings == ()


def test_the_truth_ignores_another_default_device():
    args = torch.randn(4, 3).t(), torch.randn(4, 2)
    with torch.device("meta"):
        assert compare(torch.mm, args).verdict == "pass"


@pytest.mark.parametrize("options", [[], ["-b", "inductor"], ["--candidate", f"{models.__file__}:insisting"]])
def test_with_no_gpu_nothing_runs_on_the_cpu_in_its_name(cli, options):
    run = cli("compare", f"{models.__file__}:squares", "--device", "cuda", *options)
    (result,) = run.json["results"]
    assert (run.status, result["verdict"], "CUDA" in result["reason"]) == (3, "inconclusive", True)


def test_what_the_device_makes_of_each_backend():
    named = "inductor,inductor@cuda,dynamo:eager,cuda,tensorrt,sim:tensorrt,onnxruntime:level=basic"
    request = Request.of(named, policy="default", seed=0, device="CUDA:0")
    labels = [each.label for each in request.runners]
    assert labels == [
        "inductor@cuda",
        "dynamo:eager@cuda",
        "cuda",
        "tensorrt",
        "sim:tensorrt",
        "onnxruntime:CUDAExecutionProvider:level=basic",
    ]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"device": "cuda:1"}, "CUDA_VISIBLE_DEVICES"),
        ({"device": "mps"}, "Give cpu or cuda"),
        ({"device": "cuda", "backends": "openvino"}, "runs only on the CPU"),
        ({"backends": "mlir@cuda"}, "cannot be moved"),
    ],
)
def test_a_device_that_cannot_be_had_is_refused(options, words):
    with pytest.raises(NumericsError, match=words):
        compare(torch.neg, (torch.ones(2),), **options)


def test_a_rule_for_a_backend_holds_on_either_device_unless_it_names_cuda():
    assert backend_matches("inductor@cuda", "inductor")
    assert backend_matches("inductor@cuda", "inductor@cuda")
    assert not backend_matches("inductor", "inductor@cuda")
    assert not backend_matches("inductor@cuda", "cuda")
