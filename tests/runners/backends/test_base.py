import pytest
import torch
from torch import nn

from numerics import compare
from numerics.runners.backends import registry
from tests import doubles
from tests.doubles import named, require

BACKENDS = [*registry.backend_names(), "dynamo:aot_eager", named(doubles.honest)]


class Contract(nn.Module):
    """Keywords, strided, empty and unused inputs, hidden and mutated buffers, and every kind of output."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("offset", torch.randn(4), persistent=False)
        self.register_buffer("count", torch.zeros(4))

    def forward(self, x, unused, *, ids):
        self.count += 1
        y = self.linear(x).relu_() + self.offset
        return {"y": y, "rest": (y.mean(), ids * 3, ids > 1, y[:0] * 2)}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("backend", BACKENDS, ids=lambda name: name.rpartition("/")[2])
def test_contract(backend, dtype):
    require("cuda" if backend == "tensorrt-rtx" else backend)  # It builds anywhere, and runs on a GPU.
    require(backend)
    args, kwargs = (torch.randn(4, 3).t(), torch.ones(2)), {"ids": torch.arange(4)}
    (result,) = compare(
        Contract().eval(), args, kwargs, backends=backend, dtype=dtype, per_op=dtype == "float32"
    ).results
    assert (result.verdict, result.reason) == ("pass", None)
    assert len(result.outputs) == 6
    assert result.ran_dtype in (dtype, "float32")


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "mlir"])
def test_bfloat16_crosses_the_border(backend):
    require(backend)
    assert (
        compare(lambda x: torch.cat([x, x]), torch.randn(5), backends=backend, dtype="bfloat16").verdict
        == "pass"
    )


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "mlir"])
def test_unsigned_integers_cross_the_border(backend):
    require(backend)
    pixels = torch.tensor([0, 127, 128, 255], dtype=torch.uint8)
    assert compare(lambda x: (torch.cat([x, x]), x.float()), pixels, backends=backend).verdict == "pass"
