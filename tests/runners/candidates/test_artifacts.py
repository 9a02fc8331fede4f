"""Built files and pretrained models, shipped in this process."""

import pytest
import torch
from torch import nn

from numerics._support.errors import NumericsError
from numerics.model.target import Target
from numerics.runners.backends.base import BackendError
from numerics.runners.backends.tensorrt import TensorRT
from numerics.runners.candidates.registry import find_candidate
from tests.doubles import job_of, require

from .models import Blend, blend_call, shipped

HALVES = torch.zeros(2).half(), torch.zeros(2).half(), torch.zeros(3).int()


class Renamed(nn.Module):
    def forward(self, a, b, c):
        return Blend()(a, b, c)


def assert_blends(run):
    """The float32 and int64 sample reaches a float16 and int32 file, each tensor in its own place."""
    outputs = run(**blend_call().sample.kwargs)
    outputs = sorted(outputs.values(), key=len) if isinstance(outputs, dict) else outputs
    assert [(each.tolist(), each.dtype) for each in outputs] == [
        ([5, 5], torch.half),
        ([1, 2, 3], torch.int32),
    ]


@pytest.mark.parametrize(
    ("model", "args", "kwargs"),
    [(Renamed(), HALVES, {}), (Blend(), HALVES[:1], {"shift": HALVES[2], "scale": 2, "second": HALVES[1]})],
)
def test_an_exported_program(tmp_path, model, args, kwargs):
    torch.export.save(torch.export.export(model, args, kwargs), tmp_path / "m.pt2")
    run = shipped(tmp_path / "m.pt2", blend_call(), "float32")
    assert_blends(run)
    assert run.ran_dtype == "float16"
    with pytest.raises(NumericsError, match="cannot hold its value 4294967296"):
        run(**blend_call().sample.kwargs | {"shift": torch.full((3,), 2**32)})
    with pytest.raises(NumericsError, match="cannot be matched"):
        shipped(tmp_path / "m.pt2", Target.checked(lambda first: first, (torch.ones(2),)))


def test_an_aotinductor_package(tmp_path):
    require("inductor")
    program = torch.export.export(Blend(), HALVES[:2], {"scale": 2, "shift": HALVES[2]})
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    assert_blends(shipped(tmp_path / "m.pt2", blend_call()))


def test_an_openvino_model(tmp_path):
    openvino = pytest.importorskip("openvino")
    openvino.save_model(openvino.convert_model(torch.export.export(Renamed(), HALVES)), tmp_path / "m.xml")
    run = shipped(tmp_path / "m.xml", blend_call())
    assert_blends(run)
    assert run.ran_dtype == "float32"


class RunningSum(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        return self.total.add_(x).clone()


@pytest.mark.parametrize(("model", "second"), [(lambda x: x + 0, 1), (RunningSum(), 2)])
def test_a_stateful_openvino_model_keeps_its_state_only_if_the_target_does(tmp_path, model, second):
    openvino = pytest.importorskip("openvino")
    ops, x = openvino.opset13, openvino.opset13.parameter([4], openvino.Type.f32, name="x")
    total = ops.add(ops.read_value(ops.constant(torch.zeros(4).numpy()), "total"), x)
    graph = openvino.Model([ops.result(total)], [ops.assign(total, "total")], [x])
    openvino.save_model(graph, tmp_path / "m.xml")
    run = shipped(tmp_path / "m.xml", Target.checked(model, (torch.ones(4),)))
    assert [output.tolist() for _ in range(2) for output in run(torch.ones(4)).values()] == [
        [1] * 4,
        [second] * 4,
    ]


@pytest.mark.parametrize("name", ["m.pt2", "m.xml"])
def test_a_damaged_file_is_bad_input(tmp_path, name):
    (tmp_path / name).write_text("<net")
    if reason := find_candidate(str(tmp_path / name)).unavailable():
        pytest.skip(reason)
    with pytest.raises(NumericsError, match="is not a whole"):
        shipped(tmp_path / name, blend_call())


def test_an_engine_on_the_stand_in(tmp_path, monkeypatch):
    from tests.runners.backends.tensorrt.test_adapter import install

    control = install(monkeypatch)
    TensorRT().load()
    TensorRT().build(job_of(Renamed().eval(), *HALVES), tmp_path)
    assert_blends(shipped(tmp_path / "model.plan", blend_call(), "float16"))
    control.gpu.name = "Another GPU"
    with pytest.raises(BackendError, match="another version or device"):
        shipped(tmp_path / "model.plan", blend_call())


def test_a_pretrained_model_keeps_its_float32_modules(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=1)
    model = transformers.T5EncoderModel(config).eval()
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 1e6  # Beyond float16.
    model.save_pretrained(tmp_path)
    inputs = {"inputs_embeds": torch.randn(1, 3, 8)}
    ours = shipped(f"hf:{tmp_path}", Target.checked(model, inputs), "float16")(**inputs)[0]
    torch.testing.assert_close(ours, model(**inputs)[0].half(), rtol=0, atol=0.02)
    assert model.half()(inputs_embeds=inputs["inputs_embeds"].half())[0].isnan().any()
