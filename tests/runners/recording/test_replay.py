import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from numerics.comparison.compare import run_comparison
from numerics.comparison.request import Request
from numerics.model.target import Target
from numerics.policy.catalog.backends import BUILT_IN, Facts
from numerics.runners.backends.function import Function
from numerics.runners.recording import machine
from numerics.runners.recording.folder import Folder
from scripts.archive import write_archive
from tests import doubles
from tests.runners.recording.models import X, replay

KEPT = Path(__file__).with_name("stored")
SMALL = f"{KEPT / 'model.py'}:small"


def record(folder, model, args, backends="cpu", dtype=None, policy=None, per_op=False):
    request = Request.of(backends, dtype=dtype, policy=policy, per_op=per_op).for_case(
        "case", Folder(folder).save
    )
    return run_comparison(Target.checked(model, args), request, "case").results


def as_named(name, backend):
    def function(module, inputs):
        return backend(module, inputs)

    named = Function(function)
    named.name, named.facts = name, replace(BUILT_IN.get(name, Facts()), isolated=False, fuses=True)
    return named


def admits_to_float32(module, inputs):
    run = doubles.secretly_wide(module, inputs)
    run.ran_dtype = "float32"
    return run


def overflowing(x):
    return (x * 200).square().mean(-1).sqrt()


def test_a_replay_gives_the_result_of_the_live_run(tmp_path):
    backends = [
        "cpu",
        admits_to_float32,
        doubles.raises,
        as_named("malformed", doubles.changing_outputs(lambda outputs: [None])),
        as_named("writes", lambda module, _: lambda x: (module(x), x.zero_())[0]),
        "sim:tensorrt",
    ]
    for index, model in enumerate((overflowing, lambda x: x.t().exp().sum(0))):
        folder = tmp_path / f"at@{index}"
        live = record(folder, model, X, backends, "float16", per_op=True)
        replayed = {each.backend: each for each in replay(folder, model, X, dtype="float16", per_op=True)}
        assert len(replayed) == len(live)
        for first in live:
            again = replayed[f"replay:{folder}@{first.backend}"]
            assert again.basis == ("simulated" if first.basis == "simulated" else "recorded")
            assert ("recorded" in again.details) == (first.ran_dtype is not None)
            details = {key: value for key, value in again.details.items() if key != "recorded"}
            assert details == json.loads(json.dumps(first.details))
            same = replace(again, backend=first.backend, basis=first.basis, details=first.details)
            assert repr(replace(same, seconds={})) == repr(replace(first, seconds={}))
        if model is overflowing:
            assert [(each.verdict, each.stage, each.ran_dtype) for each in live[:3]] == [
                ("fail", "compare", "float16"),
                ("inconclusive", "compare", "float32"),
                ("inconclusive", "compile", None),
            ]
    assert live[0].verdict == "pass"
    assert live[0].ops
    assert live[-1].details["choices"]


def test_any_change_is_stale_and_never_passes(tmp_path):
    model, other = nn.Linear(12, 3).eval(), nn.Linear(12, 3).eval()
    record(tmp_path, model, X)
    assert replay(tmp_path, model, X)[0].verdict == "pass"
    nudged = X.clone()
    nudged[0, 0] = torch.nextafter(X[0, 0], X[0, 1])
    for changed, args, cause in (
        (model, nudged, "the inputs"),
        (model, X.t().contiguous().t(), "the inputs"),
        (other, X, "weights"),
        (lambda x: model(x.double().float()), X, "graph"),
    ):
        (result,) = replay(tmp_path, changed, args)
        assert (result.verdict, result.basis) == ("inconclusive", "recorded")
        assert "stale" in result.reason
        assert f"{cause} changed" in result.reason
    (missing,) = replay(tmp_path, torch.sin, X + 1)
    assert (missing.verdict, "no entry" in missing.reason) == ("inconclusive", True)
    record(tmp_path, overflowing, X)
    (whole_only,) = replay(tmp_path, overflowing, X, per_op=True)
    assert (whole_only.verdict, "--per-op" in whole_only.reason) == ("inconclusive", True)


