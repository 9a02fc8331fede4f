"""An error of two or three times the noise passes if it is even, and fails if it has a pattern."""

import pytest
import torch
from torch import nn

from numerics.comparison.reference import Reference
from numerics.comparison.request import Request
from numerics.model.runs import Run
from numerics.model.target import Target
from numerics.reference.judge.judge import judge
from numerics.reporting.calls import resolution_lines
from numerics.reporting.text import as_plain


@pytest.fixture(scope="module")
def expectation():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4))).eval()
    request = Request.of("cpu", dtype="bfloat16")
    reference = Reference.open(Target.checked(model, torch.randn(2, 48, 64)), request)
    return reference.prepared_for(request.runners[0]).expectation


def with_error(expectation, fault):
    """The result for the baseline plus `fault(truth, noise)`, where `noise` is the baseline's own error."""
    truth, baseline = expectation.truth.outputs["output"].value, expectation.baseline()["output"]
    noise = (baseline - truth).square().mean().sqrt()
    return judge(expectation, Run(((baseline + fault(truth, noise)).bfloat16(),)))


def only(index):
    def fault(truth, noise):
        error = torch.zeros_like(truth)
        error[index] = 3.3 * noise * torch.randn_like(truth)[index].sign()
        return error

    return fault


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (only((1, 7)), "concentrated: it is * in [1, 7, :]"),
        (only((..., 5)), "concentrated: it is * 5]"),
        (lambda truth, noise: truth / truth.std() * 2.2 * noise, "biased: * along the truth"),
        (lambda truth, noise: (-1) ** torch.arange(64) * 2.2 * noise, "biased: * in the means"),
    ],
    ids=["row", "channel", "scale", "bias"],
)
def test_a_small_fault_with_a_pattern_fails(expectation, fault, words):
    found = with_error(expectation, fault)
    assert found.verdict == "fail"
    assert all(part in found.reason for part in words.split("*"))


def test_even_noise_of_that_size_passes(expectation):
    assert (
        with_error(expectation, lambda truth, noise: 2.2 * noise * torch.randn_like(truth)).verdict == "pass"
    )


def test_a_pass_states_the_error_that_it_would_have_seen(expectation):
    sound = with_error(expectation, lambda truth, noise: 0)
    assert 4 * sound.relative_l2 <= sound.resolution < 6 * sound.relative_l2
    text = as_plain(resolution_lines(sound))
    assert all(words in text for words in (f"{sound.resolution:.2g}", "--dtype float32", "--per-op"))
    found = with_error(expectation, lambda truth, _: sound.resolution * truth.std() * torch.randn_like(truth))
    assert (found.verdict, resolution_lines(found)) == ("fail", [])
