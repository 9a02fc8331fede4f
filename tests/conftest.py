import json
import logging
import os
import signal
from dataclasses import dataclass

import pytest

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
for name in (
    "GITHUB_ACTIONS",
    "GITHUB_STEP_SUMMARY",
):  # The tests' planted failures are no part of a job's summary.
    os.environ.pop(name, None)
# A shell starts a background job with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@dataclass
class Run:
    status: int
    out: str
    err: str
    json: dict | None


@pytest.fixture
def cli(capfd, tmp_path):
    """Runs the command in this process, with --json added."""
    from numerics.cli import main

    def run(*arguments):
        report = tmp_path / "cli-report.json"
        report.unlink(missing_ok=True)
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([*map(str, arguments), *([] if "--json" in arguments else ["--json", str(report)])])
        logging.getLogger("numerics").setLevel(logging.NOTSET)  # -v lasts for a process.
        out, err = capfd.readouterr()
        assert "Traceback" not in out + err
        return Run(stop.value.code, out, err, json.loads(report.read_text()) if report.exists() else None)

    return run


@pytest.fixture
def policy_file(tmp_path):
    def write(text, name="policy.toml"):
        path = tmp_path / name
        path.write_text("schema = 1\n" + text)
        return path

    return write


@pytest.fixture(autouse=True)
def _seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture
def torch_flags():
    """Puts the precision flags back to torch's defaults afterwards."""
    import torch

    yield torch.backends
    matmul = torch.backends.cuda.matmul
    torch.backends.cudnn.allow_tf32 = True
    matmul.allow_tf32 = matmul.allow_fp16_accumulation = False
    matmul.allow_fp16_reduced_precision_reduction = matmul.allow_bf16_reduced_precision_reduction = True


@pytest.fixture
def model_policy(policy_file):
    return lambda settings: policy_file(f'[[rule]]\nrole = "model"\n{settings}')
