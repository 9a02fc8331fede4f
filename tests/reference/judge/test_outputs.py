import pytest
import torch
import torch.nn.functional as F
from torch import nn

from examples.models import encoder, large_mean
from numerics import compare, diagnose
from tests.comparison.models import result
from tests.doubles import changing_outputs, miscompiling, require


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


def test_a_truth_of_zero_is_no_false_alarm():
    assert result(lambda x: (x - x.mean()).sum(), torch.randn(100)).verdict == "pass"
    off = changing_outputs(lambda out: [out[0] + 5e-4])
    assert result(lambda x: (x - x.mean()).sum(), torch.randn(100), backends=off).verdict == "fail"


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


@pytest.mark.parametrize("others", [lambda x, y: (y, x.sin()), lambda x, y: y.argmax(-1)])
def test_a_truth_of_nan_is_inconclusive_whatever_else_is_returned(others):
    found = result(lambda x: others(x, (-x).sqrt()), torch.rand(4, 8) + 1)
    assert found.verdict == "inconclusive"
    assert "come from the NaN that aten.sqrt.default" in found.reason


def test_a_result_out_of_range_is_conformant_if_the_rest_is_right():
    x, off = torch.tensor([1.0, 20]), miscompiling("aten.exp", lambda y, *_: y * 1.1)
    assert result(torch.exp, x, dtype="half").outputs[0].conformant
    assert not result(torch.exp, x, dtype="half", backends=off).outputs[0].conformant


@pytest.mark.parametrize("terms", [50176, 200_000])
def test_a_long_dot_product_passes_in_lanes_and_fails_in_tf32(terms):
    def in_lanes(_, x, weight):
        return torch.from_numpy((x * weight).view(16, -1, 8).numpy().cumsum(1)[:, -1]).sum(-1)[None]

    def in_tf32(_, x, weight):
        return F.linear(x.half().float(), weight.half().float())

    args = torch.randn(1, terms).relu(), torch.randn(16, terms)
    backends = ["cpu", *(miscompiling("aten.linear", each) for each in (in_lanes, in_tf32))]
    assert [result(F.linear, args, backends=each).verdict for each in backends] == ["pass", "pass", "fail"]


def test_a_constant_image_may_be_summed_in_lanes():
    """As Inductor does with AVX2. Every addition of this value rounds the same way."""

    def in_lanes(_, x, *rest):
        mean = torch.from_numpy(x.view(-1, 8).numpy().cumsum(0)[-1]).sum() / x.numel()
        return (x - mean) * ((x - mean).square().mean() + 1e-5).rsqrt()

    levels = torch.rand(200).tolist()
    level = max(levels, key=lambda c: float(in_lanes(None, torch.full((1024,), c))[0].abs()) / c)
    found = result(
        F.instance_norm,
        torch.full((1, 1, 32, 32), level),
        backends=miscompiling("aten.instance_norm", in_lanes),
    )
    assert (found.verdict, found.max_abs_error > 25 * 2**-24 * 316 * level) == ("pass", True)


def test_a_sigmoid_may_err_absolutely_where_all_of_it_is_small():
    x = torch.randn(32, 32) * 0.1 - 9
    by_tanh = miscompiling("aten.sigmoid", lambda _, x: 0.5 + 0.5 * (x / 2).tanh())
    assert result(torch.sigmoid, x, backends=by_tanh).verdict == "pass"
    off = miscompiling("aten.sigmoid", lambda y, _: y + 1e-7)
    assert result(torch.sigmoid, x, backends=off).outputs[0].conformant is False


@torch.library.custom_op("outputs::product", mutates_args=())
def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight


product.register_fake(lambda x, weight: x.new_empty(len(x), weight.shape[1]))


def test_a_sound_custom_op_passes_and_is_no_culprit():
    def model(x, weight):
        return product(x, weight).sin()

    args = torch.randn(16, 1024), torch.randn(1024, 16) / 32
    assert result(model, args).verdict == "pass"
    for op in ("outputs.product", "aten.sin"):
        found = diagnose(model, args, backend=miscompiling(op, lambda y, *_: y * 1.001))
        assert [(each.op, each.confirmed) for each in found.culprits] == [(f"{op}.default", True)]


@pytest.mark.parametrize(
    ("spoil", "conformant"),
    [
        (lambda y: y, True),
        (lambda y: y * 1.05, False),
        (lambda y: y * torch.nan, None),
    ],
    ids=["as-sound-arithmetic", "wrong-elsewhere", "nan-everywhere"],
)
def test_an_overflow_that_sound_arithmetic_shares_is_not_held_against_a_backend(spoil, conformant):
    x = torch.rand(400) + 1
    x[:3] = 300
    backend = changing_outputs(lambda outputs: [spoil(outputs[0])])
    found = result(lambda x: (x * x).sqrt(), x, dtype="float16", backends=backend)
    assert (found.verdict, found.outputs[0].adequate, found.outputs[0].conformant) == (
        "fail",
        False,
        conformant,
    )
