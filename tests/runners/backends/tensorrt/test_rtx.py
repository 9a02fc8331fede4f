"""The `tensorrt-rtx` backend on the real library, with no stand-in and no GPU."""

import pytest
import torch
from torch import nn

from numerics import compare, diagnose, load_policy
from numerics.runners.backends import tensorrt
from numerics.runners.backends.base import BackendError
from numerics.runners.backends.tensorrt import TensorRTRtx
from numerics.runners.backends.tensorrt.kernels import Kernel, kernels_in
from numerics.runners.runner import Runner
from tests.comparison.coverage.test_ranking import coverage
from tests.doubles import in_this_process, job_of, run_job

onnx = pytest.importorskip("onnx")
pytest.importorskip("tensorrt_rtx")


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    in_this_process(monkeypatch, TensorRTRtx)
    monkeypatch.setattr(tensorrt, "missing_gpu", lambda: "there is none")


@pytest.fixture
def file(tmp_path):
    def write(text):
        header = '<ir_version: 10, opset_import: ["": 20, "com.microsoft": 1, "mine": 1]>'
        onnx.save(onnx.parser.parse_model(f"{header} {text}"), tmp_path / "m.onnx")
        return tmp_path / "m.onnx"

    return write


def test_it_builds_and_stops_at_the_run(tmp_path):
    (result,) = compare(nn.Linear(4, 4).eval(), torch.ones(2, 4), backends="tensorrt-rtx").results
    assert (result.verdict, result.stage) == ("inconclusive", "run")
    assert result.reason.startswith("TensorRT for RTX built the engine with BuilderFlag.TF32 cleared")
    assert "sim:tensorrt" in result.reason


def test_a_plan_is_cached_with_no_gpu(tmp_path, monkeypatch):
    runner, job = (
        Runner(TensorRTRtx(), load_policy("default"), 0, 60, cache=tmp_path),
        job_of(abs, torch.ones(2)),
    )
    assert run_job(runner, job).stage == "run"
    monkeypatch.setattr(TensorRTRtx, "build", None)
    assert run_job(runner, job).stage == "run"


def test_the_profile_of_a_complex_input_has_its_pairs():
    two, five = (torch.ones(size, dtype=torch.complex64) for size in (2, 5))
    job = job_of(lambda z: torch.view_as_real(z) * 2, two, varying=((0,),), serves=[(five,)])
    assert run_job(Runner(TensorRTRtx(), load_policy("default"), 0, 60), job).stage == "run"


class Refused(nn.Module):
    def forward(self, x):
        return x.flatten().sort().values, torch.linalg.det(x), x[0].sort().values


def test_coverage_of_a_torch_model_has_the_places_and_the_reasons():
    found = coverage(nn.Sequential(nn.Tanh(), Refused()).eval(), torch.rand(70, 70), backend="tensorrt-rtx")
    assert (found.basis, found.unsupported) == (
        "measured",
        {"aten.linalg_det.default": 1, "aten.sort.default": 1},
    )
    det, sort = sorted(found.ranking, key=lambda gap: gap.op)
    assert "Det node" in det.reason
    assert "K exceeds the maximum value allowed (3840)" in sort.reason
    assert "cudaError" not in det.reason + sort.reason
    line = Refused.forward.__code__.co_firstlineno + 1
    assert {(use.module, use.file, use.line) for use in (*det.sources, *sort.sources)} == {
        ("1", __file__, line)
    }


FILES = {
    "sound": ("g (float[n,4] x) => (float[n,4] y) { y = Softmax(x) }", {}),
    "quantised dynamically": (
        """g (float[n,2] x) => (float[n,2] y) <int8[2,2] w = {1,2,3,4}> {
            q, s, z = DynamicQuantizeLinear(x) p = MatMulInteger(q, w, z)
            f = Cast<to=1>(p) y = Mul(f, s) }""",
        {"DynamicQuantizeLinear": 1, "MatMulInteger": 1},
    ),
    "one of two sorts is too long": (
        """g (float[n,5000] x) => (float[n,5] y, float[n,4000] z) <int64[1] k = {5}, int64[1] l = {4000}> {
            e = Exp(x) y, i = TopK(e, k) z, j = TopK(e, l) }""",
        {"TopK": 1},
    ),
    "refused only beside others": (
        "g (float[4] x) => (float[4] y) { u = Cast<to=2>(x) y = Cast<to=1>(u) }",
        {"Cast": 1},
    ),
    "on sizes alone": (
        "g (float[n] x) => (float[m] y) { s = Shape(x) t = BitwiseOr(s, s) y = Reshape(x, t) }",
        {"BitwiseOr": 1},
    ),
    "the only node": ("g (float[2,2] x) => (float y) { y = Det(x) }", {"Det": 1}),
    "a plugin's op": ("g (float[n] x) => (float[n] y) { e = Exp(x) y = mine.Special(e) }", {"Special": 1}),
}


