import functools
import sys

import pytest
import torch
from torch import nn

from numerics import compare, diagnose
from numerics.runners.backends import torch_tensorrt as adapter
from numerics.runners.backends.options import RuntimeFlags
from tests.doubles import EXAMPLES, job_of, require
from tests.runners.backends.torch_tensorrt import double


@pytest.fixture
def run(monkeypatch, torch_flags):
    def compare_on(model, *args, compile=double.compile, **options):
        monkeypatch.setitem(sys.modules, "torch_tensorrt", double.package(compile))
        (result,) = compare(model, args, backends=double.InThisProcess(), **options).results
        torch_flags.cudnn.allow_tf32 = True  # The adapter takes the process for its own.
        return result

    return compare_on


def changed(change):
    """The double's `compile`, with `change` applied to each module that it builds."""

    @functools.wraps(double.compile)
    def compile(*args, **settings):
        return double.compile(*args, **settings) if settings["dryrun"] else change(args, settings)

    return compile


def split_in_two(x):
    return torch.lgamma(x.exp()).sin()


def test_a_graph_of_one_op_is_compiled(run):
    result = run(torch.exp, torch.randn(3, 4).t())
    assert (result.verdict, result.details["segments"], result.details["total_ops"]) == ("pass", 1, 1)


def test_it_reports_how_much_of_the_graph_it_took(run):
    details = run(split_in_two, torch.randn(8)).details
    assert [details[key] for key in ("segments", "compiled_ops", "total_ops")] == [2, 2, 3]
    assert details["fallback"] == {"aten.lgamma.default": 1}
    assert [(each["segment"], each["side"], each["node"]) for each in details["boundaries"]][1:] == [
        (0, "output", "exp"),
        (1, "input", "lgamma"),
        (1, "output", "sin"),
    ]


@pytest.mark.parametrize("model", [torch.lgamma, lambda x: torch.lgamma(x.view(2, 2)).t()])
def test_a_graph_that_pytorch_would_compute_is_no_pass(run, model):
    result = run(model, torch.rand(4) + 1)
    assert (result.verdict, result.stage) == ("inconclusive", "compile")
    assert "PyTorch would run aten.lgamma.default" in result.reason


def bypassed(args, settings):
    module = double.compile(*args, **settings)
    module.forward = args[0].module().forward
    return module


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda args, settings: args[0].module(), "planned 2 engines and built 0"),
        (lambda args, settings: double.compile(*args, **settings | {"dryrun": True}), "built 0"),
        (bypassed, "only 0 of its 2 TensorRT engines ran"),
    ],
)
def test_engines_must_be_built_and_run(run, change, words):
    result = run(split_in_two, torch.randn(8), compile=changed(change))
    assert result.verdict == "inconclusive"
    assert words in result.reason


def test_an_option_that_would_be_ignored_is_refused(run):
    def compile(exported_program, *, arg_inputs, device, min_block_size, truncate_double, dryrun, **ignored):
        raise AssertionError("must not be called")

    result = run(torch.exp, torch.ones(2), compile=compile)
    assert result.verdict == "inconclusive"
    assert "has no option disable_tf32, use_fp32_acc" in result.reason


def test_the_policy_sets_tf32(run):
    operands = torch.randn(8, 64), torch.randn(64, 8)
    strict, relaxed = (run(torch.matmul, *operands, policy=name) for name in ("default", "relaxed"))
    assert (strict.verdict, strict.details["settings"]["disable_tf32"]) == ("pass", True)
    assert relaxed.details["settings"]["disable_tf32"] is False
    assert relaxed.details["cuda.matmul.allow_tf32"] is True
    assert relaxed.relative_l2 > 100 * strict.relative_l2


def test_the_policy_sets_accumulation(run, policy_file):
    operands = torch.rand(4, 512), torch.rand(512, 4)
    rule = '[[rule]]\nrole = "require"\nclass = "matmul"\ndtype = "float16"\naccumulate = "float16"\n'
    wide = run(torch.matmul, *operands, dtype="float16", policy="strict")
    narrow = run(torch.matmul, *operands, dtype="float16", policy=policy_file(rule))
    assert (wide.verdict, wide.details["settings"]["use_fp32_acc"]) == ("pass", True)
    assert narrow.details["settings"]["use_fp32_acc"] is False
    assert (wide.details["build_with"], narrow.details["build_with"]) == (["use_fp32_acc=True"], [])
    assert narrow.details["cuda.matmul.allow_fp16_accumulation"] is False
    assert narrow.relative_l2 > 4 * wide.relative_l2


def test_float64_is_narrowed_and_says_so(run):
    result = run(torch.exp, torch.randn(50).double())
    assert (result.verdict, result.ran_dtype) == ("fail", "float32")
    assert {(each["dtype"], each["carried_as"]) for each in result.details["boundaries"]} == {
        ("float64", "float32")
    }


