import inspect

import pytest
import torch
from torch import nn

from numerics import compare, diagnose, watch


def births_of(glue, half=False):
    model = nn.Linear(4, 4).eval().to(torch.float16 if half else torch.float32)
    with watch() as calls, torch.no_grad():
        kept = glue(model, model(torch.ones(2, 4, dtype=model.weight.dtype)).abs() + 1)
    del kept
    return [(birth.op.split(".")[1], birth.is_simulated) for birth in calls.births]


@pytest.mark.parametrize(
    ("glue", "births"),
    [
        (lambda model, x: model(x * (-x).sqrt()), [("sqrt", False)]),
        (lambda model, x: (x.neg_().log_() * 2)[0], [("log_", False)]),
        (lambda model, x: model(x / torch.zeros(())), [("div", False)]),
        (lambda model, x: x * (torch.zeros(3) / torch.zeros(3))[1], [("div", False)]),
        (lambda model, x: x * torch.tensor(torch.nan), [("mul", False)]),
        (lambda model, x: model((x * 1e3) * 1e3 / 1e6), [("mul", True)]),
        (lambda model, x: (x * 1e6).half() + 1, [("mul", True), ("_to_copy", False)]),
        (lambda model, x: model((x.float() * 1e6 / 1e6).to(x.dtype)), []),
        (lambda model, x: model(1 / (1 + (x * 20).exp())), []),
        (lambda model, x: model(torch.where(x < 0, (-x).sqrt(), x)), []),
        (lambda model, x: model(x * torch.zeros(()).log().exp()), []),
        (lambda model, x: x.masked_fill(torch.eye(2, 4).bool(), -torch.inf).softmax(-1), []),
        (lambda model, x: x.masked_fill(torch.eye(2, 4).bool(), -1e9).softmax(-1), []),
        (lambda model, x: (torch.zeros(3) / torch.zeros(3), x)[1], []),
        (lambda model, x: torch.full((2,), -1e9).half(), []),
        (lambda model, x: torch.empty(4096).add_(1).zero_(), []),
    ],
)
def test_only_a_nan_or_an_overflow_that_lasts_counts(glue, births):
    assert births_of(glue) == births


def test_an_overflow_of_a_float16_program_is_seen_as_it_runs():
    assert births_of(lambda model, x: model(x * 1e3 * 1e3), half=True) == [("mul", False)]


def test_watching_leaves_the_programs_numbers_alone():
    def program():
        torch.manual_seed(1)
        x = torch.randn(2, 4)
        for _ in range(3):
            x.add_(model(x) * torch.randn_like(x)).mul_(0.5)
        return x

    model = nn.Linear(4, 4).requires_grad_(False)
    with watch():
        watched = program()
    assert torch.equal(watched, program())


def test_a_schedulers_nan_is_blamed_on_its_line_and_step():
    model, x = nn.Linear(4, 4).eval(), torch.ones(2, 4)
    with watch() as calls, torch.no_grad():
        for sigma in torch.tensor([0.9, 0.5, 1.1]):
            x, line = model(x) * (1 - sigma**2).sqrt(), inspect.currentframe().f_lineno
    found = diagnose(calls)
    assert [(row.module, row.verdict) for row in found.results] == [("model", "pass"), ("(between)", "fail")]
    (culprit,) = found.culprits
    assert (culprit.op, culprit.file, culprit.line) == ("aten.sqrt.default", __file__, line)
    assert "after step 2 of model" in culprit.evidence
    assert compare(calls, modules="model").verdict == "pass"


def test_a_simulated_overflow_counts_only_for_float16():
    model = nn.Linear(4, 4).eval()
    with watch() as calls, torch.no_grad():
        model(model(torch.ones(2, 4)) * 1e7 / 1e7)
    assert compare(calls).verdict == "pass"
    last = compare(calls, dtype="float16").results[-1]
    assert (last.module, last.verdict, last.basis) == ("(between)", "fail", "simulated")
