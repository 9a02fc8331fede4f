import copy
import dataclasses
import math
import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from examples.models import encoder, large_mean, outlier
from numerics import NumericsError, compare

from . import faults
from .doubles import changing_outputs, cube, honest, miscompiling, named, require, secretly_wide


def result(*args, **kwargs):
    (only,) = compare(*args, **kwargs).results
    return only


@pytest.mark.parametrize("name", faults.CASES)
def test_real_faults_fail_and_their_models_are_sound(name):
    case, (model, args) = faults.CASES[name], getattr(faults, name)()
    assert result(model, args, per_op=True).verdict == "pass"
    require(case["backend"])
    assert result(model, args, backends=case["backend"], dtype=case["dtype"]).verdict == "fail"


def test_a_sequential_sum_fails():
    require("mlir")
    cpu, mlir = compare(*large_mean(), backends=["cpu", "mlir"]).results
    assert (cpu.verdict, mlir.verdict) == ("pass", "fail")
    worst = mlir.outputs[0].measurement.worst
    assert (round(worst.actual, 4), round(worst.expected, 4)) == (149.8527, 150.0092)


@pytest.mark.parametrize("op", ["aten.gelu", "aten.linear", "aten.rsqrt"])
def test_small_miscompilations_fail(op):
    model, args = encoder()
    probe = result(model, args, backends=miscompiling(op, lambda y, *_: y * 1.001)).relative_l2
    found = result(model, args, backends=miscompiling(op, lambda y, *_: y * (1 + 2e-8 / probe)))
    assert found.relative_l2 == pytest.approx(2e-5, rel=0.1)
    assert (found.verdict, found.outputs[0].adequate, found.outputs[0].conformant) == ("fail", True, False)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_sound_scalars_pass_whatever_the_luck_of_the_baseline(dtype):
    def reordered(module, inputs):
        return lambda x, y: module(x.flip(0), y.flip(0))

    for _ in range(25):
        args = torch.randn(2, 300).to(getattr(torch, dtype)).unbind()
        assert result(lambda x, y: (x * y).sum(), args, backends=reordered).outputs[0].conformant


def test_one_wrong_element_among_many_fails():
    def spoil(outputs):
        outputs[0][500, 500] += 0.5
        return outputs

    found = result(torch.tanh, torch.randn(1000, 1000), backends=changing_outputs(spoil), dtype="float16")
    assert (found.verdict, found.outputs[0].adequate) == ("fail", True)


def test_a_mask_fill_does_not_drown_the_other_elements():
    def model(x, mask):
        return x.exp() + mask

    args = torch.randn(32, 32), torch.full((32, 32), -1e9).triu(1)
    assert result(model, args).verdict == "pass"
    assert result(model, args, backends=miscompiling("aten.exp", lambda y, *_: y * 1.01)).verdict == "fail"


@pytest.mark.parametrize(
    ("change", "word"),
    [
        (lambda out: [out[0][:, None], out[1]], "wrong shape"),
        (lambda out: [out[0].double(), out[1]], "wrong dtype"),
        (lambda out: out[:1], "1 outputs"),
        (lambda out: [None, out[1]], "NoneType"),
        (lambda out: [out[0].nan_to_num(), out[1]], "NaN"),
        (lambda out: [out[0], out[1].index_fill(0, torch.tensor(7), 9)], "differ"),
    ],
)
def test_malformed_outputs_fail(change, word):
    found = result(lambda x: (x.log(), (x > 0).long()), torch.randn(5000), backends=changing_outputs(change))
    assert found.verdict == "fail"
    assert word in found.reason


@dataclasses.dataclass
class Answer:
    scores: torch.Tensor
    note: str


class Cache:
    def __init__(self, keys):
        self.layers = [{"keys": keys}]


