import weakref

import pytest
import torch
from torch import nn

import numerics
from numerics.reporting.comparison import comparison_lines
from numerics.reporting.text import as_plain
from tests.doubles import changing_outputs


def layer():
    return nn.Linear(8, 4).eval()


def rows(*counts):
    return [(torch.randn(count, 8),) for count in counts]


def baking(graph, examples):
    result = graph(*examples)
    return lambda *inputs: result


def never_clearing(graph, examples):
    totals = [torch.zeros_like(each) for each in graph(*examples)]
    return lambda *inputs: [total.add_(each) for total, each in zip(totals, graph(*inputs), strict=True)]


@pytest.mark.parametrize(
    ("backend", "call"), [(baking, "a call with changed inputs"), (never_clearing, "a second call")]
)
def test_one_sample_is_followed_by_calls_that_are_made_up(backend, call):
    (result,) = numerics.compare(layer(), *rows(4), backends=backend).results
    assert (result.verdict, [each.verdict for each in result.samples]) == ("fail", ["pass"])
    assert result.reason.startswith(f"on {call}")


def test_changed_inputs_stay_in_the_models_domain():
    def model(ids, mask, variance):
        return table(ids) * mask[..., None] + variance.log()[..., None]

    table = nn.Embedding(5, 3)
    args = torch.tensor([[4, 0, 2, 1]]), torch.tensor([[1, 1, 1, 0]]), torch.rand(1, 4) + 0.1
    (result,) = numerics.compare(model, args, backends=lambda graph, examples: graph).results
    assert [each.verdict for each in result.made_up] == ["pass"] * 4


def test_one_build_serves_a_range_of_shapes():
    builds = []
    found = numerics.compare(
        layer(), samples=rows(3, 9, 5, 2), backends=lambda graph, examples: builds.append(1) or graph
    )
    assert (found.verdict, len(found.results[0].samples), len(builds)) == ("pass", 4, 1)


def test_a_model_that_branches_on_a_size_has_the_right_truth_on_each_side():
    def model(x):
        return x.sum(0) if len(x) > 4 else x.mean(0)

    assert numerics.compare(model, samples=rows(6, 3, 8, 2), candidate=model).verdict == "pass"
    (result,) = numerics.compare(model, samples=rows(6, 3, 8, 2), candidate=lambda x: x.sum(0)).results
    assert [each.verdict for each in result.samples] == ["pass", "fail", "pass", "fail"]
    assert result.pattern == "they alone have x.shape[0] <= 3"
    assert result.relative_l2 == max(each.relative_l2 for each in result.samples)


def test_failing_sizes_are_told_from_passing_ones():
    backend = changing_outputs(lambda outputs: [each * (1 + bool(len(each) % 4)) for each in outputs])
    (result,) = numerics.compare(layer(), samples=rows(8, 6, 4, 13, 16), backends=backend).results
    assert "no multiple of 4" in result.pattern


def test_a_baked_size_is_named():
    found = numerics.compare(lambda x: x / len(x), samples=rows(6, 9, 4, 6), candidate=lambda x: x / 6)
    assert found.results[0].pattern == "they alone have x.shape[0] other than 6"


def test_an_overflow_is_blamed_on_the_backend_only_if_the_baseline_has_none():
    def report(scale, backend):
        args = (torch.full((4,), scale),)
        found = numerics.compare(lambda x: (x * x).sqrt(), args, dtype="float16", backends=backend)
        return as_plain(comparison_lines(found))

    assert "float16 lacks the range: even" in report(300.0, "cpu")
    broken = changing_outputs(lambda outputs: [each / 0 for each in outputs])
    assert "computes something wrongly" in report(3.0, broken)


def test_samples_are_not_all_held():
    alive, most = weakref.WeakSet(), []

    def watched(x):
        alive.add(x)
        most.append(len(alive))
        return x

    given = ((watched(torch.randn(2, 8)),) for _ in range(12))
    model = layer()
    assert numerics.compare(model, samples=given, candidate=lambda x: model(watched(x))).verdict == "pass"
    assert max(most) <= 4


def test_a_metric_fails_a_result_that_is_within_its_tolerance():
    args = (1 + torch.rand(64, 16) / 100,)
    found = numerics.diagnose(lambda x: {"logits": x * 1}, args, dtype="bfloat16", metrics=["top1>=0.99"])
    assert (found.verdict, found.culprits) == ("fail", ())
    assert found.results[0].metrics["top1"] < 0.99
    assert "no op is to blame" in found.notes[0]


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "there are no samples"),
        (torch.ones(2, 8), "Give a list"),
        ([(torch.ones(2, 8),), (torch.ones(2, 5),)], "sample 1: the model raised"),
    ],
)
def test_bad_samples_are_named(samples, message):
    with pytest.raises(numerics.NumericsError, match=message):
        numerics.compare(layer(), samples=samples)
