import importlib.metadata

import numpy as np
import pytest
import safetensors.torch
import torch

from examples.models import encoder
from tests import doubles
from tests.doubles import EXAMPLES, named

ENCODER = f"{EXAMPLES}:encoder"
KEYS = {"case", "backend", "dtype", "ran_dtype", "verdict", "stage", "basis", "cosine", "relative_l2"}


def without_timings(document):
    return [{**row, "seconds": None} for row in document["results"]]


def test_a_pass_and_its_json(cli):
    run = cli("compare", ENCODER, "--backend", "cpu", "--dtype", "FP16", "--seed", "3")
    assert run.status == 0
    assert (run.json["kind"], run.json["schema"], run.json["seed"]) == ("compare", 1, 3)
    assert run.json["versions"]["torch"] == importlib.metadata.version("torch")
    assert run.json["results"][0].keys() >= KEYS
    assert without_timings(cli("compare", ENCODER, "--dtype", "half", "--seed", "3").json) == without_timings(
        run.json
    )


def test_a_failure_outranks_inconclusive(cli):
    broken = ("--backend", "cpu", "--backend", named(doubles.raises))
    run = cli("compare", ENCODER, *broken)
    assert run.status == 3
    assert "[bold]aten.mean[/bold]" in run.out
    assert run.json["results"][1]["cosine"] == "nan"
    assert cli("compare", f"{EXAMPLES}:outlier", *broken, "--dtype", "float16").status == 1


def test_module_and_exported_targets(cli, tmp_path):
    assert cli("compare", "examples.models:encoder").status == 0
    model, args = encoder()
    path = tmp_path / "model.pt2"
    torch.export.save(
        torch.export.export(model, args, dynamic_shapes=({0: torch.export.Dim("batch")},)), path
    )
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(5, 16, 64)).astype("float32"))
    run = cli("compare", path, "--dtype", "bfloat16", "--per-op", "--inputs", tmp_path / "x.npy")
    assert run.status == 0
    assert run.json["results"][0]["outputs"][0]["measurement"]["elements"] == 5 * 16 * 10
    assert {op["dtype"] for op in run.json["results"][0]["ops"]} == {"bfloat16"}
    assert "blocks.0.norm1" in {op["module"] for op in run.json["results"][0]["ops"]}


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("x.npy", lambda path, x: np.save(path, x.numpy())),
        ("x.npz", lambda path, x: np.savez(path, x=x.numpy())),
        ("x.npz", lambda path, x: np.savez(path, x.numpy())),
        ("x.safetensors", lambda path, x: safetensors.torch.save_file({"x": x}, path)),
        ("x.pt", lambda path, x: torch.save((x,), path)),
    ],
)
def test_inputs_replace_the_factorys(cli, tmp_path, name, save):
    save(tmp_path / name, torch.randn(1, 3, 64))
    run = cli("compare", ENCODER, "--inputs", tmp_path / name)
    assert run.json["results"][0]["outputs"][0]["measurement"]["elements"] == 30


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("name", "save", "word"),
    [
        ("x.npz", lambda path: np.savez(path, y=np.ones((1, 3, 64), "float32")), 'unknown input "y"'),
        ("x.npz", lambda path: np.savez(path, x=np.full((1, 3, 64), 1e300)), "float64"),
        ("x.npz", lambda path: np.savez(path, x=np.ones((1, 3, 63), "float32")), "[1, 3, 63]"),
        ("x.npy", lambda path: np.save(path, np.array([Trap(path.with_name("ran"))])), "pickled"),
        ("x.pt", lambda path: torch.save(Trap(path.with_name("ran")), path), "pickled"),
        ("x.safetensors", lambda path: path.write_bytes(b""), "cannot be read"),
        ("x.csv", lambda path: path.write_text("1"), ".npz"),
    ],
)
def test_bad_inputs(cli, tmp_path, name, save, word):
    save(tmp_path / name)
    run = cli("compare", ENCODER, "--inputs", tmp_path / name)
    assert run.status == 2
    assert word in run.err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("source", "word"),
    [
        ("def make(): raise ValueError('no weights')", "no weights"),
        ("def make(): return 3", "returned a int"),
        ("def make(): return 3, ()", "nn.Module"),
        ("import torch\ndef make(): return torch.relu, (torch.ones(1, device='meta'),)", "meta device"),
        ("def maker(): pass", '"maker"'),
        ("import absent_module", "absent_module"),
        ("def make(:", "SyntaxError"),
        ("raise SystemExit(0)", "SystemExit"),
    ],
)
def test_bad_factories(cli, tmp_path, source, word):
    (tmp_path / "model.py").write_text(source)
    run = cli("compare", f"{tmp_path}/model.py:make")
    assert run.status == 2
    assert word in run.err


def test_other_bad_usage(cli, tmp_path):
    (tmp_path / "cut.pt2").write_bytes(b"PK\x03\x04")
    for arguments, word in [
        (["model.tflite"], "not a target"),
        (["model.onnx"], "there is no file"),
        ([tmp_path / "cut.pt2"], "torch.export.save"),
        ([ENCODER, "--policy", "strikt"], '"strict"'),
        (["absent.py:make", "--json", tmp_path / "absent" / "out.json"], "cannot write"),
    ]:
        run = cli("compare", *arguments)
        assert (run.status, word in run.err) == (2, True)


def test_defaults_come_from_pyproject(cli, tmp_path, monkeypatch, policy_file):
    policy_file("[gate.float16]\nrelative_l2 = 1e-9")
    (tmp_path / "pyproject.toml").write_text('[tool.numerics]\npolicy = "policy.toml"\ndtype = "half"')
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    assert cli("compare", ENCODER).status == 1
    assert cli("compare", ENCODER, "--policy", "default").status == 0
    (tmp_path / "below" / "pyproject.toml").write_text('[tool.numerics]\npolcy = "strict"')
    assert '"policy"' in cli("compare", ENCODER).err


def test_backends_says_how_to_get_the_rest(cli, monkeypatch):
    monkeypatch.setattr("numerics.runners.backends.base.is_importable", lambda module: False)
    listed = {each["name"]: each for each in cli("backends").json["backends"]}
    assert listed["cpu"]["available"]
    assert "torch-numerics[cpu-backends]" in listed["openvino"]["reason"]
    assert cli("compare", ENCODER, "--backend", "openvino").status == 3
