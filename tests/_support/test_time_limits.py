"""The timeout bounds each stage in this process."""

import contextlib
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest
import torch

import numerics
from numerics._support.time_limits import OutOfTimeError, stage, time_limit

X = torch.ones(4)
LOOP = """
<ir_version: 9, opset_import: ["" : 17]>
g (float[4] x) => (float[4] y) <bool t = {1}> {
    y = Loop ("", t, x) <body = b (int64 i, bool c, float[4] a) => (bool co, float[4] ao) {
        co = Identity(c)
        ao = Add(a, x)
    }>
}
"""


def spin(x):
    while True:
        with contextlib.suppress(Exception):
            time.sleep(0.01)


@torch.library.custom_op("time_limits::slow_when_wide", mutates_args=())
def slow_when_wide(x: torch.Tensor) -> torch.Tensor:
    return spin(x) if x.dtype == torch.float64 else x + 1


slow_when_wide.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("model", "options", "where"),
    [
        (spin, {}, "capture"),
        (lambda x: time.sleep(600), {}, "capture"),
        (lambda x: slow_when_wide(x), {}, "reference"),
        (torch.exp, {"candidate": lambda x: spin(x)}, "run"),
    ],
)
def test_an_endless_stage_is_inconclusive(model, options, where):
    before = signal.getsignal(signal.SIGURG)
    (result,) = numerics.compare(model, X, timeout=1, **options).results
    assert (result.verdict, result.stage) == ("inconclusive", where)
    assert "did not end within 1 s" in result.reason
    assert signal.getsignal(signal.SIGURG) == before


def test_an_endless_export_gives_way_to_a_trace():
    (result,) = numerics.compare(
        lambda x: spin(x) if torch.compiler.is_exporting() else x + 1, X, timeout=1
    ).results
    assert result.verdict == "pass"


def test_an_endless_eager_run_among_several_samples_never_passes(cli, tmp_path):
    (model := tmp_path / "m.py").write_text(
        "import time, torch\ndef make(): return (lambda x: time.sleep(600)), (torch.ones(1),)\n"
        "def two(): return [(torch.ones(1),)] * 2"
    )
    run = cli("compare", f"{model}:make", "--samples", f"{model}:two", "--timeout", 1)
    assert (run.status, "did not end within 1 s" in " ".join((run.out + run.err).split())) == (3, True)


def test_it_holds_in_another_thread():
    with ThreadPoolExecutor() as pool:
        assert pool.submit(numerics.compare, spin, X, timeout=0.5).result(60).verdict == "inconclusive"


@pytest.mark.parametrize("as_candidate", [False, True])
def test_an_endless_onnx_loop(cli, tmp_path, as_candidate):
    onnx.save(onnx.parser.parse_model(LOOP), loop := tmp_path / "loop.onnx")
    (tmp_path / "m.py").write_text("import torch\ndef make(): return (lambda x: x + x), (torch.ones(4),)")
    words = [f"{tmp_path}/m.py:make", "-c", loop] if as_candidate else [loop]
    run = cli("compare", *words, "-b", "cpu", "--timeout", 1)
    assert (run.status, "did not end within 1 s" in run.json["results"][0]["reason"]) == (3, True)


@pytest.mark.parametrize("words", ["m.py:hangs", "m.py:make --samples m.py:endless"])
def test_endless_loading_exits_with_3(cli, tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.py").write_text(
        "import time, torch\ndef hangs(): time.sleep(600)\ndef make(): return torch.exp, (torch.ones(1),)\n"
        "def endless():\n    while True: yield (torch.ones(1),)"
    )
    run = cli("compare", *words.split(), "--timeout", 1)
    assert (run.status, "did not end within 1 s" in " ".join(run.err.split())) == (3, True)


def test_each_stage_has_its_own_time_and_imports_are_free(tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text("import time; time.sleep(1.5)")
    monkeypatch.syspath_prepend(tmp_path)
    with time_limit(1):
        for _ in range(4):
            with stage("a nap"):
                time.sleep(0.3)
        with stage("an import"):
            __import__("slow_to_import")
        with (
            pytest.raises(OutOfTimeError, match="a sleep"),
            stage("a sleep"),
            contextlib.suppress(BaseException),
        ):
            time.sleep(600)
