import numpy as np
import onnx
import pytest
import torch
from torch import nn

import numerics
from tests.onnx_files import RMS_NORM, exported, parsed

X = torch.linspace(-2, 2, 16).reshape(2, 8)
GRAPHS = {
    "if": """(float[N,8] x) => (float[N,8] y) <float zero = {0}> {
        top = ReduceMax<keepdims = 0>(x) big = Greater(top, zero)
        y = If(big) <then_branch = a () => (float[N,8] u) { u = Exp(x) },
                     else_branch = b () => (float[N,8] v) { v = Neg(x) }>
    }""",
    "loop": """(float[N,8] x) => (float[N,8] y) <int64 turns = {3}, bool go = {1}> {
        y = Loop(turns, go, x) <body = step (int64 i, bool c, float[N,8] h) => (bool d, float[N,8] g) {
            d = Identity(c) t = Tanh(h) g = Add(t, x)
        }>
    }""",
    "data-dependent shape": """(float[N,8] x) => (float[M] y) <float zero = {0}> {
        keep = Greater(x, zero) at = NonZero(keep) rows = Transpose(at)
        kept = GatherND(x, rows) y = Sqrt(kept)
    }""",
    "unsorted": "(float[N,8] x) => (float[N,8] y) { y = Tanh(h) h = Exp(x) }",
    "function": "(float[N,8] x) => (float[N,8] y) { y = own.Swish(x) }",
    "fused": "(float[N,8] x) => (float[N,8] y) { y = com.microsoft.FastGelu(x) }",
    "unused random op": "(float[N,8] x) => (float[N,8] y) { r = RandomNormalLike(x) y = Tanh(x) }",
}
SWISH = '<domain: "own", opset_import: ["": 17]> Swish (a) => (b) { s = Sigmoid(a) b = Mul(a, s) }'


@pytest.mark.parametrize("kind", GRAPHS)
def test_files_as_they_are(kind, tmp_path):
    path = parsed(tmp_path / "model.onnx", GRAPHS[kind], functions=SWISH)
    samples = [(X,), (-X.abs(),), (X[:1] + 0.5,)]
    found = numerics.compare(path, backends=["cpu", "onnxruntime"], samples=samples)
    assert [(each.verdict, each.reason) for each in found.results] == [("pass", None)] * 2
    halved = numerics.diagnose(
        path, backend="cpu", dtype="float16", samples=samples, fix=tmp_path / "half.onnx"
    )
    assert halved.verdict == "pass"
    assert halved.written == (str(tmp_path / "half.onnx"),), halved.notes


def test_opset_9(tmp_path):
    graph = "(float[2,2,4] x) => (float[2,2,4] y) { c = Clip<max = 1.0>(x) y = Softmax<axis = 1>(c) }"
    path = parsed(tmp_path / "old.onnx", graph, opset=9)
    assert numerics.compare(path, X.reshape(2, 2, 4), backends=["onnxruntime"]).verdict == "pass"


def test_the_overflow_that_onnxruntime_hides_is_shown(tmp_path):
    path = parsed(tmp_path / "norm.onnx", RMS_NORM)
    found = numerics.compare(path, X, backends=["cpu", "sim:tensorrt", "onnxruntime"], dtype="float16")
    assert [each.verdict for each in found.results] == ["fail", "fail", "inconclusive"]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("y = own.Mystery(x)", "Mystery"),
        ("r = Multinomial<sample_size = 8>(x) y = Cast<to = 1>(r)", "random"),
    ],
)
def test_what_has_no_truth_is_inconclusive(body, named, tmp_path):
    path = parsed(tmp_path / "model.onnx", f"(float[N,8] x) => (float[N,8] y) {{ {body} }}")
    (result,) = numerics.compare(path, X, backends=["cpu"]).results
    assert result.verdict == "inconclusive"
    assert named in result.reason


def test_made_up_inputs_are_valid_and_declared(cli, tmp_path):
    path = exported(
        tmp_path / "table.onnx",
        nn.Embedding(5, 4),
        (torch.zeros(1, 3, dtype=torch.int64),),
        input_names=["ids"],
        dynamic_axes={"ids": {0: "batch", 1: "length"}},
    )
    run = cli("compare", path, "--backend", "cpu")
    assert run.status == 0
    assert "the inputs are made up" in run.out + run.err


@pytest.mark.parametrize(
    ("arrays", "words"),
    [({"z": X}, '"z"'), ({"x": X[:, :3]}, "has shape [2, 3]"), ({"x": X, "z": X}, '"z"')],
)
def test_samples_that_do_not_fit(arrays, words, cli, tmp_path):
    np.savez(tmp_path / "0.npz", **{name: each.numpy() for name, each in arrays.items()})
    run = cli("compare", parsed(tmp_path / "norm.onnx", RMS_NORM), "--samples", tmp_path / "0.npz")
    assert run.status == 2
    assert words in run.err


@pytest.fixture
def external(tmp_path):
    (folder := tmp_path / "model").mkdir()
    model = onnx.load(exported(folder / "net.onnx", nn.Linear(8, 64), (X,)))
    onnx.save(model, folder / "net.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    return folder / "net.onnx"


@pytest.mark.parametrize("most", [2**30, 0])
def test_a_fix_holds_its_own_copy_of_external_data(most, external, tmp_path, monkeypatch):
    monkeypatch.setattr("numerics.onnx.model._ONE_FILE", most)
    found = numerics.diagnose(external, X, backend="cpu", dtype="float16", fix=tmp_path / "half.onnx")
    assert len(found.written) == (1 if most else 2)
    external.with_name("weights").unlink()
    assert numerics.compare(tmp_path / "half.onnx", X, backends=["cpu"]).verdict == "pass"


@pytest.mark.parametrize("damage", ["outside", "missing", "cut short"])
def test_external_data_must_be_whole_and_inside(damage, external, cli, tmp_path):
    data = external.with_name("weights")
    if damage == "cut short":
        data.write_bytes(b"0")
    else:
        data.rename(tmp_path / "weights")
    if damage == "outside":
        data.symlink_to(tmp_path / "weights")
    run = cli("compare", external, "--backend", "cpu")
    assert run.status == 2
    assert damage in run.err


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n"])
def test_what_is_no_model(content, cli, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(content)
    run = cli("compare", path)
    assert run.status == 2
    assert "is not a whole ONNX model" in run.err


def test_a_provider_that_is_missing_never_passes(tmp_path):
    path = parsed(tmp_path / "norm.onnx", RMS_NORM)
    (result,) = numerics.compare(path, X, backends=["onnxruntime:NoSuch"]).results
    assert result.verdict == "inconclusive"
    assert "NoSuchExecutionProvider" in result.reason


def test_coverage_names_the_node_that_a_runtime_lacks(cli, tmp_path):
    graph = "(double[2,8] x) => (double[2,8] y) { h = Neg(x) y = Hardmax(h) }"
    run = cli("coverage", parsed(tmp_path / "m.onnx", graph), "--backend", "onnxruntime")
    assert "Hardmax" in run.out
    assert "Neg" not in run.out


def test_shapes(cli, tmp_path):
    run = cli(
        "shapes", parsed(tmp_path / "norm.onnx", RMS_NORM), "--backend", "onnxruntime", "--vary", "N=1,3"
    )
    assert [(each["verdict"], each["shapes"]) for each in run.json["results"]] == [
        ("pass", [[1, 8]]),
        ("pass", [[3, 8]]),
    ]