def test_a_policys_eager_ops_add_to_the_fallback(run, policy_file):
    policy = policy_file('[[rule]]\nrole = "apply"\nop = ["aten.cos", "aten.exp"]\neager = true\n')
    result = run(lambda x: x.sin().cos().lgamma().exp().tanh(), torch.rand(8), policy=policy)
    assert (result.verdict, result.details["segments"], result.details["compiled_ops"]) == ("pass", 2, 2)
    assert set(result.details["fallback"]) == {"aten.cos.default", "aten.lgamma.default", "aten.exp.default"}
    assert run(lambda x: x.cos().lgamma(), torch.rand(8), policy=policy).verdict == "inconclusive"


def test_diagnose_works_through_it(monkeypatch, torch_flags):
    monkeypatch.setitem(sys.modules, "torch_tensorrt", double.package())
    x = torch.tensor([[300.0, 1, 2, 3]])
    found = diagnose(
        lambda x: x * x.pow(2).mean(-1, keepdim=True).rsqrt(),
        (x,),
        backend=double.InThisProcess(),
        dtype="float16",
    )
    assert found.culprits[0].op == "aten.pow.Tensor_Scalar"


def test_without_a_gpu_it_points_to_the_simulation(cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    run = cli("compare", f"{EXAMPLES}:encoder", "--backend", "torch-tensorrt")
    assert (run.status, run.json["results"][0]["verdict"]) == (3, "inconclusive")
    assert sum("sim:torch-tensorrt" in line for line in run.out.splitlines()) == 1


def test_its_simulation_has_no_onnx_step_and_sums_as_the_policy_asks():
    def verdicts(model, x, **options):
        backends = ["sim:torch-tensorrt+", "sim:tensorrt+"]
        return [result.verdict for result in compare(model, x, backends=backends, **options).results]

    assert verdicts(lambda x: x & 3, torch.arange(8)) == ["pass", "inconclusive"]
    assert verdicts(torch.log1p, torch.rand(64) / 1000, dtype="float16") == ["pass", "fail"]
    operands, backend = (torch.rand(4, 2048), torch.rand(2048, 4)), "sim:torch-tensorrt+float16-matmul"
    wide, narrow = (
        compare(torch.matmul, operands, backends=backend, dtype="float16", policy=name).results[0]
        for name in ("strict", "relaxed")
    )
    assert narrow.relative_l2 > 2 * wide.relative_l2


def test_a_missing_or_broken_package_points_to_the_simulation(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "torch_tensorrt", None)
    for gpu_problem in ("no GPU", None):
        monkeypatch.setattr(adapter, "missing_gpu", lambda problem=gpu_problem: problem)
        assert "pip install" in adapter.TorchTensorRT().unavailable()
    monkeypatch.delitem(sys.modules, "torch_tensorrt")
    (tmp_path / "torch_tensorrt.py").write_text("raise Exception('no libnvinfer\\nanywhere')")
    monkeypatch.syspath_prepend(tmp_path)
    (result,) = compare(torch.exp, torch.ones(2), backends=double.InThisProcess()).results
    assert (result.verdict, result.stage) == ("inconclusive", "load")
    assert "(no libnvinfer anywhere). --backend sim:torch-tensorrt" in result.reason


def test_a_program_is_exported_on_the_device():
    layer = nn.Linear(2, 2)
    job = job_of(lambda x: layer(x) + torch.arange(2), torch.ones(2))
    exported, inputs = adapter.exported_on(job, torch.device("meta"))
    assert exported.module()(*inputs)[0].is_meta


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_real_engines_run_around_a_fallback(dtype):
    require("torch-tensorrt")
    layer = nn.Linear(64, 64)
    model, x = (lambda x: layer(layer(x).cummax(-1).values)), torch.randn(8, 64)
    (result,) = compare(model, x, backends="torch-tensorrt", dtype=dtype).results
    assert (result.verdict, result.details["segments"]) == ("pass", 2)
    assert result.details["fallback"] == {"aten.cummax.default": 1}


@pytest.mark.gpu
def test_really_uncompiled_is_no_pass():
    require("torch-tensorrt")
    assert compare(torch.lgamma, torch.rand(8), backends="torch-tensorrt").verdict == "inconclusive"


@pytest.mark.gpu
def test_the_repro_runs_on_a_gpu():
    require("torch-tensorrt")
    scope, layer, x = {"torch": torch}, nn.Linear(4, 4), torch.randn(2, 4)
    expected = layer(x)
    exec(adapter.TorchTensorRT().repro_source(RuntimeFlags()), scope)
    torch.testing.assert_close(scope["run"](layer, (x,)).cpu(), expected)
