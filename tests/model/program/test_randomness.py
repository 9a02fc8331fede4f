"""A torch model's random draws are the same in the truth and in each run of its graph."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from numerics import compare, diagnose
from numerics.model.capture.drawing import SharedDraws
from tests.comparison.models import result
from tests.onnx_files import exported


class Vae(nn.Module):
    def __init__(self, half=0.5, gain=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.encode, self.decode, self.exponent, self.gain = nn.Linear(16, 16), nn.Linear(8, 16), half, gain

    def forward(self, x):
        mean, log_variance = self.encode(x).chunk(2, -1)
        y = self.gain * self.decode(mean + torch.randn_like(mean) * (self.exponent * log_variance).exp())
        return y / y.square().mean(-1, keepdim=True).sqrt()


def sample():
    return torch.randn(12, 16, generator=torch.Generator().manual_seed(0))


def many_kinds(x):
    terms = [
        F.dropout(x, 0.3),
        F.dropout2d(x[None, :, None], 0.5)[0, :, 0],
        F.scaled_dot_product_attention(*[x[None, None] / 4] * 3, dropout_p=0.1)[0, 0],
        torch.normal(x, 0.5),
        torch.empty_like(x).uniform_(-1, 3),
        x[torch.randperm(len(x))],
        F.gumbel_softmax(x),
    ]
    return torch.stack(terms)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (many_kinds, {}),
        (Vae().eval(), {"dtype": "float16"}),
        (lambda x: x + torch.randn(x.shape, generator=torch.Generator()), {}),
        (nn.TransformerEncoderLayer(16, 2, 16), {"gradients": True}),
    ],
)
def test_a_model_that_draws_is_judged(model, options):
    found = compare(model, sample(), backends="cpu", **options)
    assert found.verdict == "pass", found.results[0].reason
    assert any("random draw" in warning for warning in found.warnings)


def test_shared_numbers_have_the_distributions_that_were_asked_for():
    with SharedDraws(0):
        ones = torch.ones(20_000)
        drawn = F.dropout(ones, 0.25), torch.normal(ones, 2.0), torch.rand(20_000), torch.randn(20_000)
        rates = torch.empty(20_000).exponential_(4), torch.bernoulli(ones / 5)
        picks = torch.multinomial(torch.tensor([1.0, 3.0]).expand(20_000, 2), 1).float()
    figures = [float(figure) for value in (*drawn, *rates, picks) for figure in torch.std_mean(value)]
    expected = [3**-0.5, 1, 2, 1, 12**-0.5, 0.5, 1, 0, 0.25, 0.25, 0.4, 0.2, 0.433, 0.75]
    assert figures == pytest.approx(expected, abs=0.03)
    assert abs(float(torch.corrcoef(torch.stack([drawn[1], drawn[3]]))[0, 1])) < 0.03


def test_a_fault_beside_a_draw_fails():
    def doubling_noise(graph, inputs):
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.exp.default):
            node.target = torch.ops.aten.exp2.default
        graph.recompile()
        return graph

    assert result(Vae().eval(), sample(), backends=doubling_noise).verdict == "fail"


def test_what_cannot_be_given_the_numbers_is_inconclusive():
    closed = result(Vae().eval(), sample(), build=lambda model, args: model)
    assert closed.verdict == "inconclusive"
    assert "cannot be given" in closed.reason
    assert "aten.poisson" in result(lambda x: torch.poisson(x.abs()), sample(), backends="cpu").reason


@pytest.mark.parametrize(("half", "blame"), [(0.5, None), (1.0, "export")])
def test_an_export_draws_what_its_model_does(tmp_path, half, blame):
    file = exported(tmp_path / "vae.onnx", Vae(half), (sample(),))
    found = result(Vae().eval(), sample(), candidate=file, backends="cpu")
    assert (found.verdict, found.blame) == ("fail" if blame else "pass", blame)


@pytest.mark.parametrize("name", ["fix.toml", "fix.onnx"])
def test_a_fix_is_verified_and_still_draws(tmp_path, name):
    found = diagnose(Vae(gain=900.0).eval(), sample(), backend="cpu", dtype="float16", fix=tmp_path / name)
    assert found.fix.verified, found.notes
    if name.endswith(".onnx"):
        assert any(node.op_type.startswith("RandomNormal") for node in onnx.load(tmp_path / name).graph.node)