def test_the_policy_holds_for_a_replay_as_for_its_backend(tmp_path, policy_file):
    cuda, model = as_named("cuda", doubles.honest), nn.Linear(12, 3).eval()
    fix = policy_file('[[rule]]\nrole = "apply"\nbackend = "cuda"\nmodule = "*"\ncompute = "float32"\n')
    record(tmp_path, overflowing, X, cuda, "float16", fix)
    (fixed,) = replay(tmp_path, overflowing, X, dtype="float16", policy=fix)
    assert (fixed.verdict, len(fixed.applied)) == ("pass", 1)
    assert "stale" in replay(tmp_path, overflowing, X, dtype="float16")[0].reason

    record(tmp_path, model, X, [cuda, "cpu"])
    on_cpu, on_cuda = replay(tmp_path, model, X, policy="relaxed")
    assert (on_cpu.verdict, on_cuda.verdict) == ("pass", "inconclusive")
    assert "tf32_matmul = False" in on_cuda.reason


def test_another_torch_may_spell_the_graph_differently(tmp_path, monkeypatch):
    def then(x):
        return x[:].clone().to(torch.float32).reshape(-1).to(torch.float64).exp()

    def now(x):
        return x.view(-1).double().exp()

    record(tmp_path / "same", then, X)
    assert "stale" in replay(tmp_path / "same", now, X)[0].reason
    monkeypatch.setattr(machine, "versions", lambda: {"torch": "2.0.1+cu118"})
    record(tmp_path / "older", then, X)
    assert replay(tmp_path / "older", now, X)[0].verdict == "pass"
    (changed,) = replay(tmp_path / "older", lambda x: x.view(-1).half().double().exp(), X)
    assert changed.verdict == "inconclusive"
    assert "torch 2.0.1+cu118" in changed.reason


def test_format_version_1_opens_and_its_random_numbers_are_repeated(cli, tmp_path):
    write_archive(KEPT / "v1", tmp_path / "v1.zip", 1 << 20)
    for place in (KEPT / "v1", tmp_path / "v1.zip"):
        run = cli("compare", SMALL, "--backend", f"replay:{place}")
        (row,) = run.json["results"]
        assert (run.status, row["backend"], row["basis"]) == (0, f"replay:{place}", "recorded")
        assert row["details"]["recorded"]["versions"]["torch"].startswith("2.13")
        assert row["details"]["recorded"]["device"] in run.out
    reseeded = cli("compare", SMALL, "--backend", f"replay:{KEPT / 'v1'}", "--seed", 1)
    assert (reseeded.status, "is stale:" in reseeded.out) == (3, True)
    halved = cli("compare", SMALL, "--backend", f"replay:{KEPT / 'v1'}", "--dtype", "float16")
    assert (halved.status, "only in float32" in halved.out) == (3, True)
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        shutil.copytree(KEPT / "v1" / "runs", tmp_path / "bare" / "runs")
        assert cli("compare", SMALL, "--backend", f"replay:{tmp_path / 'bare'}").status == 3


def flipped(data):
    return data[:200] + bytes([data[200] ^ 1]) + data[201:]


@pytest.mark.parametrize(
    ("pattern", "damage", "cause"),
    [
        ("runs/*.json", lambda data: data[:300], "cut short"),
        ("runs/*.json", lambda data: b"", "empty"),
        ("runs/*.json", lambda data: b"[]", "not an entry"),
        ("runs/*.json", lambda data: data.replace(b'"fuses": false', b'"fuses": true'), "checksum"),
        ("runs/*.json", lambda data: data.replace(b'"schema": 1', b'"schema": 2'), "Upgrade"),
        ("runs/*.json", None, "holds no recording"),
        ("runs/*.npz", lambda data: data[:-1], "of its"),
        ("runs/*.npz", flipped, "checksum"),
        ("runs/*.npz", None, "is missing"),
        ("draws/*.npz", flipped, "checksum"),
    ],
)
def test_a_damaged_recording_is_bad_input(cli, tmp_path, pattern, damage, cause):
    folder = shutil.copytree(KEPT / "v1", tmp_path / "copy")
    (file,) = folder.glob(pattern)
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    run = cli("compare", SMALL, "--backend", f"replay:{folder}")
    assert (run.status, cause in run.err, SMALL in run.err) == (2, True, False)


