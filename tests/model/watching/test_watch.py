import itertools
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import numerics
from numerics import NumericsError, compare, watch
from numerics.model.watching import watch as watching


def linear():
    return nn.Linear(4, 4).eval()


def steps_of(calls, index=0):
    return [call.step for call in calls.components[index].calls]


def claims_of(comparison):
    return [claim.item for result in comparison.results for claim in result.unchecked]


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = linear(), nn.Sequential(linear()).eval()

    def decode(self, x):
        return self.decoder(x)


def test_a_component_is_named_for_what_holds_it():
    def call(module):
        return module(torch.randn(2, 4))

    holder, head, stack = SimpleNamespace(vae=Codec()), linear(), [linear()]
    plain = nn.Module.__call__
    with watch() as calls:
        holder.vae.decode(torch.randn(2, 4))
        call(head), call(stack[0])
        for _ in range(3):
            nn.Softmax(dim=1)(torch.randn(2, 4))
    found = {component.name: component.count for component in calls.components}
    assert found == {"vae.decoder": 1, "head": 1, "stack.0": 1, "Softmax": 3}
    assert nn.Module.__call__ is plain


def test_calls_in_other_threads_and_under_inference_mode_are_recorded():
    model = linear()
    with watch() as calls:
        thread = threading.Thread(target=model, args=(torch.randn(2, 4),))
        thread.start(), thread.join()
        with torch.inference_mode():
            model(torch.randn(2, 4))
    (result,) = compare(calls).results
    assert (result.verdict, result.module, [row.name for row in result.samples]) == (
        "pass",
        "model",
        ["step 0", "step 1"],
    )


def test_arguments_are_kept_as_they_were_before_the_call():
    model, x = nn.Sequential(nn.ReLU(inplace=True), linear()), -torch.ones(2, 4)
    with watch() as calls:
        model(x)
    assert calls.components[0].calls[0].sample.args[0].eq(-1).all()


def test_a_long_run_is_thinned_evenly_and_keeps_its_odd_calls():
    model = linear()
    with watch() as calls, torch.no_grad():
        for step in range(400):
            model(torch.ones(4) if step == 211 else torch.full((2, 4), 900.0 if step == 137 else 1.0))
    steps = steps_of(calls)
    assert (len(steps), calls.components[0].count) == (50, 400)
    assert {0, 137, 211, 399} <= set(steps)
    assert max(after - before for before, after in itertools.pairwise(steps)) <= 16


def test_what_does_not_fit_is_no_pass(monkeypatch):
    monkeypatch.setattr(watching, "MOST_BYTES", 200)
    small, large = linear(), linear()
    with watch() as calls:
        for _ in range(20):
            small(torch.ones(2, 4))
        large(torch.ones(100, 4))
    assert sum(call.size for component in calls.components for call in component.calls) <= 200
    found = compare(calls)
    assert [(row.module, row.verdict) for row in found.results] == [
        ("small", "pass"),
        ("large", "inconclusive"),
    ]
    assert numerics.lint(calls).verdict == "inconclusive"


def test_a_module_that_the_program_changes_is_judged_in_each_state():
    model = linear()
    with watch() as calls:
        model(torch.randn(2, 4))
        model.bfloat16()(torch.randn(2, 4).bfloat16())
    found = compare(calls)
    rows = [(row.module, row.dtype, row.verdict) for row in found.results]
    assert rows == [("model", "float32", "pass"), ("model#2", "bfloat16", "pass")]
    assert any(
        text.startswith("model#2: the program holds its weights in bfloat16") for text in found.warnings
    )


def test_calls_on_weights_that_are_gone_are_unchecked():
    model = linear()
    with watch() as calls:
        for _ in range(3):
            model(torch.randn(2, 4)).sum().backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
    found = compare(calls)
    assert (found.verdict, claims_of(found)) == ("inconclusive", ["weights:model"])
    waived = compare(calls, waive="weights:model")
    assert (waived.verdict, waived.warnings) == ("pass", ())


def test_a_models_own_arithmetic_outside_any_call_is_unchecked():
    class Scorer(Codec):
        def forward(self, x):
            return self.encoder(x).pow(2)

        def score(self, x):
            return self.encoder(x) @ self.encoder.weight.T

    model = Scorer().eval()
    with watch() as calls, torch.no_grad():
        model.forward(torch.randn(2, 4)), model.score(torch.randn(2, 4))
    assert claims_of(compare(calls)) == ["outside:Scorer.forward", "outside:Scorer.score"]
    assert compare(calls, modules="model.encoder").verdict == "pass"


def test_the_programs_autocast_is_judged():
    model = linear()
    with watch() as calls, torch.autocast("cpu", torch.bfloat16):
        model(model(torch.randn(8, 4)))
    (result,) = compare(calls).results
    assert (result.verdict, result.dtype, len(result.samples)) == ("pass", "bfloat16", 2)


def test_a_compiled_function_hides_no_call_and_is_not_passed():
    model = linear()
    with watch() as calls:
        torch.compile(lambda x: model(x) + 1, backend="eager")(torch.randn(2, 4))
    assert claims_of(compare(calls)) == ["compile:model"]


def test_a_compiled_module_is_judged_with_its_compile():
    def doubling(graph, inputs):
        return lambda *args: [2 * output for output in graph(*args)]

    model = torch.compile(Codec().decoder, backend=doubling)
    with watch() as calls:
        model(torch.randn(2, 4))
    (result,) = compare(calls).results
    assert (result.module, result.backend, result.verdict) == ("model", "torch.compile", "fail")


def test_bad_requests_say_what_to_do():
    first, second, x = linear(), linear(), torch.randn(2, 4)
    with watch() as nothing:
        x + 1
    with watch() as calls:
        second(first(x))
        with pytest.raises(NumericsError, match="after the `with` block"):
            compare(calls)
    for target, options, message in [
        (nothing, {}, "called no nn.Module"),
        (calls, {"modules": "frist"}, 'Did you mean "first"'),
        (calls, {"candidate": first}, "Choose among first, second with --module"),
        (calls, {"samples": [(x,)]}, "takes no samples"),
        (calls, {"args": (x,)}, "no arguments"),
        (first, {"args": (x,), "modules": "first"}, "Leave out --module"),
    ]:
        with pytest.raises(NumericsError, match=message):
            compare(target, **options)


def test_a_write_through_data_is_seen():
    model = linear()
    with watch() as calls:
        model(torch.ones(2, 4))
        model.weight.data *= 0.5
    assert list(calls.components[0].gaps) == ["weights"]


def test_the_call_with_the_largest_values_inside_is_kept():
    model = nn.Sequential(nn.Linear(2, 1, bias=False), nn.Hardtanh()).eval()
    model[0].weight.data = torch.tensor([[6e4, 1.0]])
    with watch() as calls:
        for step in range(200):
            model(torch.tensor([[2.0 if step == 137 else 0.1, 3.0]]))
    assert 137 in steps_of(calls)
    assert 136 not in steps_of(calls)


def test_a_model_that_a_thread_calls_is_named_for_its_variable():
    model = linear()
    with watch() as calls:
        thread = threading.Thread(target=lambda given: given(torch.ones(2, 4)), args=(model,))
        thread.start()
        thread.join()
    assert [(one.name, one.scope) for one in calls.components] == [("model", "")]
