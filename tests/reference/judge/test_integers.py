import pytest
import torch
from torch import nn

from tests.comparison.models import result
from tests.doubles import changing_outputs

PICKS = {
    "argmax": lambda scores: scores.argmax(-1),
    "max": lambda scores: scores.max(-1).indices,
    "moved": lambda scores: scores.topk(2).indices[:, :1].int(),
    "joined": lambda scores: torch.cat([half.argmax(-1) for half in scores.chunk(2)]),
}


@pytest.mark.parametrize("name", PICKS)
def test_an_index_between_two_plausible_ones_fails(name):
    head, hidden = nn.Linear(32, 200), torch.randn(256, 32)
    logits = head(hidden).detach()
    values, indices = logits.topk(2)
    row = (values[:, 0] - values[:, 1] + ((indices[:, 0] - indices[:, 1]).abs() < 20)).argmin()
    low, high = sorted(indices[row].tolist())

    def giving(index):
        backend = changing_outputs(lambda out: [out[0].index_fill(0, row, index)])
        found = result(lambda x: PICKS[name](head(x)), hidden, dtype="bfloat16", backends=backend)
        return found.samples[0].verdict

    worst = low + int(logits[row, low:high].argmin())
    assert [giving(index) for index in (low, high, worst)] == ["pass", "pass", "fail"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_near_ties_among_the_top_five_pass(dtype):
    head, hidden = nn.Linear(32, 1000), torch.randn(128, 32)

    def model(x):
        return head(x).softmax(-1).topk(5)

    found = result(model, hidden, dtype=dtype)
    assert (found.verdict, found.outputs[1].measurement.max_abs_error > 0) == ("pass", True)


def test_an_offset_that_drowns_the_scores_is_not_adequate():
    (output,) = result(lambda x: (x + 1000).argmax(-1), torch.randn(64, 10), dtype="bfloat16").outputs
    assert (output.conformant, output.adequate) == (True, False)


def test_a_near_tie_may_not_be_picked_twice():
    x = torch.randn(200, 8)
    x[0, :2] = torch.tensor([9.0, 9.001])
    twice = changing_outputs(lambda out: [out[0].index_put((torch.tensor(0),), torch.tensor([1, 1]))])
    assert result(lambda x: (x * 3).topk(2).indices, x, dtype="bfloat16", backends=twice).verdict == "fail"


def test_argmax_must_break_an_exact_tie_as_pytorch_does():
    last = changing_outputs(lambda _: [torch.tensor(2)])
    assert result(torch.argmax, torch.tensor([1.0, 3.0, 3.0]), backends=last).verdict == "fail"
