import io
import os
import signal
import subprocess
import sys
import time
import zipfile
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from torch import nn

from numerics import NumericsError, compare, load_policy
from numerics.backends import base, cuda, mlir_lowering, pool, registry
from numerics.backends.execution import Executor
from numerics.program.capture import Call, capture

from . import doubles
from .doubles import EXAMPLES, ROOT, named, require

BACKENDS = [*registry.backend_names(), "dynamo:aot_eager", named(doubles.honest)]


class Contract(nn.Module):
    """Keywords, strided, empty and unused inputs, hidden and mutated buffers, and every kind of output."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("offset", torch.randn(4), persistent=False)
        self.register_buffer("count", torch.zeros(4))

    def forward(self, x, unused, *, ids):
        self.count += 1
        y = self.linear(x).relu_() + self.offset
        return {"y": y, "rest": (y.mean(), ids * 3, ids > 1, y[:0] * 2)}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("backend", BACKENDS, ids=lambda name: name.rpartition("/")[2])
def test_contract(backend, dtype):
    require(backend)
    args, kwargs = (torch.randn(4, 3).t(), torch.ones(2)), {"ids": torch.arange(4)}
    (result,) = compare(
        Contract().eval(), args, kwargs, backends=backend, dtype=dtype, per_op=dtype == "float32"
    ).results
    assert (result.verdict, result.reason) == ("pass", None)
    assert len(result.outputs) == 6
    assert result.ran_dtype in (dtype, "float32")


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "mlir"])
def test_bfloat16_crosses_the_border(backend):
    require(backend)
    assert (
        compare(lambda x: torch.cat([x, x]), torch.randn(5), backends=backend, dtype="bfloat16").verdict
        == "pass"
    )


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is set on Linux only")
def test_a_lowering_that_never_ends_is_stopped(monkeypatch):
    require("mlir")
    monkeypatch.setattr("torch_mlir.fx.export_and_import", lambda *args, **options: bytearray(64 << 30))
    with pytest.raises(base.BackendError, match="does not end"):
        mlir_lowering.lower(capture(Call(torch.exp, (torch.ones(1),))))
    assert torch.empty(4 << 30, dtype=torch.uint8).numel()


def test_openvino_never_runs_float16_in_bfloat16():
    require("openvino")
    (result,) = compare(
        torch.mm, (torch.randn(64, 64), torch.randn(64, 64)), backends="openvino", dtype="float16"
    ).results
    assert result.verdict == "pass"
    assert result.ran_dtype in ("float16", "float32")


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "mlir"])
def test_unsigned_integers_cross_the_border(backend):
    require(backend)
    pixels = torch.tensor([0, 127, 128, 255], dtype=torch.uint8)
    assert compare(lambda x: (torch.cat([x, x]), x.float()), pixels, backends=backend).verdict == "pass"


def test_mlir_names_the_op_that_it_cannot_lower():
    require("mlir")
    (result,) = compare(lambda x: x.cummax(0).values, torch.rand(4), backends="mlir").results
    assert (result.stage, "cummax" in result.reason) == ("compile", True)


def test_mlir_keeps_float64():
    require("mlir")
    assert (
        compare(lambda x: x * x + x, torch.randn(50).double(), backends="mlir").results[0].relative_l2 < 1e-15
    )


def test_a_function_gets_the_undecomposed_graph_with_flat_inputs():
    layer = nn.Linear(3, 3)
    model, inputs = (lambda pair, *, b: layer(pair["a"]) + b), ({"a": torch.ones(2, 3)},)
    found = compare(model, inputs, {"b": torch.ones(3)}, backends=named(doubles.checks_contract)).results[0]
    assert (found.verdict, found.reason) == ("pass", None)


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
        pool._put_back(named(backend), pool._take(named(doubles.honest)))
    comparison = compare(torch.exp, torch.ones(3), backends=[named(backend), "cpu"], timeout=timeout)
    broken, cpu = comparison.results
    assert (broken.verdict, broken.stage, cpu.verdict) == ("inconclusive", stage, "pass")
    assert word in broken.reason
    assert comparison.verdict == "inconclusive"


def test_workers_stay_warm_quiet_and_without_telemetry(monkeypatch, capfd):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.delenv("OPENVINO_TELEMETRY_OPTOUT")
    executor = Executor(registry.find_backend(named(doubles.reports_process)), load_policy("default"), 0, 60)
    program = capture(Call(torch.exp, (torch.ones(1),)))
    first, second = (executor.run(program).outputs[0].tolist() for _ in range(2))
    assert first == second
    assert first[0] != os.getpid()
    assert first[1] == 2
    assert "noise" not in "".join(capfd.readouterr())
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    assert executor.run(program).outputs[0][1] == 1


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
    (result,) = compare(torch.exp, torch.ones(3), backends=f"{ROOT}/tests/shape_models.py:killed").results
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


@pytest.mark.parametrize(
    ("backend", "extra"),
    [
        ("onnxruntime", "cpu-backends"),
        ("openvino", "cpu-backends"),
        ("mlir", "cpu-backends"),
        ("tensorrt",) * 2,
    ],
)
def test_a_missing_backend_names_its_extra(monkeypatch, backend, extra):
    monkeypatch.setattr(base, "is_importable", lambda module: False)
    (result,) = compare(torch.exp, torch.ones(3), backends=backend).results
    assert (result.verdict, result.stage) == ("inconclusive", "load")
    assert f'pip install "torch-numerics[{extra}]"' in result.reason


def test_a_broken_pt2_is_bad_input(cli, tmp_path):
    path = tmp_path / "model.pt2"
    torch.export.save(torch.export.export(nn.Linear(64, 64).eval(), (torch.ones(64),)), path)
    whole, archive = path.read_bytes(), zipfile.ZipFile(io.BytesIO(path.read_bytes()))
    weights = max(archive.infolist(), key=lambda each: each.file_size).filename

    def rewritten(name, content):
        data = io.BytesIO()
        with zipfile.ZipFile(data, "w") as copy:
            for each in archive.namelist():
                if content is not None or not each.endswith(name):
                    copy.writestr(each, content if each.endswith(name) else archive.read(each))
        return data.getvalue()

    torch.save({"weight": torch.ones(2)}, path)
    at = whole.index(archive.read(weights)) + 100
    broken = [b"", b"text", whole[: len(whole) // 2], whole[:-10], path.read_bytes()]
    broken += [rewritten("models/model.json", b"{}"), rewritten(weights, None), rewritten(weights, b"1234")]
    broken += [whole[:at] + bytes(8) + whole[at + 8 :]]
    for index, content in enumerate(broken):
        path.write_bytes(content)
        run = cli("compare", path, "-b", "cpu")
        assert (index, run.status, "not a whole exported program" in run.err) == (index, 2, True), run.err


def test_falling_back_to_eager_is_no_pass(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    assert compare(torch.exp, torch.ones(3), backends="dynamo:aot_eager").verdict == "inconclusive"


def test_entry_points(monkeypatch):
    entries = {
        name: EntryPoint(name, f"tests.doubles:{name}", "numerics.backends") for name in ("honest", "gone")
    }
    monkeypatch.setattr(registry, "_registered", lambda: entries)
    honest, gone = compare(torch.exp, torch.ones(3), backends=["honest", "gone"]).results
    assert (honest.verdict, gone.verdict, gone.stage) == ("pass", "inconclusive", "load")


@pytest.mark.parametrize(
    ("backend", "word"),
    [
        ("dynamo:inductr", '"inductor"'),
        (named(doubles.honest) + "y", '"honest"'),
        ("absent.py:fn", "no file"),
    ],
)
def test_a_misnamed_backend_is_bad_input(backend, word):
    with pytest.raises(NumericsError, match=word):
        compare(torch.exp, torch.ones(3), backends=backend)


@pytest.mark.parametrize(("policy", "allowed"), [("default", False), ("relaxed", True)])
def test_cuda_flags_follow_the_policy(policy, allowed, torch_flags):
    program = capture(Call(nn.Linear(2, 2), (torch.ones(2),)))
    flags = cuda.set_flags(Executor(cuda.Cuda(), load_policy(policy), 0, 60).options(program))
    assert flags["cuda.matmul.allow_tf32"] is flags["cudnn.allow_tf32"] is allowed
    assert flags["cuda.matmul.allow_bf16_reduced_precision_reduction"] is False


def test_a_program_moves_to_a_device_whole():
    layer = nn.Linear(2, 2)
    program = capture(Call(lambda x: layer(x) + torch.arange(2) + torch.tensor([1.0, 2.0]), (torch.ones(2),)))
    (output,) = cuda.on_device(program, torch.device("meta"))(torch.ones(2, device="meta"))
    assert output.is_meta
