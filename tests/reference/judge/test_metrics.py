import math

import pytest
import scipy.special
import torch

from numerics._support.errors import NumericsError
from numerics.reference.judge.metrics import Metric, Scores, parse_metrics

LOGITS = "output['logits']"
OWN = """
def gap(actual, expected): return (actual - expected).abs().max()
def psnr(actual, expected): return -10 * (actual - expected).square().mean().log10()
def second(actual, expected): return actual[1].sum() - expected[1].sum()
def by_key(actual, expected): return actual["b"].sum() - expected["b"].sum()
def writes(actual, expected): return expected.zero_().sum()
def several(actual, expected): return actual
number = 3
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    return tmp_path / "own.py"


def scored(specs, *pairs, name="output"):
    scores = Scores(parse_metrics(specs))
    for index, pair in enumerate(pairs):
        scores.add(
            index, *(each if isinstance(each, dict) else {name: torch.as_tensor(each)} for each in pair)
        )
    return scores


def test_spellings():
    assert parse_metrics(None) == ()
    assert parse_metrics([" Top1 >= 99.9% ", "kl<1e-3"]) == (
        Metric("top1", ">=", 0.999),
        Metric("kl", "<", 1e-3),
    )


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("top_1", 'Did you mean "top1"'),
        ("top1=0.9", "no valid bound"),
        ("top1=>0.9", "no valid bound"),
        ("kl<", "no valid bound"),
        ("kl<nan", "no valid bound"),
        ("kl<0,1", "no valid bound"),
        ("top1>=99", "from 0 to 1"),
        ("{own}:gaps", 'Did you mean "gap"'),
        ("{own}:number", "Name a function"),
    ],
)
def test_bad_specs(own, spec, words):
    with pytest.raises(NumericsError, match=words):
        parse_metrics(spec.format(own=own))


def test_top1_pools_rows_and_names_the_first_that_changed():
    truth = torch.eye(3).double()
    scores = scored(["top1>0.75", "top1>=0.75"], (truth, truth), ([[0.0, 1, 0]], truth[:1]))
    assert scores.values() == {"top1": 0.75}
    assert scores.failures() == ["top1 is 0.75, and must be above 0.75"]
    assert scores.notes() == ["top1: 1 of 4 rows changed, first in sample 1, output at [0]: 1 in place of 0"]


def test_a_tie_in_the_truth_agrees_and_a_nan_does_not():
    assert scored("top1", ([[0.0, 1], [math.nan, 0]], [[1.0, 1], [1, 0]])).values() == {"top1": 0.5}


def test_the_classes_of_a_segmentation_are_its_channels():
    truth = torch.randn(1, 3, 4, 5).double()
    assert scored("top1", (truth + 9 * torch.randn(1, 1, 4, 5), truth)).values() == {"top1": 1.0}


def test_top1_comes_unasked_only_for_logits():
    pair = [[0.0, 1]], [[1.0, 0]]
    assert scored(None, pair).values() == {}
    scores = scored(None, pair, name=LOGITS)
    assert (scores.values(), scores.failures()) == ({"top1": 0.0}, [])


def test_no_other_output_stands_in_for_missing_logits():
    hidden = {"output['hidden']": torch.eye(2)}
    assert scored("top1>=0", (hidden, hidden | {LOGITS: torch.eye(2)})).failures()


def test_kl_is_scipys_for_logits_and_for_probabilities():
    ours, truth = torch.randn(2, 7, 5).double()
    ours[0, 0] = truth[0, 0] = -math.inf
    wanted = scipy.special.rel_entr(truth.softmax(-1).numpy(), ours.softmax(-1).numpy()).sum(-1).mean()
    assert scored("kl", (ours[:2], truth[:2]), (ours[2:], truth[2:])).values()["kl"] == pytest.approx(wanted)
    assert scored("kl", (ours.softmax(-1), truth.softmax(-1))).values()["kl"] == pytest.approx(wanted)


@pytest.mark.parametrize("pairs", [[], [([math.nan, 0], [1.0, 0])], [([1.0, 0, 0], [1.0, 0])]])
@pytest.mark.parametrize("bound", ["<=1e9", ">=0"])
def test_nan_meets_no_bound(pairs, bound):
    assert "kl is NaN" in scored("kl" + bound, *pairs).failures()[0]


def test_a_near_miss_is_not_shown_as_its_bound():
    truth = torch.ones(100_000, dtype=torch.long)
    ours = truth.index_fill(0, torch.tensor(7), 0)
    assert scored("tokens>=1", (ours, truth)).failures() == ["tokens is 0.99999, and must be at least 1"]


def test_tokens_of_another_length():
    scores = scored("tokens", ([[5, 6]], [[5, 6, 7, 8]]))
    assert scores.values() == {"tokens": 0.5}
    assert scores.notes()[0].endswith("sample 0, output at [0, 2]: the end in place of 7")


@pytest.mark.parametrize(("spec", "value"), [("top1", [1, 2]), ("kl", [[1.0]]), ("tokens", [True, False])])
def test_a_metric_that_fits_no_output(spec, value):
    with pytest.raises(NumericsError, match=f"{spec} needs .* the model gives output"):
        scored(spec, (value, value))


def test_a_function_counts_by_its_worst_sample(own):
    pairs = [([error], [0.0]) for error in (0.125, 1.0, 0.5)]
    assert list(scored([f"{own}:gap", f"{own}:psnr"], *pairs).values().values()) == [1.0, 0.0]
    assert scored([f"{own}:gap<=0.5", f"{own}:gap>0.2"], *pairs).failures() == [
        f"{own}:gap is 1 on sample 1, and must be at most 0.5",
        f"{own}:gap is 0.125 on sample 0, and must be above 0.2",
    ]
    assert "NaN on sample 0" in scored(f"{own}:gap<9", ([math.nan], [0.0]), *pairs).failures()[0]


@pytest.mark.parametrize(("name", "keys"), [("second", ["[0]", "[1]"]), ("by_key", ["['a']", "['b']"])])
def test_a_function_gets_several_outputs_as_a_tuple_or_a_dict(own, name, keys):
    ours = {f"output{key}": torch.tensor(float(at)) for at, key in enumerate(keys, start=2)}
    assert list(
        scored(f"{own}:{name}", (ours, dict.fromkeys(ours, torch.tensor(1.0)))).values().values()
    ) == [2]


def test_a_function_cannot_change_the_truth_and_must_give_a_number(own):
    truth = torch.ones(2).double()
    scored(f"{own}:writes", (truth, truth))
    assert truth.tolist() == [1, 1]
    with pytest.raises(NumericsError, match="returns one number"):
        scored(f"{own}:several", (truth, truth))


def test_a_function_that_needs_an_output_that_is_not_shown_meets_no_bound(own):
    truth = dict.fromkeys(["output['a']", "output['b']"], torch.ones(2))
    assert scored(f"{own}:by_key<1", ({"output['a']": torch.ones(2)}, truth)).failures()
    assert not scored(f"{own}:by_key<1", ({"output['b']": torch.ones(2)}, truth)).failures()
