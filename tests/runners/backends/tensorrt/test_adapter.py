"""The `tensorrt` backend: on a real builder with a stand-in runtime, and on a GPU where there is one."""

import ctypes
import functools
import json
import subprocess
import sys

import pytest
import torch
from torch import nn

from numerics import NumericsError, compare, diagnose, load_policy
from numerics.model.program.sample import Sample
from numerics.model.target import Target
from numerics.runners.backends import base, tensorrt
from numerics.runners.backends.options import RuntimeFlags
from numerics.runners.backends.tensorrt import TensorRT, TensorRTRtx, availability, engine, memory
from numerics.runners.runner import Runner
from tests.doubles import EXAMPLES, ROOT, in_this_process, job_of, require, run_job
from tests.runners.backends.test_base import Contract
from tests.runners.candidates.models import shipped

pytest.importorskip("onnx")
pytest.importorskip("tensorrt_rtx")
import onnx

from tests.runners.backends.tensorrt.strict import gpu, library

MODELS = ROOT / "tests" / "comparison" / "shapes" / "models.py"


def install(monkeypatch):
    """Have the `tensorrt` backend build with TensorRT for RTX, and run on the stand-in."""
    device = gpu.Gpu(monkeypatch)
    module, control = library.load(device)
    control.gpu = device
    monkeypatch.setattr(TensorRTRtx().log(), "trt", module)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", module)
    monkeypatch.setattr(tensorrt.builder, "_builder", functools.cache(tensorrt.builder._builder.__wrapped__))
    for name in ("module", "product"):
        monkeypatch.setattr(TensorRT, name, getattr(TensorRTRtx, name))
    in_this_process(monkeypatch, TensorRT)
    monkeypatch.setattr(TensorRT, "unavailable", lambda self: None)
    return control


@pytest.fixture
def strict(monkeypatch):
    return install(monkeypatch)


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def either(request, monkeypatch):
    """The same test on the stand-in and on a GPU."""
    return require("tensorrt") if request.param == "real" else install(monkeypatch)


def result_of(model, *args, **options):
    return compare(model, args, backends="tensorrt", **options).results[0]


def passes(model, *args, **options):
    result = result_of(model, *args, **options)
    assert (result.verdict, result.reason) == ("pass", None)
    return result


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_contract(strict, dtype):
    args, kwargs = (torch.randn(4, 3).t(), torch.ones(2)), {"ids": torch.arange(4) + 2**40}
    (result,) = compare(Contract().eval(), args, kwargs, backends="tensorrt", dtype=dtype).results
    assert (result.verdict, result.reason, result.ran_dtype, len(result.outputs)) == ("pass", None, dtype, 6)
    assert (result.details["device"], result.details["tensorrt"]) == ("Strict GPU", library.trt.__version__)
    assert [build.flags & {"TF32", "STRICT_NANS"} for build in strict.builds] == [set()]


def test_a_flag_is_changed_only_where_the_policy_asks_and_the_next_step_says_so(strict, cli, policy_file):
    def next_step(policy):
        run = cli("compare", f"{MODELS}:linear", "-b", "tensorrt", "--policy", policy)
        assert run.status == 0
        return run.out.partition("next:")[2], strict.builds[-1].flags & {"TF32", "STRICT_NANS"}

    assert next_step("relaxed") == ("", {"TF32"})
    step, flags = next_step(policy_file("[conformance]\nstrict_nans = true\n"))
    assert ("--noTF32" in step, "STRICT_NANS" in step, flags) == (True, True, {"STRICT_NANS"})


def test_one_builder_serves_every_job(strict):
    for function in (torch.neg, torch.exp):
        passes(function, torch.ones(2))
    assert (len(strict.builds), strict.builders) == (2, 1)


def test_weights_in_a_file_of_their_own_and_outputs_that_are_not_computed(either):
    layer = nn.Linear(64, 64)

    def model(x, empty, scalar, mask):
        y = layer(x)
        return y, y, x, layer.bias, torch.cat([empty, y]), scalar * 2, ~mask

    passes(model, torch.randn(2, 64), torch.ones(0, 64), torch.tensor(3.0), torch.tensor([True, False]))


