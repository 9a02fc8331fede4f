"""Whether a runtime computes what the graph says, with runtimes that are made to depart from it."""

import pytest
import torch

from numerics import compare
from numerics.model.quantised.records import SATURATION, WRONG_KERNEL
from numerics.model.quantised.saturation import ORT_REMEDY
from tests.model.quantised.models import exported, mlp, quantised_file, rows

pytest.importorskip("onnxruntime")
pytest.importorskip("onnx")

from numerics.onnx.model import OnnxModel
from numerics.onnx.ops.evaluate import Evaluator
from numerics.onnx.quantised import audit
from numerics.onnx.quantised.graph import QuantisedGraph
from tests.onnx_files import parsed


class Truncating(Evaluator):
    def node(self, node, inputs):
        if node.op_type == "QuantizeLinear" and "Tanh" in node.name:
            inputs = [(inputs[0] / inputs[1]).floor() * inputs[1], *inputs[1:]]
        return super().node(node, inputs)


class OtherTies(Evaluator):
    """Each value that is very near a boundary goes down."""

    def node(self, node, inputs):
        if node.op_type == "QuantizeLinear":
            inputs = [inputs[0] - 0.005 * inputs[1], *inputs[1:]]
        return super().node(node, inputs)


class Saturating(Evaluator):
    """As AVX2 does."""

    def node(self, node, inputs):
        if node.op_type != "MatMulInteger":
            return super().node(node, inputs)
        x, weight, zero = (each.int() for each in inputs[:3])
        pairs = (x[..., None] * weight).unflatten(-2, (-1, 2)).sum(-2).clamp(-(2**15), 2**15 - 1)
        return [(pairs.sum(-2) - zero * weight.sum(0)).int()]


@pytest.fixture
def audited(tmp_path):
    def run(way, runtime):
        ((x,),) = samples = rows()
        model = OnnxModel.read(quantised_file(way, exported(mlp(), (x,), tmp_path / "float.onnx"), samples))

        def opener(other, entry):
            return (Evaluator if entry == ORT_REMEDY else runtime)(other.ir).run

        given, sound = (each(model.ir).run({"x": x}) for each in (runtime, Evaluator))
        is_same = all(map(torch.equal, given.values(), sound.values()))
        return audit.Auditor(QuantisedGraph(model), opener, has_entries=True)({"x": x}, given), is_same

    return run


def test_a_value_on_a_boundary_may_go_either_way(audited):
    found, is_same = audited("qdq", OtherTies)
    assert (is_same, found.is_checked, found.kernel_faults) == (False, True, ())


def test_a_quantiser_that_truncates_is_wrong_by_less_than_a_step(audited):
    (departure,) = audited("qdq", Truncating)[0].kernel_faults
    assert (departure.cause, departure.op.op, departure.remedy) == (WRONG_KERNEL, "onnx.Tanh", None)


def test_saturation_is_named_with_the_remedy_that_was_seen_to_work(audited, monkeypatch):
    monkeypatch.setattr(audit, "clamps_pairs", lambda: True)
    found = audited("dynamic", Saturating)[0].kernel_faults
    assert {(each.cause, each.op.op, each.remedy) for each in found} == {
        (SATURATION, "onnx.MatMulInteger", ORT_REMEDY)
    }
    assert audited("reduced", Saturating)[0].kernel_faults == ()


def half_file(path):
    """A float16 product whose input, weight and result each meet a quantiser with a float16 scale."""
    import onnx

    text = """(float16[32,64] x) => (float16[32,64] y) <int8 z = {0}> {
        [Tanh] xq = QuantizeLinear(x, sx, z)  xd = DequantizeLinear(xq, sx, z)
        wq = QuantizeLinear(w, sw, z)  wd = DequantizeLinear(wq, sw, z)
        p = MatMul(xd, wd)
        pq = QuantizeLinear(p, sp, z)  y = DequantizeLinear(pq, sp, z)
    }"""
    model, draws = onnx.load(parsed(path, text, 21)), torch.Generator().manual_seed(0)
    x, weight = (torch.rand(size, 64, generator=draws).half() * 2 - 1 for size in (32, 64))
    scales = {"sx": 0.00791, "sw": 0.00797, "sp": 0.0931}
    for name, value in {
        "w": weight,
        **{key: torch.tensor(size).half() for key, size in scales.items()},
    }.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(value.numpy(), name))
    onnx.save(model, path)
    return path, x, weight


@pytest.mark.parametrize("backend", ["onnxruntime", "cpu"])
def test_a_float16_scale_may_divide_in_float32_or_in_float16(tmp_path, backend):
    path, x, weight = half_file(tmp_path / "half.onnx")
    (result,) = compare(lambda x: x @ weight, (x,), candidate=str(path), backends=backend).results
    assert (result.verdict, result.reason) == ("pass", None)


def test_a_float16_quantiser_that_truncates_is_still_wrong(tmp_path):
    path, x, _ = half_file(tmp_path / "half.onnx")
    model = OnnxModel.read(path)
    auditor = audit.Auditor(QuantisedGraph(model), lambda other, entry: Truncating(other.ir).run)
    (fault,) = auditor({"x": x}, Truncating(model.ir).run({"x": x})).kernel_faults
    assert fault.cause == WRONG_KERNEL
