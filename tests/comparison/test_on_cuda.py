"""Device handling. `test_devices.py` also runs this file on a stand-in for a GPU."""

import runpy

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from numerics import apply_policy, compare
from numerics.reference.wide_on_gpu import from_gpu
from numerics.runners.backends.base import Compiled
from numerics.runners.backends.cuda import Cuda
from numerics.runners.backends.cuda_flags import current_flags
from numerics.runners.backends.dynamo import Dynamo
from numerics.runners.candidates.pt2 import Pt2File
from tests.comparison import cuda_models as models
from tests.doubles import EXAMPLES, in_this_process, require

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
MODELS = models.__file__


@pytest.fixture(autouse=True)
def _no_workers(monkeypatch):
    in_this_process(monkeypatch, Cuda)
    in_this_process(monkeypatch, Pt2File)
    named = Dynamo.__init__

    def here(self, compiler):
        named(self, compiler)
        in_this_process(monkeypatch, self)

    monkeypatch.setattr(Dynamo, "__init__", here)


def verdicts(comparison):
    assert [each.reason for each in comparison.results if each.verdict == "inconclusive"] == []
    return {each.backend: each.verdict for each in comparison.results}


def test_the_device_alone_means_eager_cuda_with_the_strides_of_its_own_kernels(monkeypatch):
    compile_it = Cuda.compile

    def with_math_kernel(self, job):
        return Compiled(sdpa_kernel(SDPBackend.MATH)(compile_it(self, job).run))

    monkeypatch.setattr(Cuda, "compile", with_math_kernel)
    (result,) = compare(*models.attention(), device=torch.device("cuda", 0), per_op=True).results
    assert (result.backend, result.verdict, result.reason) == ("cuda", "pass", None)
    assert result.details["device"] == torch.cuda.get_device_name()


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_model_and_inputs_that_are_there_already_are_judged_and_left_there(dtype):
    model, args = models.on_cuda()
    found = compare(model, args, backends=["cpu", "cuda", "sim:pytorch-cuda"], dtype=dtype)
    assert set(verdicts(found).values()) == {"pass"}
    assert {(each.is_cuda, each.dtype) for each in (*args, *model.parameters())} == {(True, torch.float32)}


def test_a_function_that_refers_to_tensors_there():
    weight = torch.randn(4, 4, device="cuda")
    found = compare(lambda x: x @ weight, (torch.randn(2, 4).cuda(),), backends="cpu,cuda")
    assert verdicts(found) == {"cpu": "pass", "cuda": "pass"}


def test_code_that_names_the_device():
    found = compare(*models.names_cuda(), backends="cuda,dynamo:eager", device="cuda")
    assert verdicts(found) == {"cuda": "pass", "dynamo:eager@cuda": "pass"}


def test_cuda_as_the_default_device():
    with torch.device("cuda"):
        found = compare(lambda x: x + torch.ones(3), (torch.randn(3),), backends="cpu,dynamo:eager@cuda")
        assert torch.ones(1).is_cuda
    assert verdicts(found) == {"cpu": "pass", "dynamo:eager@cuda": "pass"}


def test_a_program_that_was_exported_there(cli, tmp_path):
    torch.export.save(torch.export.export(*models.on_cuda()), path := tmp_path / "model.pt2")
    run = cli("compare", path, "-b", "cpu,cuda,dynamo:eager@cuda", "--dtype", "float16")
    assert (run.status, len(run.json["results"])) == (0, 3), run.out + run.err
    run = cli("compare", f"{MODELS}:on_cuda", "--candidate", path)
    assert run.status == 0, run.out + run.err


@pytest.mark.parametrize("kind", ["backends", "build"])
def test_a_fault_that_only_the_device_has_is_found(kind):
    def verdict(function, **options):
        return compare(*models.attention(), **{kind: function}, **options).verdict

    assert (verdict(models.wrong_on_cuda), verdict(models.insisting, device="cuda")) == ("pass", "pass")
    assert verdict(models.wrong_on_cuda, device="cuda") == "fail"


def test_a_builder_follows_the_model_and_a_backend_left_behind_is_warned_of():
    assert compare(*models.on_cuda(), build=models.wrong_on_cuda).verdict == "fail"
    found = compare(*models.on_cuda(), backends=models.wrong_on_cuda)
    assert (found.verdict, "--device cuda" in found.warnings[0]) == ("pass", True)


def test_a_model_that_the_user_compiled_there_is_judged_there():
    model, args = models.on_cuda()
    found = compare(torch.compile(model, backend=models.wrong_on_cuda), args)
    assert verdicts(found) == {"torch.compile@cuda": "fail"}


def test_a_built_callable_gets_each_sample_on_the_device():
    model, args = models.attention()
    built = models.Attention().cuda()
    built.load_state_dict(model.state_dict())
    samples = [args, (torch.randn(2, 5, 16),)]
    (result,) = compare(model, candidate=built, samples=samples, device="cuda").results
    assert [each.verdict for each in result.samples] == ["pass", "pass"]