@pytest.mark.gpu
@pytest.mark.parametrize(("threshold", "waive"), [(0.0, []), (99.0, ["output:0"])])
def test_data_dependent_outputs_on_a_gpu(threshold, waive):
    require("tensorrt")
    passes(lambda x: ((x > threshold).nonzero(), x + 1), torch.randn(5, 7), waive=waive)


def graph(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {text}')


def test_data_dependent_outputs(strict, monkeypatch):
    """TensorRT for RTX builds no such engine, so the plan is made up."""
    strict.register(b"plan", graph("g (float[3] x) => (int64[1, n] y) { y = NonZero(x) }"))
    loaded = TensorRT().engine(b"plan")
    for values, places in ([0, 5, 5], [[1, 2]]), ([0, 0, 0], [[]]):
        assert loaded.run({"x": torch.tensor(values).float()})[0].tolist() == places
    strict.refused = {"set_output_allocator": False}
    with pytest.raises(base.BackendError, match="take an allocator for y: planted"):
        loaded.run({"x": torch.ones(3)})
    strict.refused = {}
    monkeypatch.setattr(memory, "Buffer", lambda *_: 1 / 0)
    with pytest.raises(base.BackendError, match="no memory for y"):
        loaded.run({"x": torch.ones(3)})


PICTURE = torch.randn(2, 5, 3, 4)


@pytest.fixture
def engine_file(strict, tmp_path):
    """Ships a file that holds `before` and then the plan of a running sum over channels."""
    text = "g (float[2,5,3,4] x) => (float[2,5,3,4] y) <int64 c = {1}> { y = CumSum(x, c) }"
    strict.register(b"plan", graph(text))

    def is_right(settings="", before=b""):
        (tmp_path / "m.engine").write_bytes(before + b"plan")
        run = shipped(f"{tmp_path / 'm.engine'}{settings}", Target.checked(lambda x: x.cumsum(1), (PICTURE,)))
        return torch.allclose(run(PICTURE)["y"], PICTURE.cumsum(1), atol=1e-5)

    return is_right


@pytest.mark.parametrize("forms", [("HWC", "CHW2"), ("CHW4", "HWC8"), ("HWC16", "CHW32")])
def test_bindings_that_are_not_row_major(strict, engine_file, forms):
    strict.formats = dict(zip("xy", forms, strict=True))
    assert engine_file()
    strict.formats = {"x": "DLA_HWC4"}
    with pytest.raises(base.BackendError, match="binds x as DLA_HWC4"):
        engine_file()


def test_an_engine_that_ultralytics_wrote(engine_file):
    header = json.dumps({"author": "Ultralytics", "names": {0: "person"}}).encode()
    assert engine_file(before=len(header).to_bytes(4, "little") + header)
    with pytest.raises(base.BackendError, match="magic tag"):
        engine_file(before=(2).to_bytes(4, "little") + b"{]")


def test_an_engines_host_code_runs_only_when_that_is_asked_for(strict, engine_file):
    strict.host_code = True
    with pytest.raises(base.BackendError, match=r"holds host code.*:host_code=allow"):
        engine_file()
    assert engine_file(":host_code=allow")
    assert engine_file(":runtime=tensorrt-rtx:host_code=allow")
    with pytest.raises(NumericsError, match="is no setting"):
        engine_file(":host_code=no")


def test_a_plugin_library_is_loaded_when_it_is_named(engine_file, tmp_path):
    source, plugin = tmp_path / "plugin.c", tmp_path / "libplugin.so"
    with pytest.raises(NumericsError, match="there is no plugin library"):
        engine_file(f":plugin={plugin}")
    source.write_text("int registered = 7;")
    with pytest.raises(NumericsError, match="cannot be loaded"):
        engine_file(f":plugin={source}")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", plugin, source], check=True)
    assert engine_file(f":plugin={plugin}")
    assert ctypes.c_int.in_dll(ctypes.CDLL(None), "registered").value == 7


def test_an_input_that_is_a_size_is_bound_on_the_host(either, tmp_path):
    def model(x, count):
        return x.expand(count.item(), 3) * 2

    passes(model, torch.randn(1, 3), torch.tensor(4), waive=["input:count"])  # The profile has that one size.
    runner = Runner(TensorRT(), load_policy("default"), 0, 600, cache=tmp_path)
    for count in (4, 5):  # The key has no input values, so the engine itself must be refused.
        job = job_of(model, torch.ones(1, 3), torch.tensor(count))
        assert run_job(runner, job).outputs[0].shape == (count, 3)


def test_float64_is_narrowed_and_says_so(either):
    result = result_of(lambda x: x * x + 0.1, torch.randn(50).double())
    assert (result.verdict, result.ran_dtype) == ("fail", "float32")
    assert 1e-9 < result.relative_l2 < 1e-6
    assert "float64" in result.details["narrowed"]


@pytest.mark.parametrize(
    ("rules", "allowed"),
    [
        ('class = "matmul"', False),
        ('class = "convolution"', False),
        ('class = ["matmul", "convolution"]', True),
    ],
)
def test_tf32_is_on_only_where_the_policy_allows_it_throughout(strict, policy_file, rules, allowed):
    model = nn.Sequential(nn.Conv1d(1, 1, 1), nn.Linear(2, 2)).eval()
    policy = policy_file(f'[[rule]]\n{rules}\ndtype = "float32"\ntf32 = true\n')
    assert passes(model, torch.ones(1, 1, 2), policy=policy).details["flags"]["TF32"] is allowed
    assert ("TF32" in strict.builds[0].flags) is allowed


def test_an_apply_rule_puts_casts_around_the_matmul(strict, policy_file):
    policy = policy_file('[[rule]]\nrole = "apply"\nclass = "matmul"\ncompute = "float32"\n')
    passes(torch.mm, torch.randn(2, 8), torch.randn(8, 2), dtype="float16", policy=policy)
    nodes = [(node.op_type, *(each.i for each in node.attribute)) for node in strict.builds[0].graph.node]
    assert nodes == [("Cast", 1), ("Cast", 1), ("MatMul",), ("Cast", 10)]


REFUSALS = {
    "Runtime": (None, "compile"),
    "deserialize_cuda_engine": (None, "compile"),
    "create_execution_context": (None, "compile"),
    "set_input_shape": (False, "run"),
    "set_tensor_address": (False, "run"),
    "infer_shapes": (["input0"], "run"),
    "execute_async_v3": (False, "run"),
}


def test_every_refusal_stops_the_run_with_the_logger_s_message(strict, monkeypatch, tmp_path):
    job = job_of(lambda x: (-x, x + 1), torch.ones(3), varying=((0,),), serves=[(torch.ones(2),)])
    exported = tensorrt.builder.export_onnx(job, tmp_path)
    monkeypatch.setattr(tensorrt.builder, "export_onnx", lambda *_: exported)
    runner = Runner(TensorRT(), load_policy("default"), 0, 60)
    assert run_job(runner, job).outputs[1].tolist() == [2, 2, 2]
    for name, (returned, stage) in REFUSALS.items():
        strict.refused = {name: returned}
        stopped = run_job(runner, job)
        assert (name, stopped.stage) == (name, stage)
        assert stopped.reason.startswith("TensorRT for RTX could not ")
        assert ("error: 35" if name[0].isupper() else f"planted failure of {name}") in stopped.reason
        assert stopped.reason.count("planted") <= 1
    strict.refused = {}
    assert "outside the profile" in run_job(runner, job, Sample((torch.ones(4),))).reason


def test_an_output_that_is_never_written_fails(strict):
    strict.refused = {"writing": None}
    assert result_of(lambda x: x * 0, torch.ones(4)).verdict == "fail"


def misaligned(*args, holding=memory.Buffer.holding):
    buffer = holding(*args)
    buffer.address += 64
    return buffer


def freed(*args, bind=engine.Engine._bind_input):
    bind(*args)


@pytest.mark.parametrize(
    ("owner", "name", "fault", "broken"),
    [
        (memory.Buffer, "holding", misaligned, "not aligned"),
        (gpu.Stream, "wait_stream", lambda *_: None, "did not wait"),
        (engine.Engine, "_bind_input", freed, "live memory"),
    ],
)
def test_the_stand_in_notices_misuse(strict, monkeypatch, owner, name, fault, broken):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(gpu.MisuseError, match=broken):
        result_of(torch.add, torch.ones(3), torch.ones(3))


def test_dynamic_shapes_build_one_engine(either, cli):
    run = cli("shapes", f"{MODELS}:sized", "-b", "tensorrt", "--vary", "n=1,5,3", "--dynamic")
    assert (run.status, run.json["compiles"], len(run.json["results"])) == (0, 1, 3), run.out
    if either:
        assert [build.shapes for build in either.builds] == [{"input0": ((1, 8), (5, 8), (5, 8))}]


def test_an_engine_is_kept_until_the_device_or_the_library_refuses_it(strict, cli, tmp_path):
    def state():
        run = cli(
            "shapes", f"{MODELS}:linear", "-b", "tensorrt", "--vary", "n=2", "--cache", tmp_path / "cache"
        )
        assert run.status == 0, run.out
        return run.json["results"][0]["cache"], len(strict.builds)

    assert [state(), state()] == [("miss", 1), ("hit", 1)]
    strict.refused["old plans"] = True
    assert state() == ("rebuilt", 2)
    strict.gpu.name = "Another GPU"
    assert state() == ("miss", 3)


def test_diagnose_names_the_square_that_overflows(either):
    def norm(x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)

    x = torch.randn(2, 16)
    x[1, 3] = 400
    found = diagnose(norm, (x,), backend="tensorrt", dtype="float16")
    if not either and not found.culprits:
        pytest.skip("this GPU's fused kernel keeps the square wide")
    assert (found.culprits[0].op, found.culprits[0].confirmed) == ("aten.pow.Tensor_Scalar", True)
    assert found.fix.verified


def test_the_repro_needs_only_torch_and_tensorrt(either):
    scope = {"torch": torch}
    exec(TensorRT().repro_source(RuntimeFlags()), scope)
    model, x = nn.Linear(4, 2).eval(), torch.randn(3, 4)
    with torch.no_grad():
        torch.testing.assert_close(scope["run"](model, (x,)), [model(x)])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_an_encoder_on_a_gpu(cli, dtype):
    require("tensorrt")
    run = cli("compare", f"{EXAMPLES}:encoder", "-b", "tensorrt", "--dtype", dtype)
    assert run.status == 0, run.out


@pytest.mark.gpu
def test_a_real_engine_is_loaded_from_the_cache(cli, tmp_path):
    require("tensorrt")
    command = "shapes", f"{MODELS}:linear", "-b", "tensorrt", "--vary", "n=1,2", "--cache", tmp_path / "cache"
    assert [(run.status, run.json["compiles"]) for run in (cli(*command), cli(*command))] == [(0, 2), (0, 0)]


@pytest.mark.parametrize(
    ("installed", "no_gpu", "broken", "word"),
    [
        (False, None, None, "torch-numerics[tensorrt]"),
        (True, "no CUDA device was found", None, "no CUDA device"),
        (True, None, "TensorRT does not start (error 35)", "error 35"),
    ],
)
@pytest.mark.parametrize(
    "command", [["compare"], ["diagnose"], ["shapes", "--vary", "n=1,2"]], ids=lambda c: c[0]
)
def test_where_it_cannot_run_one_line_points_to_the_simulation(
    cli, monkeypatch, command, installed, no_gpu, broken, word
):
    monkeypatch.setattr(base, "is_importable", lambda name: installed or name != "tensorrt")
    monkeypatch.setattr(tensorrt, "missing_gpu", lambda: no_gpu)
    monkeypatch.setattr(tensorrt, "startup_problem", lambda: broken)
    run = cli(*command, f"{MODELS}:linear", "-b", "tensorrt")
    (line,) = [line for line in run.out.splitlines() if word in line]
    assert (run.status, "sim:tensorrt" in line, "simulated" in run.out) == (3, True, False)


@pytest.mark.parametrize(
    ("source", "word"),
    [
        ("__version__ = '8.6.1'", "10 or later"),
        ("raise Exception('no libnvinfer')", "no libnvinfer"),
        ("import os; os._exit(7)", "status 7"),
        ("__version__ = '10.3'\nclass Logger(int): ERROR = 1\nBuilder = int", None),
    ],
)
def test_only_a_constructed_builder_counts_as_available(monkeypatch, tmp_path, source, word):
    (tmp_path / "tensorrt.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    problem = availability.startup_problem.__wrapped__()
    assert word in problem if word else problem is None
