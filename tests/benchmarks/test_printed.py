"""benchmarks/printed.py: the scorer, and the simulation's score."""

import math
from dataclasses import replace

import pytest
import torch

from benchmarks import printed
from benchmarks.printed import MATCHED, MISSED, OPEN, UNMODELLED, agrees, score
from benchmarks.printed_models import Recorded, compare_shifts
from benchmarks.printed_results import Printed

RESULTS = {each.name: each for results in printed.SETS.values() for each in results}


def test_the_simulation_misses_only_what_it_says_that_it_cannot_give():
    outcomes = {name: score(each).outcome for name, each in RESULTS.items()}
    assert {name: outcome for name, outcome in outcomes.items() if outcome != MATCHED} == {
        "pow": OPEN,
        "log of exp": OPEN,
        "conv2d of 5 by 5": OPEN,
        "logspace to int32": UNMODELLED,
        "condition number": UNMODELLED,
    }


@pytest.mark.parametrize(
    ("value", "digits", "same"),
    [
        (7.34375, "7.3438", True),
        (7.3436, "7.3438", False),
        (6224240.0, "6.2242e+06", True),
        (6224260.0, "6.2242e+06", False),
        (1e-8, "0.", False),
        (1.0001, "1", False),
        (2**63 - 2, "9223372036854775807", False),
        (math.nan, "nan", True),
        (math.nan, "1.", False),
        (math.inf, "-inf", False),
        (1e38, "inf", False),
    ],
)
def test_a_value_agrees_only_to_the_last_printed_digit(value, digits, same):
    assert agrees([value], digits) is same
    assert not agrees([value, value], digits)


@pytest.mark.parametrize(
    ("compute", "digits", "outcome", "on_cpu"),
    [
        (lambda: torch.ones(1) + 1, "2.", MATCHED, True),
        (lambda: torch.ones(4096, 2).half().cumsum(0)[-1, 0], "2048.", MATCHED, False),
        (lambda: torch.ones(1) + 1, "3.", MISSED, False),
        (lambda: torch.linalg.svdvals(torch.eye(1)), "3.", UNMODELLED, False),
        (lambda: torch.zeros(1).exp(), "1.0000001", OPEN, False),
        (lambda: torch.zeros(1).exp(), "1.00001", MISSED, False),
    ],
)
def test_each_outcome(compute, digits, outcome, on_cpu):
    scored = score(Printed(1, "made up", compute, digits))
    assert (scored.outcome, scored.cpu_gives_it) == (outcome, on_cpu)


def test_scoring_leaves_the_flags_and_the_generator_alone():
    state = torch.get_rng_state()
    score(replace(RESULTS["std of large values"], matmul_tf32=True))
    assert not torch.backends.cuda.matmul.allow_tf32
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("name", "on_cpu"), [("cumsum in float16", "5.0529e-01"), ("cumprod in bfloat16", "1.6893e-02")]
)
def test_rebuilt_inputs_give_what_the_reporters_cpu_gave(name, on_cpu):
    assert agrees(printed.measure(RESULTS[name], "cpu"), on_cpu)


def test_a_device_is_held_against_the_report_and_the_simulation():
    found = printed.on_device(RESULTS["inf to int64"], "cpu", "h100")
    assert (found["simulated"], found["as_printed"]) == (str(2**63 - 1), found["as_simulated"])
    assert not printed.on_device(RESULTS["divide by 13"], "cpu", "h100")["as_simulated"]
    assert printed.on_device(RESULTS["mean in float16"], "cpu", "h100")["as_simulated"]
    refused = Printed(1, "made up", lambda: torch.ones(2) @ torch.ones(3), "0")
    assert "size" in printed.on_device(refused, "cpu", "h100")["error"]


def test_a_models_shift_is_given_by_its_direction_and_size():
    recorded = Recorded("made up", None, None, cpu="1 1", gpu="2 1")
    assert compare_shifts(torch.ones(2), torch.tensor([4.0, 5]), recorded).endswith(
        "cosine 0.60 and size 5.00"
    )


def test_a_missing_picture_is_named(capsys):
    with pytest.raises(SystemExit, match="2"):
        printed.main(["--pretrained", "nowhere.png"])
    assert "there is no file nowhere.png" in capsys.readouterr().err