def test_nested_outputs_and_keywords():
    def model(x, pair, *, scale, flags):
        y = x * scale + pair["a"][0]
        return {
            "answer": Answer(y, "ok"),
            "rest": [y.sum(), y[:0], None, 3, y > 0, flags & True, Cache(y.exp())],
        }

    args = torch.randn(4), {"a": [torch.randn(4)]}
    found = result(model, args, {"flags": torch.tensor([True]), "scale": 2.5}, per_op=True)
    assert found.verdict == "pass"
    names = [each.name for each in found.outputs]
    assert (len(names), names[0]) == (6, "output['answer'].scores")
    assert names[-1] == "output['rest'][6].layers[0]['keys']"


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("total", torch.zeros(4), persistent=False)
        self.lock = threading.Lock()

    def forward(self, x):
        x[:, 0].mul_(2)
        self.total += x.sum(0)
        return self.norm(x).relu_()


def test_mutations_are_judged_and_the_caller_is_left_alone():
    model, x = Stateful(), torch.randn(8, 4, requires_grad=False)
    before = (
        copy.deepcopy((model.state_dict(), x)),
        torch.get_rng_state(),
        random.getstate(),
        np.random.get_state()[1],
    )
    comparison = compare(model, (x,), dtype="float16", per_op=True)
    assert comparison.verdict == "pass"
    assert "training mode" in comparison.warnings[0]
    assert {"buffer total", "buffer norm.running_var", "input x"} <= {
        each.name for each in comparison.results[0].outputs
    }
    torch.testing.assert_close((model.state_dict(), x), before[0], rtol=0, atol=0)
    assert not model.total.any()
    assert model.training
    assert model.norm.weight.requires_grad
    assert torch.equal(torch.get_rng_state(), before[1])
    assert random.getstate() == before[2]
    assert (np.random.get_state()[1] == before[3]).all()
    stale = changing_outputs(lambda out: [*out[:-1], out[-1] * 0])
    assert result(model, (x,), backends=stale).verdict == "fail"


def test_the_callers_modes_and_flags_neither_matter_nor_change(torch_flags):
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    with torch.inference_mode(), torch.autocast("cpu"):
        assert result(*encoder()).relative_l2 < 1e-6
        assert torch.is_inference_mode_enabled()
        assert torch.is_autocast_enabled("cpu")
    assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize(
    ("model", "verdict"),
    [
        (nn.Dropout(0.5), "inconclusive"),
        (lambda x: x + torch.randn_like(x), "inconclusive"),
        (lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), "inconclusive"),
        (nn.Dropout(0.5).eval(), "pass"),
        (nn.Dropout(0.0), "pass"),
    ],
)
def test_only_active_random_ops_are_inconclusive(model, verdict):
    assert result(model, torch.randn(1, 2, 4, 4)).verdict == verdict


def test_a_function_is_cast_with_the_modules_that_it_uses():
    layer, shift = nn.Linear(8, 8), torch.randn(8)
    found = result(lambda x: layer(x) + shift, torch.randn(4, 8), dtype="half", per_op=True)
    assert found.verdict == "pass"
    assert [(op.module, op.dtype) for op in found.ops] == [("layer", "float16"), ("", "float16")]
    assert layer.weight.dtype == shift.dtype == torch.float32


def test_the_truth_is_the_model_before_the_cast():
    def clamps_in_half(x):
        return x.clamp(max=1) if x.dtype == torch.float16 else x + 0

    assert result(clamps_in_half, torch.randn(100), dtype="float16").verdict == "fail"


def test_the_truth_lifts_wide_casts_and_keeps_narrow_ones():
    x = torch.rand(1000)
    assert result(lambda x: (x + 1e5).float() - 1e5, x).verdict == "fail"
    assert result(lambda x: x.half().float(), x).relative_l2 == 0


def test_index_arithmetic_keeps_its_own_rounding():
    assert result(lambda x: x[(torch.arange(100) * 0.29).long()] * 2, torch.randn(100)).verdict == "pass"
    assert result(lambda x: x == 0.1, torch.tensor([0.1, 0.2])).verdict == "pass"


