"""Quantised ONNX files, as ONNX Runtime's own tools write them."""

import copy

import pytest
import torch

from numerics import NumericsError, compare, diagnose
from numerics.model.quantised.saturation import ORT_REMEDY, clamps_pairs
from tests.model.quantised.models import (
    Residual,
    exported,
    mlp,
    outlier,
    pictures,
    quantised_file,
    rows,
    uneven_channels,
)

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
saturates = pytest.mark.skipif(not clamps_pairs(), reason="needs AVX2 without VNNI")


@pytest.fixture
def files(tmp_path):
    def make(model, way, samples):
        source = exported(model, samples[0], tmp_path / "float.onnx")
        return source, quantised_file(way, source, samples)

    return make


def _error(path, model, x):
    """By ONNX Runtime alone."""
    (given,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    truth = copy.deepcopy(model).double()(x.double()).detach()
    return float((torch.from_numpy(given) - truth).norm() / truth.norm())


def _types(path):
    return [node.op_type for node in onnx.load(path).graph.node]


@pytest.mark.parametrize(
    ("way", "dtype"), [("reduced", "int8"), ("qdq", "int8"), ("operators", "int8"), ("4-bit", "int4")]
)
def test_a_sound_file_passes_at_the_gate_of_its_own_format(files, way, dtype):
    model, samples = mlp(), rows(2)
    source, path = files(model, way, samples)
    (result,) = compare(source, candidate=path, samples=samples).results
    assert (result.verdict, result.dtype, result.outputs[0].conformant) == ("pass", dtype, True)
    assert result.relative_l2 == pytest.approx(max(_error(path, model, x) for (x,) in samples), rel=1e-2)


@pytest.mark.parametrize(
    ("make", "cause", "numbers"),
    [
        (uneven_channels, "per_tensor_scale", "differ by a factor of"),
        (outlier, "outlier_range", "reaches 50"),
    ],
)
def test_the_one_weak_product_is_named_and_left_in_float(files, tmp_path, make, cause, numbers):
    model, samples, mended = make(), rows(2), tmp_path / "mended.onnx"
    source, path = files(model, "reduced", samples)
    found = diagnose(source, candidate=path, samples=samples, fix=mended)
    (output,), culprit = found.results[0].outputs, found.culprits[0]
    assert (output.conformant, output.adequate, output.blame) == (True, False, "precision")
    assert (culprit.cause, culprit.module, culprit.confirmed) == (cause, "2", True)
    assert numbers in culprit.evidence
    assert [each.node for each in found.fix.ops] == [culprit.node]
    assert (found.fix.verified, found.fix.minimal, found.written) == (True, True, (str(mended),))
    assert _types(mended).count("MatMulInteger") == 2
    assert _error(mended, model, *rows()[0]) < 0.05
    weights = (torch.tensor(onnx.numpy_helper.to_array(each)) for each in onnx.load(mended).graph.initializer)
    assert any(each.shape == (48, 48) and torch.equal(each.float(), model[2].weight.T) for each in weights)


def test_a_scale_for_each_channel_is_the_near_miss(files):
    source, path = files(uneven_channels(), "per-channel", samples := rows())
    assert compare(source, candidate=path, samples=samples).verdict == "pass"


@pytest.mark.parametrize("way", ["qdq", "operators"])
def test_a_static_file_is_mended_from_the_torch_model(files, tmp_path, way):
    """The quantiser has dropped each ReLU, and the exporter has folded the norm."""
    model, samples, mended = Residual(spread=300), pictures(2), tmp_path / "mended.onnx"
    _, path = files(model, way, samples)
    found = diagnose(model, candidate=path, samples=samples, fix=mended)
    assert found.fix.verified
    assert "b" in [each.module for each in found.culprits]
    assert "a" not in [each.module for each in found.fix.ops]
    assert _error(mended, model, *samples[0]) < 0.1 < _error(path, model, *samples[0])


def test_four_bit_weights_are_coarse_for_a_tighter_gate(files, tmp_path, policy_file):
    model, samples, mended = mlp(), rows(), tmp_path / "mended.onnx"
    source, path = files(model, "4-bit", samples)
    gate = 0.9 * _error(path, model, *samples[0])
    policy = policy_file(f'extends = "default"\n[gate.int4]\nrelative_l2 = {gate}')
    found = diagnose(source, candidate=path, samples=samples, policy=policy, fix=mended)
    assert {each.cause for each in found.culprits} == {"coarse_weights"}
    assert _types(mended).count("MatMulNBits") == 2
    assert _error(mended, model, *samples[0]) < gate


def test_a_quantised_lstm_is_judged_and_mended(files, tmp_path):
    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.out = torch.nn.LSTM(32, 16, bidirectional=True), torch.nn.Linear(32, 8)

        def forward(self, x):
            return self.out(self.lstm(x)[0])

    model, samples, mended = Tagger().eval(), [(torch.randn(8, 2, 32),)], tmp_path / "mended.onnx"
    model.lstm.weight_ih_l0.data[0] *= 300
    source, path = files(model, "reduced", samples)
    found = diagnose(source, candidate=path, samples=samples, fix=mended)
    assert (found.results[0].blame, found.culprits[0].cause) == ("precision", "per_tensor_scale")
    assert {"LSTM", "MatMulInteger"} <= set(_types(mended))


def test_a_metric_alone_can_ask_for_a_fix(files):
    source, path = files(mlp(), "reduced", samples := rows())
    kl = compare(source, candidate=path, samples=samples, metrics="kl").results[0].metrics["kl"]
    found = diagnose(source, candidate=path, samples=samples, metrics=f"kl<={kl * 0.7}")
    assert (found.verdict, found.fix.verified) == ("fail", True)
    assert 0 < len(found.fix.ops) < 3
    assert found.fix.after.metrics["kl"] <= kl * 0.7


def test_the_command_says_why_it_writes_no_policy(files, cli, tmp_path):
    source, path = files(outlier(), "reduced", rows())
    run = cli(
        "diagnose", source, "--candidate", path, "--fix", tmp_path / "fix.toml", "--html", tmp_path / "page"
    )
    assert "outlier_range in" in (tmp_path / "page").read_text()
    assert run.status == 1
    assert "keep 1 node in float" in run.out
    assert "ends in .onnx" in " ".join(run.json["notes"])
    assert not (tmp_path / "fix.toml").exists()


def test_a_format_is_no_cast():
    with pytest.raises(NumericsError, match="int8 is no dtype to cast a model to"):
        compare(mlp(), rows()[0], dtype="int8")


@saturates
def test_saturation_is_the_runtimes_fault_and_its_remedy_is_verified(files):
    source, path = files(mlp(), "dynamic", samples := rows())
    found = diagnose(source, candidate=path, samples=samples)
    assert (found.results[0].blame, found.culprits[0].cause) == ("runtime", "int16_saturation")
    assert found.avoided_by == f"onnxruntime:{ORT_REMEDY}"
    assert compare(source, candidate=path, samples=samples, backends=found.avoided_by).verdict == "pass"
