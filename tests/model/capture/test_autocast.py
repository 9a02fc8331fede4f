import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import numerics
from numerics._support.formats.precision import Precision
from numerics.model.program.interpreter import Interpreter
from numerics.model.program.nodes import info, op_of
from numerics.model.source import open_source
from numerics.model.target import Target

SIM = "sim:pytorch-cuda"


def centred():
    layer = nn.Linear(64, 16, bias=False).eval()
    layer.weight.data -= layer.weight.data.mean(1, keepdim=True)
    return layer


class Region(nn.Module):
    def __init__(self, device, dtype=None):
        super().__init__()
        self.fc, self.device, self.dtype = centred(), device, dtype
        self.eval()

    def forward(self, x):
        with torch.autocast(self.device, self.dtype):
            return self.fc(x).float()


with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # That there is no GPU.

    class Decorated(nn.Module):
        @torch.autocast("cuda")
        def lowered(self, x):
            return self.fc(x)

        @torch.autocast("cuda", enabled=False)
        def spared(self, x):
            return self.fc(x)


class Mixed(Decorated):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)
        self.eval()

    def forward(self, x):
        y = self.fc(x)
        return self.norm(y), y.softmax(-1), torch.einsum("ij,kj->ik", y, x), self.lowered(x), self.spared(x)


def dtypes(program):
    return [info(node).dtypes[0] for node in program.outputs]


@pytest.mark.parametrize(("offset", "verdict"), [(1000, "fail"), (1, "pass")])
def test_autocast_is_held_against_a_truth_without_it(offset, verdict):
    (result,) = numerics.compare(centred(), offset + torch.randn(8, 64), autocast="bfloat16").results
    assert (result.verdict, result.dtype, result.ran_dtype) == (verdict, "bfloat16", "bfloat16")
    assert result.outputs[0].conformant


def test_the_callers_autocast_counts():
    layer, x = nn.Linear(64, 16).eval(), torch.randn(8, 64)
    with torch.autocast("cpu", torch.float16):
        assert [numerics.compare(layer, x * scale).verdict for scale in (1e5, 1)] == ["fail", "pass"]


def test_the_program_is_what_autocast_computes_and_cuda_has_its_own_lists():
    model, x = Mixed(), torch.randn(4, 8)
    source = open_source(Target.checked(model, x), Precision(autocast="bfloat16"), 0)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        expected = model(x)
    assert all(map(torch.equal, Interpreter().run(source.narrowed, [x]), expected))
    assert set(dtypes(source.original)) == {torch.float32}
    on_cuda = source.rewritten(numerics.load_policy(), SIM).program
    assert dtypes(on_cuda) == [torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float32]
    with torch.autocast("cpu"):
        assert model.fc(x).softmax(-1).dtype == torch.bfloat16


def test_cuda_refuses_what_its_autocast_refuses():
    p, y = torch.rand(4, 8), torch.rand(4, 8)
    found = numerics.compare(F.binary_cross_entropy, (p, y), backends=["cpu", SIM], autocast="float16")
    assert [each.verdict for each in found.results] == ["pass", "inconclusive"]
    assert "unsafe to autocast" in found.results[1].reason


@pytest.mark.parametrize("exported", [False, True])
def test_a_region_is_lifted_in_the_truth_and_its_ops_keep_their_place(exported):
    model, x = Region("cpu"), 1000 + torch.randn(8, 64)
    found = numerics.diagnose(torch.export.export(model, (x,)) if exported else model, x)
    culprit = found.culprits[0]
    assert (culprit.op, culprit.module, culprit.cause) == ("aten.linear.default", "fc", "cancellation")
    assert (culprit.file, culprit.line) == (__file__, Region.forward.__code__.co_firstlineno + 2)
    assert found.results[0].dtype == "bfloat16"
    assert (found.fix, "everything in float32" in found.notes[0]) == (None, True)


def test_a_region_for_cuda_holds_on_cuda_alone():
    found = numerics.compare(Region("cuda"), 1000 + torch.randn(8, 64), backends=["cpu", SIM])
    assert [(each.verdict, each.dtype) for each in found.results] == [
        ("inconclusive", "float32"),
        ("fail", "float16"),
    ]
    assert "does nothing on the CPU" in found.results[0].reason


def test_a_model_that_needs_autocast_to_mix_dtypes_has_a_truth():
    assert numerics.compare(nn.Linear(8, 8).eval(), torch.randn(4, 8).bfloat16(), autocast="bfloat16")


def test_a_traced_model_gets_autocast_inside_composite_ops():
    def model(x):
        return torch.einsum("ij,kj->ik", x, x) if x.sum() > 0 else x

    source = open_source(Target.checked(model, torch.rand(4, 8)), Precision(autocast="bfloat16"), 0)
    assert source.rejection
    assert dtypes(source.narrowed) == [torch.bfloat16]


def test_what_ships_is_called_under_the_autocast():
    seen = []

    def build(model, args):
        return lambda x: seen.append(torch.is_autocast_enabled("cpu")) or model(x)

    assert not numerics.compare(centred(), 1000 + torch.randn(8, 64), build=build, autocast="bfloat16")
    assert set(seen) == {True}


def test_a_fix_keeps_a_result_wide_that_autocast_would_overflow(tmp_path):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 16)).eval(), torch.randn(8, 64) * 1e3
    model[1].weight.data *= 1e3
    found = numerics.diagnose(model, x, autocast="float16")
    assert found.culprits[0].cause == "overflow"
    assert found.fix.verified
    (tmp_path / "fix.toml").write_text(found.fix.policy)
    fixed = numerics.apply_policy(model, x, tmp_path / "fix.toml", autocast="float16")
    assert (found.fix.deployed_by, fixed(x).dtype) == ("apply_policy", torch.float32)
    assert numerics.measure(fixed(x), model(x)).relative_l2 < 1e-3


def test_a_kept_module_is_left_out_of_the_autocast(tmp_path):
    rule = '[[rule]]\nrole = "apply"\nmodule = "0"\ncompute = "float32"\n'
    (tmp_path / "keep.toml").write_text(f"schema = 1\n{rule}")
    target = Target.checked(nn.Sequential(centred(), nn.Linear(16, 4)).eval(), torch.randn(8, 64))
    source = open_source(target, Precision(autocast="bfloat16"), 0)
    program = source.rewritten(numerics.load_policy(tmp_path / "keep.toml"), "cpu").program
    products = [info(node).dtypes[0] for node in program.nodes if op_of(node) == "aten.linear.default"]
    assert products == [torch.float32, torch.bfloat16]


@pytest.mark.parametrize(
    ("given", "text"),
    [
        ({"autocast": "float32"}, "float16 or bfloat16"),
        ({"autocast": "half", "dtype": "half"}, "one of the two"),
    ],
)
def test_bad_choices_are_refused(given, text):
    with pytest.raises(numerics.NumericsError, match=text):
        numerics.compare(torch.sin, torch.ones(2), **given)


def test_a_candidate_that_hides_its_autocast_is_found_out():
    def build(model, args):
        return torch.autocast("cpu", torch.bfloat16)(model)

    found = numerics.diagnose(centred(), 1000 + torch.randn(8, 64), build=build)
    assert found.culprits[0].cause == "cancellation"
    assert "--autocast bfloat16" in found.notes[-1]