def test_ties_may_break_either_way_but_indices_must_be_right():
    def top(x):
        return x.topk(3).indices

    x = torch.tensor([5.0, 5.0, 5.0, 5.0, 1.0])
    for indices, verdict in [
        ([3, 1, 0], "pass"),
        ([0, 0, 1], "fail"),
        ([0, 1, 4], "fail"),
        ([0, 1, 9], "fail"),
    ]:
        backend = changing_outputs(lambda _, indices=indices: [torch.tensor(indices)])
        assert result(top, x, backends=backend).verdict == verdict


def test_a_truth_of_zero_is_no_false_alarm():
    assert result(lambda x: (x - x.mean()).sum(), torch.randn(100)).verdict == "pass"
    off = changing_outputs(lambda out: [out[0] + 5e-4])
    assert result(lambda x: (x - x.mean()).sum(), torch.randn(100), backends=off).verdict == "fail"


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", secretly_wide])
def test_running_wider_is_no_pass_where_it_hides_a_fault(backend):
    require(backend)
    found = result(*faults.square_overflow(), backends=backend, dtype="float16")
    if found.verdict != "fail":  # On a processor with float16 arithmetic, the overflow is real.
        assert (found.verdict, found.ran_dtype) == ("inconclusive", "float32")
    assert result(*encoder(), backends=backend, dtype="float16").verdict == "pass"


def test_per_op_blames_only_the_wrong_op():
    backend = miscompiling("aten.gelu", lambda _, x: F.gelu(x, approximate="tanh"), "blocks.1.mlp.1")
    found = result(*encoder(), backends=backend, per_op=True)
    (wrong,) = [op for op in found.ops if op.verdict != "pass"]
    assert (wrong.op, wrong.module) == ("aten.gelu.default", "blocks.1.mlp.1")
    assert wrong.file.endswith("models.py")


def test_an_override_loosens_and_tightens(policy_file):
    backend, x = miscompiling("aten.exp", lambda y, *_: y * 1.0001), torch.randn(100)
    assert result(torch.exp, x, backends=backend).verdict == "fail"
    assert (
        result(
            torch.exp, x, backends=backend, policy=policy_file('[[rule]]\nop = "exp"\nrtol = 2e-4')
        ).verdict
        == "pass"
    )
    nudged = miscompiling("aten.exp", lambda y, *_: torch.nextafter(y, y * 2))
    assert result(torch.exp, x, backends=nudged).verdict == "pass"
    assert (
        result(torch.exp, x, backends=nudged, policy=policy_file('[[rule]]\nop = "exp"\nulp = 0.6')).verdict
        == "fail"
    )


def test_tf32_fails_by_default_and_passes_when_allowed():
    def cut(x):
        return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)

    backend = miscompiling("aten.linear", lambda _, x, w, b=None: F.linear(cut(x), cut(w), b))
    assert result(*encoder(), backends=backend).verdict == "fail"
    assert result(*encoder(), backends=backend, policy="relaxed", per_op=True).verdict == "pass"


def test_an_unclassified_op_is_reported_until_a_policy_classes_it(policy_file):
    comparison = compare(cube, torch.randn(100), backends=["cpu", named(honest)], per_op=True)
    assert comparison.unclassified == ("doubles.cube.default",)
    assert [each.verdict for each in comparison.results] == ["inconclusive"] * 2
    policy = policy_file('[[rule]]\nop = "doubles.cube"\ntreat_as = "pointwise"')
    comparison = compare(cube, torch.randn(100), backends=["cpu", named(honest)], per_op=True, policy=policy)
    assert (comparison.verdict, comparison.warnings) == ("pass", ())


def test_apply_rules_rewrite_and_are_listed(policy_file):
    model, args = outlier()
    assert result(model, args, dtype="float16").verdict == "fail"
    for selector in ('module = "norm"', 'module = "norm"\nop = ["pow", "mean", "add", "rsqrt"]'):
        policy = policy_file(f'[[rule]]\nrole = "apply"\n{selector}\ncompute = "float32"')
        found = result(model, args, dtype="float16", policy=policy)
        assert found.verdict == "pass"
        assert "compute in float32" in found.applied[0]


class Branching(nn.Module):
    def forward(self, x):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            x = x * 3
        return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x,))


