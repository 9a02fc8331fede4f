import pytest
import torch

import numerics
from tests.onnx_files import parsed

FAULTS = {
    # The fusion takes mean - x for x - mean.
    "LayerNormFusionL1": """<float[4] g = {1, 2, 1, 1}, float two = {2}, float eps = {1e-5}> {
        u = ReduceMean<axes = [-1]>(x) z = Sub(u, x) p = Pow(z, two) m = ReduceMean<axes = [-1]>(p)
        a = Add(m, eps) s = Sqrt(a) d = Div(z, s) w = Mul(d, g) y = Add(w, g)
    }""",
    # The scale is moved past the product, which then overflows.
    "MatMulScaleFusion": """<float small = {1e-20}, float large = {1e20}> {
        a = Mul(x, large) b = Abs(a) c = Mul(b, small) y = MatMul(c, b)
    }""",
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_of_the_optimiser_gets_the_pass_that_avoids_it(name, tmp_path):
    path = parsed(tmp_path / "net.onnx", "(float[1,2,4,4] x) => (float[1,2,4,4] y) " + FAULTS[name])
    x = torch.randn(1, 2, 4, 4) * 2
    found = numerics.diagnose(path, x, backend="onnxruntime")
    assert (found.verdict, found.culprits[0].cause) == ("fail", "graph_rewrite")
    assert found.avoided_by == f"onnxruntime:disable={name}"
    assert numerics.compare(path, x, backends=[found.avoided_by]).verdict == "pass"


@pytest.mark.parametrize(("spec", "words"), [("level=some", "level"), ("threads=2", "is no setting")])
def test_bad_settings(spec, words):
    with pytest.raises(numerics.NumericsError, match=words):
        numerics.compare(torch.nn.Tanh(), torch.ones(2), backends=[f"onnxruntime:{spec}"])