@pytest.mark.parametrize(("text", "unsupported"), FILES.values(), ids=FILES)
def test_coverage_of_a_file(cli, file, text, unsupported):
    run = cli("coverage", file(text), "-b", "tensorrt-rtx")
    assert (run.status, run.json["basis"], run.json["unsupported"]) == (0, "measured", unsupported), run.out
    assert all(gap["segments_removed"] >= 0 for gap in run.json["ranking"])
    simulated = compare(file(text), backends="sim:tensorrt+").verdict
    assert simulated == ("inconclusive" if unsupported else "pass")


def test_coverage_of_a_file_blames_no_node_for_where_it_was_cut(cli, file, policy_file):
    text = """g (int64[2] i) => (float[2] y) <uint8[2] w = {1,2}, float s = {1}, uint8 z = {3}> {
        k = Sub(i, i) q = Gather(w, k) y = DequantizeLinear(q, s, z) }"""
    policy = policy_file('[coverage]\nforbid_fallback = ["aten.mul"]')
    run = cli("coverage", file(text), "-b", "tensorrt-rtx", "--policy", policy)
    assert (run.status, run.json["unsupported"], run.json["lowered"]) == (1, {"DequantizeLinear": 1}, {})
    assert "aten." not in run.out


NORM = """g (float[n,8] x) => (float[n,8] y) <float c = {400}, int64[1] last = {-1}> {
    [scale] s = Mul(x, c) [square] q = Mul(s, s) [mean] m = ReduceMean(q, last)
    [root] r = Sqrt(m) [div] y = Div(s, r)
}"""


def test_a_culprit_names_its_kernel_and_the_mended_file_is_built(cli, file, tmp_path):
    fix = tmp_path / "mended.onnx"
    run = cli("diagnose", file(NORM), "--dtype", "float16", "-b", "sim:tensorrt+", "--fix", fix)
    culprit = run.json["culprits"][0]
    assert (culprit["node"], fix.exists()) == ("square", True)
    assert {"mean", "root"} <= set(culprit["fused_with"]) <= {"scale", "mean", "root", "div"}
    assert culprit["kernel"] in run.out
    assert f"TensorRT for RTX builds {fix}. The engine was not run." in run.json["notes"]


def test_a_fix_is_kept_where_the_graph_does_not_build_without_it_either(file, tmp_path):
    text = NORM.replace("[div] y =", "d =").replace(
        "\n}", ' y = ScatterElements<reduction="add">(d, at, d) }'
    )
    text = text.replace("[n,8]", "[1,8]").replace("<float c", "<int64[1,8] at = {0,0,0,0,0,0,0,0}, float c")
    found = diagnose(file(text), dtype="float16", backend="sim:tensorrt+", fix=tmp_path / "mended.onnx")
    assert (found.fix.verified, len(found.written), found.culprits[0].kernel) == (True, 1, None)
    assert "could not be built into an engine: TensorRT for RTX could not parse" in found.notes[-1]


def test_a_fix_that_stops_the_build_is_not_written(file, tmp_path, monkeypatch):
    sizes = []

    def kernels(self, job):
        sizes.append(len(onnx.load(job.file.path).graph.node))
        if sizes[-1] != sizes[0]:  # The first is the graph that was diagnosed.
            raise BackendError("no such cast")
        return []

    monkeypatch.setattr(TensorRTRtx, "kernels", kernels)
    found = diagnose(file(NORM), dtype="float16", backend="sim:tensorrt+", fix=tmp_path / "mended.onnx")
    assert (found.fix, found.written, (tmp_path / "mended.onnx").exists()) == (None, (), False)
    assert "no such cast" in " ".join(found.notes)


def test_the_names_in_the_list_of_kernels_may_hold_brackets():
    line = (
        "Name: k_0, LayerType: kgen, Inputs: [ { Name: x }], Metadata: [ONNX Layer: a[0]]\x1f[ONNX Layer: b]"
    )
    assert kernels_in(f"Layers:\n{line}\n") == [Kernel("k_0", ("a[0]", "b"))]
    assert kernels_in("another format") == []
