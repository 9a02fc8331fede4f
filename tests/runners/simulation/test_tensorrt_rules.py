"""Each `model` rule of the TensorRT policy changes a result, or else is what makes an op modelled."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from numerics import load_policy
from numerics._support.tensors import identical
from numerics.runners.simulation.device import Device
from numerics.runners.simulation.engine import Simulation

POLICY = load_policy("tensorrt")
RULES = {rule.origin.rule.split('"')[1]: rule for rule in POLICY.rules if rule.role == "model"}
TF32 = 1 + 2**-12


def half(*shape, value=1.0):
    return torch.full(shape, value, dtype=torch.float16)


def after_a_large_term(*shape, large=2048.0):
    """Each later block of 16 terms adds up to a half, which a float16 total of 2048 cannot take in."""
    values = half(*shape, value=1 / 32)
    values.view(-1)[:16] = 0
    values.view(-1)[0] = large
    return values


def attention():
    rows = half(1, 1, 2, 8, value=200)
    return F.scaled_dot_product_attention(rows, rows, rows).isnan().all()


def affine():
    """The unit value is 1 - 2**-13, which float16 takes for 1 before the bias is added."""
    return F.layer_norm(torch.tensor([-1.0, 1.0]).half(), [2], half(2), -half(2), eps=2**-12)[1]


def scattered():
    return half(1, value=0).scatter_add(0, torch.zeros(4096, dtype=torch.int64), half(4096))


def pooled():
    return F.avg_pool2d(half(1, 1, 64, 64), 64)


def outlier():
    return F.layer_norm(torch.tensor([-300.0, 300.0]).half(), [2])[1]


EFFECTS = {
    "matmul": (lambda: after_a_large_term(1, 144) @ half(144, 1), 2052),
    "bias": (lambda: F.linear(torch.tensor([[2048.0, 1]]).half(), half(1, 2), half(1, value=-2048)), 0),
    "attention": (attention, True),
    "convolution": (lambda: F.conv1d(after_a_large_term(1, 144, 1), half(1, 144, 1)), 2052),
    "matmul-tf32": (lambda: torch.full((1, 1), TF32) @ torch.ones(1, 1), 1),
    "convolution-tf32": (lambda: F.conv1d(torch.full((1, 1, 1), TF32), torch.ones(1, 1, 1)), 1),
    "reductions": (lambda: half(4096, value=100).mean(), 100),
    "variance": (lambda: torch.tensor([1e4 - 1, 1e4 + 1]).var(correction=0), 1),
    "normalization": (lambda: F.layer_norm(torch.tensor([1e4 - 1, 1e4 + 1]), [2], eps=0)[1], 1),
    "scale-and-bias": (affine, 0),
    "pooling": (pooled, 1),
    "cumulative": (lambda: half(4096).cumsum(0)[-1], 4096),
    "scatter": (scattered, 2048),
    "resize-and-fill": (lambda: torch.arange(0, 4096, dtype=torch.float16)[3000], 3000),
    "lstm": (lambda: LSTM(torch.zeros(1, 1))[0], 0),
    "stft": (lambda: torch.view_as_real(torch.ones(4).stft(4, **ONE_FRAME))[0, 0, 0], 4),
    "made-of-ops": (lambda: F.bilinear(half(1, 2), half(1, 3), half(1, 2, 3)), 6),
    "fused-formulas": (lambda: F.glu(torch.tensor([6.0, 0]).half()), 3),
    "pointwise": (lambda: torch.tensor([5.0]) / 3, float(torch.tensor(5.0) * torch.tensor(1 / 3))),
    "scalar-operand": (lambda: half(1, value=60000) * 1e-8, 0),
    "functions": (lambda: 0 < (POINTS.exp().view(torch.int32) - ON_THE_CPU).abs().max() <= 3, True),
    "float-to-int": (lambda: torch.tensor([3e9]).int(), 2**31 - 1),
    "ties": (lambda: torch.zeros(8).topk(1).indices != FIRST_OF_EQUALS, True),
    "no-float64": (lambda: torch.ones(1, dtype=torch.float64) + 1e-10, 1),
    "float16-matmul": (lambda: after_a_large_term(1, 144) @ half(144, 1), 2048),
    "float16-convolution": (lambda: F.conv1d(after_a_large_term(1, 144, 1), half(1, 144, 1)), 2048),
    "float16-reduce": (pooled, 0.5),
    "float16-softmax": (lambda: half(70000).softmax(0)[0], 0),
    "float16-normalization": (outlier, 0),
    "float16-cumulative": (lambda: half(4096).cumsum(0)[-1], 2048),
}
LSTM = torch.nn.LSTM(1, 1, bias=False).eval()
ONE_FRAME = {"window": torch.ones(4), "center": False, "return_complex": True}
POINTS = torch.linspace(1, 2, 64)
ON_THE_CPU = POINTS.exp().view(torch.int32)
FIRST_OF_EQUALS = torch.zeros(8).topk(1).indices


def under(rules, conditions, function):
    device = Device(replace(POLICY, rules=tuple(rules)), None, frozenset(conditions), frozenset())
    with Simulation(device) as simulation:
        return torch.as_tensor(function()).item(), simulation.unmodelled


@pytest.mark.parametrize("name", RULES)
def test_the_rule_has_its_effect(name):
    rule, (function, expected) = RULES[name], EFFECTS[name]
    value, unmodelled = under(POLICY.rules, rule.conditions(), function)
    assert value == expected
    without, missing = under((each for each in POLICY.rules if each is not rule), rule.conditions(), function)
    assert not identical(without, value) or missing > unmodelled


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "policy", "status"),
    [
        ("google-bert/bert-base-uncased", "default", 0),
        ("google-bert/bert-base-uncased", "strict", 1),
        ("distilbert/distilgpt2", "default", 0),
        ("distilbert/distilgpt2", "strict", 1),
        ("google/vit-base-patch16-224", "default", 0),
        ("openai/whisper-tiny", "default", 0),
    ],
)
def test_a_sound_model_passes_in_float16_unless_float32_sums_are_required(cli, name, policy, status):
    run = cli("compare", f"hf:{name}", "--backend", "sim:tensorrt", "--dtype", "float16", "--policy", policy)
    if "cannot be loaded" in run.err:
        pytest.skip(run.err)
    assert run.status == status, run.out
    assert ("it used float16 sums" in run.out) == (policy == "default")
