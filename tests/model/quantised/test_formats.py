"""Files in 8- and 4-bit floats, laid out as ModelOpt writes them for TensorRT."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

from numerics import compare, diagnose

onnx = pytest.importorskip("onnx")
E4M3, E5M2, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn
BLOCKS = "<axis = -1, block_size = 16>"
QUANTISERS = {
    "e4m3": "q = QuantizeLinear(x, scale, e4m3)  a = DequantizeLinear(q, scale, e4m3)",
    "e5m2": "q = QuantizeLinear(x, scale, e5m2)  a = DequantizeLinear(q, scale, e5m2)",
    "fp8": "q = trt.TRT_FP8QuantizeLinear(x, scale)  a = trt.TRT_FP8DequantizeLinear(q, scale)",
    "nvfp4": f"""q, s = trt.TRT_FP4DynamicQuantize {BLOCKS} (x, scale)
        blocks = DequantizeLinear(s, scale)  a = DequantizeLinear {BLOCKS} (q, blocks)""",
    "mxfp8": f"""q, s = trt.TRT_MXFP8DynamicQuantize {BLOCKS} (x)
        a = trt.TRT_MXFP8DequantizeLinear {BLOCKS} (q, s)""",
}


def _rounded(x, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    return x.clip(-largest, largest).astype(dtype).astype(np.float32)


def _by_numpy(way, x, scale):
    blocks = x.reshape(-1, 16)
    largest = abs(blocks).max(1, keepdims=True)
    if way == "nvfp4":
        scale = _rounded(largest / 6 / scale, E4M3) * scale
    elif way == "mxfp8":
        scale = 2 ** np.ceil(np.log2(largest / 448))
    return (_rounded(blocks / scale, {"nvfp4": E2M1, "e5m2": E5M2}.get(way, E4M3)) * scale).reshape(x.shape)


@pytest.fixture
def case(tmp_path):
    def make(way, scale):
        model, path = nn.Linear(32, 8, bias=False).eval(), tmp_path / "quantised.onnx"
        graph = onnx.parser.parse_model(
            '<ir_version: 11, opset_import: ["": 23, "trt": 1]> g (float[8, 32] x) => (float[8, 8] y) '
            f"{{ {QUANTISERS[way]}  [product] y = MatMul(a, w) }}"
        )
        held = {"w": model.weight.detach().T, "scale": np.float32(scale), "e4m3": E4M3(0), "e5m2": E5M2(0)}
        graph.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(v), k) for k, v in held.items())
        onnx.save(graph, path)
        return model, torch.randn(8, 32), path

    return make


@pytest.mark.parametrize(
    ("way", "dtype"),
    [
        ("e4m3", "float8_e4m3fn"),
        ("e5m2", "float8_e5m2"),
        ("fp8", "float8_e4m3fn"),
        ("mxfp8", "float8_e4m3fn"),
        ("nvfp4", "float4_e2m1fn"),
    ],
)
def test_each_format_rounds_as_ml_dtypes_does(case, way, dtype):
    model, x, path = case(way, 0.01)
    (result,) = compare(model, (x,), candidate=path, backends="cpu").results
    error = model(torch.from_numpy(_by_numpy(way, x.numpy(), np.float32(0.01))) - x).norm() / model(x).norm()
    assert (result.verdict, result.dtype, result.outputs[0].conformant) == ("pass", dtype, True)
    assert result.relative_l2 == pytest.approx(error.item(), rel=1e-3)


@pytest.mark.parametrize(("way", "scale"), [("e4m3", 1e-3), ("fp8", 1e-3), ("nvfp4", 1e-4)])
def test_a_small_scale_clips_a_float_format_too(case, tmp_path, way, scale):
    model, x, path = case(way, scale)
    found = diagnose(model, (x,), candidate=path, backend="cpu", fix=tmp_path / "mended.onnx")
    assert [(each.cause, each.node) for each in found.culprits] == [("clipping", "product")]
    # Its one product in float would leave nothing quantised, which is no fix.
    assert (found.fix, found.written) == (None, ())
    assert "only with every quantised op in float" in found.notes[0]