class Autocast(nn.Module):
    def forward(self, x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return (x @ x.t()).float()


SOUND = {
    "cond": Branching(),
    "autocast": Autocast(),
    "lstm": nn.LSTM(16, 8, 2),
    "transformer": nn.TransformerEncoderLayer(16, 2, 32),
    "weight-norm": nn.utils.parametrizations.weight_norm(nn.Linear(16, 4)),
    "masked-select": lambda x: x[x > 0].sum(),
    "item": lambda x: (x * x.max().item(), (x > 0).sum().item()),
    "fft": lambda x: torch.fft.rfft(x),
    "bits": lambda x: x.view(torch.int32) >> 23,
    "filled": lambda x: torch.empty_like(x).copy_(x).add_(1),
    "split": lambda x: [each.exp() for each in x.split(4)],
    "loss": lambda x: F.cross_entropy(x, torch.arange(12)),
    "einsum": lambda x: torch.einsum("ij,kj,kl->il", x, x, x),
    "solve": lambda x: torch.linalg.solve(x @ x.t() + torch.eye(12), x),
    "no-inputs-read": lambda x: torch.linspace(-1, 1, 50),
    "identity": lambda x: x,
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_programs_pass(name):
    model = SOUND[name].eval() if isinstance(SOUND[name], nn.Module) else SOUND[name]
    comparison = compare(model, torch.randn(12, 16), backends=["cpu", named(honest)], per_op=name != "cond")
    assert [(each.verdict, each.reason) for each in comparison.results] == [("pass", None)] * 2


def test_a_graph_that_is_not_the_models_is_inconclusive():
    found = result(lambda x: x * (2 if torch.compiler.is_exporting() else 3), torch.ones(3))
    assert (found.verdict, found.stage) == ("inconclusive", "capture")


def test_backends_are_set_against_each_other():
    off = changing_outputs(lambda out: [out[0] * 1.5])
    comparison = compare(torch.exp, torch.randn(9), backends=["cpu", off])
    assert comparison.pairs[0].relative_l2 == pytest.approx(0.5)
    assert not comparison


@pytest.mark.parametrize(
    ("call", "word"),
    [
        (lambda: compare(nn.Linear(3, 3), torch.ones(4)), "shapes"),
        (lambda: compare(nn.LazyLinear(3), torch.ones(4)), "Call it once"),
        (lambda: compare(nn.Linear, torch.ones(4)), "instance"),
        (lambda: compare(lambda x: None, torch.ones(4)), "no tensor"),
        (lambda: compare(torch.exp, torch.ones(4), backends="inductr"), '"inductor"'),
        (lambda: compare(torch.exp, torch.ones(4), backends=[]), "no backend"),
        (lambda: compare(torch.exp, torch.ones(4), dtype="int8"), "float16"),
    ],
)
def test_bad_input(call, word):
    with pytest.raises(NumericsError, match=word):
        call()


def test_widening_half_data_to_float64_gets_a_warning():
    x = torch.rand(8)
    (warning,) = compare(lambda x: x.double().sum(), x, dtype="float16").warnings
    assert "no-half-to-float64" in warning
    assert compare(lambda x: x.double().sum(), x).warnings == ()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_large_values_hide_no_wrong_small_ones(dtype):
    def head(x):
        return torch.cat([x[:, :4].sigmoid() * 640, x[:, 4:].sigmoid().sqrt()], 1)

    def masked(x):
        return x.sigmoid().sqrt().masked_fill(torch.arange(64) >= 2, -1e9)

    for model in (head, masked):
        x = torch.randn(8, 64)
        assert result(model, x, dtype=dtype).verdict == "pass"
        assert (
            result(model, x, dtype=dtype, backends=miscompiling("aten.sqrt", lambda y, *_: y / 2)).verdict
            == "fail"
        )


def test_a_fill_hides_no_overflow():
    def model(x):
        return (x * (x * x).mean(-1, keepdim=True).rsqrt()).masked_fill(torch.arange(64) >= 8, -1e4)

    assert result(model, torch.randn(8, 64) * 300, dtype="float16").verdict == "fail"


def test_passes_that_would_say_nothing():
    def clobbering(module, inputs):
        return lambda x: (module(x)[0], x.zero_())[:1]

    assert result(lambda x: x * 2, torch.randn(8), backends=clobbering).verdict == "fail"
    assert result(torch.tanh, torch.full((8,), math.nan)).verdict == "inconclusive"
    assert result(lambda x: (1 + x).log(), torch.rand(100) * 1e-9, dtype="bfloat16").verdict == "fail"
    found = result(lambda x: x + 200 - 200, torch.randn(256), dtype="float16", backends=secretly_wide)
    assert (found.verdict, found.ran_dtype) == ("inconclusive", "float32")


@pytest.mark.parametrize(
    "function", [torch.linalg.svd, torch.linalg.qr, lambda x: torch.linalg.eigh(x + x.t())]
)
def test_factorisations_pass(function):
    assert {result(function, torch.randn(8, 8), per_op=True).verdict for _ in range(4)} == {"pass"}


def test_half_instance_norm_passes_per_op():
    assert (
        result(nn.InstanceNorm2d(4).eval(), torch.randn(1, 4, 8, 8) + 0.5, dtype="half", per_op=True).verdict
        == "pass"
    )


def test_large_values_hide_no_leak_into_zeros():
    def model(x):
        return torch.cat([x[:, :1] * 1e6, (x * 3).relu()], 1)

    x = torch.randn(32, 64)
    assert result(model, x).verdict == "pass"
    leaky = miscompiling("aten.relu", lambda _, x: F.leaky_relu(x, 1e-3))
    assert result(model, x, backends=leaky).verdict == "fail"


def test_a_result_out_of_range_says_that_no_backend_could_pass():
    assert "no float16 result can" in result(torch.exp, torch.tensor([1.0, 20]), dtype="half").reason


EDGES = {
    "imaginary-parts": lambda: (torch.fft.fft, torch.randn(3, 1, 31) + 1),
    "rank-deficient": lambda: (torch.linalg.pinv, torch.randn(6, 2) @ torch.randn(2, 6)),
    "small-loss": lambda: (lambda x: F.cross_entropy(x, torch.arange(4)), torch.eye(4) * 8),
    "recurrence": lambda: (lambda x: torch.special.chebyshev_polynomial_t(x, 9), torch.rand(500)),
    "next-stair": lambda: (
        lambda x, y: torch.div(x, y, rounding_mode="trunc"),
        (torch.tensor([1.0, 1e4]), torch.tensor([0.1, 0.3])),
    ),
    "running-statistics": lambda: (nn.InstanceNorm1d(3, track_running_stats=True), torch.randn(2, 3, 8)),
}


@pytest.mark.parametrize("name", EDGES)
def test_sound_edges_pass(name):
    found = result(*EDGES[name](), per_op=True)
    assert (found.verdict, found.reason) == ("pass", None)


def test_an_exact_quotient_may_not_slip():
    below = miscompiling("aten.div", lambda _, x, y: (x / y * (1 - 2**-24)).trunc())
    args = torch.tensor([6.0, 1e4]), torch.tensor([3.0, 0.3])
    assert result(lambda x, y: torch.div(x, y, rounding_mode="trunc"), args, backends=below).verdict == "fail"


def test_truncation_fails_though_it_errs_by_under_a_step(policy_file):
    def cut(_, x, y):
        return ((x.float() @ y.float()).view(torch.int32) & ~0xFFFF).view(torch.float32).bfloat16()

    args, backend = torch.randn(2, 32, 32).bfloat16().unbind(), miscompiling("aten.mm", cut)
    assert "truncated" in result(torch.mm, args, backends=backend).reason
    inside = result(lambda x, y: x.mm(y).sin(), args, backends=backend, per_op=True)
    assert [op.verdict for op in inside.ops] == ["fail", "pass"]
    allowed = policy_file('[[rule]]\nop = "mm"\nulp = 1.5\natol = 1e-5')
    assert result(torch.mm, args, backends=backend, policy=allowed).verdict == "pass"