def test_bad_places_and_names(cli, tmp_path):
    both, archive = tmp_path / "deep" / "both", tmp_path / "cut.zip"
    made = cli("compare", SMALL, "-b", "cpu", "-b", "sim:pytorch-cpu", "-b", "cuda", "--record", both)
    assert f"replay:{both}" in made.out
    write_archive(both, archive, 1 << 20)
    archive.write_bytes(archive.read_bytes()[:-40])
    for arguments, cause in (
        (["compare", SMALL, "-b", "replay:"], "replay:DIR"),
        (["compare", SMALL, "-b", f"replay:{tmp_path / 'none'}"], "no recording at"),
        (["compare", SMALL, "-b", f"replay:{archive}"], "cut short"),
        (["compare", SMALL, "-b", f"replay:{both}@cpy"], 'Did you mean "cpu"'),
        (["probe", "-b", f"replay:{both}"], f"replay:{both}@sim:pytorch-cpu"),
        (["compare", SMALL, "--record", archive], "it is a file"),
        (["compare", SMALL, "-b", f"replay:{both}", "--record", tmp_path], "nothing to record"),
        (["compare", SMALL, "-b", "cpu", "-b", f"replay:{both}", "--record", both], "being replayed"),
    ):
        run = cli(*arguments)
        assert (run.status, cause in run.err) == (2, True), run.err


def test_recording_again_replaces_an_entry_and_an_archive_keeps_to_its_limit(tmp_path):
    folder, noise = tmp_path / "folder", torch.rand(20_000)
    record(folder, torch.sin, X, as_named("ours", doubles.changing_outputs(lambda outputs: [-outputs[0]])))
    assert replay(folder, torch.sin, X)[0].verdict == "fail"
    record(folder, torch.sin, X, as_named("ours", doubles.honest))
    assert len(list(folder.glob("runs/*"))) == 2 * 3  # The given call, and the two that are made up.
    record(folder, torch.cos, noise, as_named("ours", doubles.honest))
    assert write_archive(folder, archive := tmp_path / "small.zip", 20_000) == 2 * 2 + 1
    assert archive.stat().st_size < 20_000
    assert replay(archive, torch.sin, X)[0].verdict == "pass"
    assert replay(archive, torch.cos, noise)[0].verdict == "inconclusive"


UNSEEDED = """
import pytest, torch

@pytest.fixture(scope="module")
def model():
    return torch.nn.Linear(32, 4).eval()

@pytest.mark.parametrize("trial", range(3))
def test_random(check_numerics, model, trial):
    check_numerics(model, torch.randn(3, 32))
    check_numerics(torch.tanh, torch.randn(40, dtype=torch.bfloat16))

@pytest.mark.parametrize("name", ["sin", "cos", "exp"])
def test_fixed(check_numerics, name):
    check_numerics(getattr(torch, name), torch.arange(8.0))
"""


def run_pytest(folder, *arguments, **environment):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "no:cacheprovider",
        "--numerics-json=out.json",
        *arguments,
    ]
    done = subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
    return json.loads((folder / "out.json").read_text()), done


def test_pytest_records_on_workers_and_portability_prefers_the_recording(tmp_path):
    (tmp_path / "test_unseeded.py").write_text(UNSEEDED)
    live, done = run_pytest(tmp_path, "-n1", "--numerics-backends=cpu", "--numerics-record=tape")
    assert (done.returncode, "recorded 9 runs" in done.stdout) == (0, True), done.stdout
    wrong = doubles.changing_outputs(lambda outputs: [outputs[0] + 0.01])
    for function, backend in ((torch.sin, doubles.honest), (torch.cos, wrong)):
        record(tmp_path / "tape", function, torch.arange(8.0), as_named("cuda", backend))

    options = ["--numerics-backends=replay:tape", "--numerics-portability", "-k", "not cuda and not 0"]
    again, done = run_pytest(tmp_path, *options, ATEN_CPU_CAPABILITY="default")
    assert done.returncode == 0, done.stdout
    figures = {row["case"]: row["max_abs_error"] for row in live["results"] if "[0]" not in row["case"]}
    assert {row["case"]: row["max_abs_error"] for row in again["results"]} == pytest.approx(figures, rel=1e-6)
    assert len(set(figures.values())) == len(figures) == 7
    assert {(row["backend"], row["basis"]) for row in again["results"]} == {("replay:tape@cpu", "recorded")}
    if not torch.cuda.is_available():
        found = {name: row for row in again["tests"] for name in ("sin", "cos", "exp") if name in row["id"]}
        assert {name: (row["portability"], row["basis"]) for name, row in found.items()} == {
            "sin": ("portable", "recorded"),
            "cos": ("non-portable", "recorded"),
            "exp": ("portable", "simulated"),
        }
        assert "CUDA was simulated" in found["exp"]["reason"]
