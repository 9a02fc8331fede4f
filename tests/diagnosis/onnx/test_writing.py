import json
import re

import numpy as np
import onnx
import pytest
import torch

import numerics
from examples.models import RMSNorm
from tests import faults
from tests.onnx_files import RMS_NORM, dtypes_of, exported, parsed, reference_error

X = torch.linspace(-2, 2, 16).reshape(2, 8)
# The tracing exporter is the quicker, but it folds one fault away and gets two others wrong.
DYNAMO = {"buffer_overflow", "scatter_accumulation", "mask_finfo_min"}


@pytest.mark.parametrize("name", [name for name, case in faults.CASES.items() if case["backend"] == "cpu"])
def test_each_fault_is_mended_from_its_file_alone(name, tmp_path):
    (model, args), case = getattr(faults, name)(), faults.CASES[name]
    options = {"optimize": False} if name == "buffer_overflow" else {}
    path = exported(tmp_path / "net.onnx", model, args, name in DYNAMO, **options)
    found = numerics.diagnose(path, args, backend="cpu", dtype=case["dtype"], fix=tmp_path / "mended.onnx")
    assert found.verdict == "fail"
    assert found.culprits[0].module.split(".")[0] == case["module"]
    assert found.fix.verified
    assert reference_error(found.written[0], model, args) < {"float16": 0.01, "bfloat16": 0.05}[case["dtype"]]


def test_the_mended_file(cli, tmp_path):
    path, mended = parsed(tmp_path / "norm.onnx", RMS_NORM), tmp_path / "mended.onnx"
    np.savez(tmp_path / "x.npz", x=X.numpy())
    options = "--samples", tmp_path / "x.npz", "--backend", "sim:tensorrt"
    run = cli("diagnose", path, *options, "--dtype", "float16", "--fix", mended)
    assert run.status == 1
    assert run.json["culprits"][0]["node"] == "square"
    kept = [each["node"] for each in run.json["fix"]["ops"]]
    assert kept == ["square", "mean", "shift", "root"]
    patterns = run.json["fix"]["nodes_to_exclude"]
    assert [name for name in dtypes_of(path) if any(re.match(each, name) for each in patterns)] == kept

    onnx.checker.check_model(mended, full_check=True)
    before, after, dtypes = onnx.load(path).graph, onnx.load(mended).graph, dtypes_of(mended)
    assert [(each.name, each.type) for each in (*after.input, *after.output)] == [
        (each.name, each.type) for each in (*before.input, *before.output)
    ]
    names = [node.name for node in after.node]
    assert names[names.index("square") :][:4] == kept
    assert [dtypes[name] for name in ("scale", *kept, "divide")] == ["FLOAT16", *["FLOAT"] * 4, "FLOAT16"]
    assert np.float32(1e-6) in [onnx.numpy_helper.to_array(each).item() for each in after.initializer]
    assert cli("compare", path, *options, "--candidate", mended).status == 0


def test_a_float32_file_is_mended_with_float64_nodes(cli, tmp_path):
    graph = "(float[2,8] x) => (float[2,8] y) { square = Mul(x, x) root = Sqrt(square) y = Neg(root) }"
    np.savez(tmp_path / "x.npz", x=X.numpy() * 1e30)
    options = parsed(tmp_path / "net.onnx", graph), "--samples", tmp_path / "x.npz", "--backend", "cpu"
    assert "--dtype float32 --fix mended.onnx" in cli("diagnose", *options).out
    cli("diagnose", *options, "--dtype", "float32", "--fix", tmp_path / "mended.onnx")
    assert cli("compare", *options, "--candidate", tmp_path / "mended.onnx").status == 0


def test_a_policy_selects_nodes(policy_file, tmp_path):
    rules = [
        f'[[rule]]\nrole = "apply"\n{selector}\ncompute = "float32"\n'
        for selector in ('node = ["s[qh]*", "square", "shift"]', 'op_type = ["ReduceMean", "Sqrt"]')
    ]
    path = parsed(tmp_path / "norm.onnx", RMS_NORM)
    verdicts = [
        numerics.compare(path, X, backends=["cpu"], dtype="float16", policy=policy_file(text)).verdict
        for text in (rules[0], "".join(rules))
    ]
    assert verdicts == ["fail", "pass"]


def test_from_a_torch_model(tmp_path):
    model, args = faults.square_overflow()
    found = numerics.diagnose(model, args, backend="cpu", dtype="float16", fix=tmp_path / "mended.onnx")
    assert (found.culprits[0].module, found.culprits[0].file) == ("c", faults.__file__)
    assert reference_error(found.written[0], model, (torch.randn(3, 5, faults.D),)) < 0.01


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--fix", "norm.onnx", "--dtype", "float16"], "so it is kept"),
        (["--fix", "new.onnx"], "Add --dtype"),
    ],
)
def test_what_cannot_be_written(options, words, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    content = parsed(tmp_path / "norm.onnx", RMS_NORM).read_bytes()
    run = cli("diagnose", "norm.onnx", "--backend", "cpu", *options)
    assert run.status == 2
    assert words in run.err
    assert (tmp_path / "norm.onnx").read_bytes() == content


def test_the_repro_is_the_one_node_with_its_inputs(cli, tmp_path):
    path, repro = parsed(tmp_path / "norm.onnx", RMS_NORM), tmp_path / "repro.onnx"
    cli("diagnose", path, "--backend", "cpu", "--dtype", "float16", "--repro", repro)
    assert [node.op_type for node in onnx.load(repro).graph.node] == ["Pow"]
    inputs = tmp_path / "repro_inputs.json"
    assert "polygraphy_class" in json.dumps(json.loads(inputs.read_text()))
    assert cli("compare", repro, "--samples", inputs, "--backend", "cpu").status == 1


def test_a_large_table_stays_narrow_before_a_kept_node(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(2**14 + 1, 64), RMSNorm(64))
    model[0].weight.data[:, 3] *= 300
    path, mended = (
        exported(tmp_path / "net.onnx", model, ids := (torch.arange(32),)),
        tmp_path / "mended.onnx",
    )
    assert numerics.diagnose(path, ids, backend="cpu", dtype="float16", fix=mended).fix.verified
    assert mended.stat().st_size < 0.51 * path.stat().st_size