def test_a_worker_gets_a_model_that_is_there(cli):
    run = cli("compare", f"{MODELS}:on_cuda", "--candidate", f"{MODELS}:insisting", "--device", "cuda")
    assert run.status == 0, run.out + run.err
    assert run.json["results"][0]["details"]["device"] == torch.cuda.get_device_name()


@pytest.mark.parametrize(("policy", "allowed"), [("default", False), ("relaxed", True)])
def test_the_policy_sets_the_flags_for_a_backend_and_puts_them_back(policy, allowed):
    before = current_flags()
    (result,) = compare(*models.attention(), backends=models.insisting, device="cuda", policy=policy).results
    assert result.details["cuda.matmul.allow_tf32"] is result.details["cudnn.allow_tf32"] is allowed
    assert current_flags() == before


def test_a_builder_keeps_the_users_flags(torch_flags):
    torch_flags.cuda.matmul.allow_tf32 = True
    (result,) = compare(torch.neg, (torch.ones(2),), build=lambda f, args: f, device="cuda").results
    assert result.details["cuda.matmul.allow_tf32"] is True


def test_the_truths_products_are_computed_there_and_come_out_the_same(monkeypatch):
    lent = set()

    def watched(op, args, kwargs):
        if (result := from_gpu(op, args, kwargs)) is not None:
            lent.add((str(op), result.dtype))
        return result

    def error(**options):
        found = compare(torch.mm, args, backends="sim:pytorch-cuda", **options)
        return found.results[0].outputs[0].measurement.relative_l2

    monkeypatch.setattr("numerics.reference.wide.from_gpu", watched)
    args = torch.randn(8, 64), torch.randn(64, 8)
    on_cpu = error()
    assert not lent
    assert (error(device="cuda"), lent) == (pytest.approx(on_cpu), {("aten.mm.default", torch.float64)})


def test_a_recording_names_the_device_and_replays(cli, tmp_path):
    command = "compare", f"{MODELS}:attention"
    assert cli(*command, "-b", "dynamo:eager", "--device", "cuda", "--record", tmp_path / "r").status == 0
    run = cli(*command, "-b", f"replay:{tmp_path / 'r'}@dynamo:eager@cuda")
    assert (run.status, run.json["results"][0]["basis"]) == (0, "recorded"), run.out + run.err


def test_a_fault_there_is_diagnosed_and_its_script_runs_there(cli, tmp_path, monkeypatch, torch_flags):
    def shows_fault(script, timeout):
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(script))
        return stop.value.code == 1

    monkeypatch.setattr("numerics.diagnosis.deploy.repro._shows_fault", shows_fault)
    script = tmp_path / "repro.py"
    run = cli("diagnose", f"{MODELS}:squares", "--dtype", "float16", "--device", "cuda", "--repro", script)
    assert (run.json["culprits"][0]["op"], run.json["repro"]) == ("aten.pow.Tensor_Scalar", str(script))
    text = script.read_text()
    assert "DEVICE = 'cuda'" in text
    assert all(f"torch.backends.{flag} = False" in text for flag in current_flags())


@pytest.mark.parametrize("make", [models.on_cuda, models.attention, models.names_cuda])
def test_a_module_with_casts_runs_there(make, policy_file):
    policy = policy_file('[[rule]]\nrole = "apply"\nclass = "matmul"\ncompute = "float32"')
    model, (x,) = make()
    fixed = apply_policy(model, (x,), policy, dtype="float16")
    output = (fixed if x.is_cuda else fixed.cuda())(x.cuda())
    assert output.is_cuda
    torch.testing.assert_close(output.float().cpu(), model.cuda()(x.cuda()).cpu(), rtol=0.01, atol=0.01)


def test_shapes_probes_and_coverage_take_the_device(cli):
    moved = "-b", "dynamo:eager", "--device", "cuda"
    for command in (
        ("shapes", "tests.comparison.shapes.models:linear", "--vary", "n=2,3"),
        ("probe", "--op", "sum", "--dtype", "float16"),
        ("coverage", f"{MODELS}:names_cuda"),
    ):
        run = cli(*command, *moved)
        assert (run.status, "dynamo:eager@cuda" in run.out) == (0, True), run.out + run.err


def test_gradients_in_a_real_autograd_engine():
    found = compare(*models.on_cuda(), backends="cpu,cuda", build=models.insisting, gradients=True)
    assert set(verdicts(found).values()) == {"pass"}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_real_triton_kernels(cli, dtype):
    require("inductor@cuda")
    run = cli("compare", f"{EXAMPLES}:encoder", "-b", "inductor", "--device", "cuda", "--dtype", dtype)
    assert (run.status, run.json["results"][0]["backend"]) == (0, "inductor@cuda"), run.out + run.err
