"""Gradients, from the backward of each backend and candidate."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import numerics
from benchmarks import training

SIM = "sim:pytorch-cuda"


def small():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)), (torch.randn(6, 8),)


def steeper(x, factor):
    """The value of `x`, with a gradient that is `factor` times too large."""
    return x.detach() + factor * (x - x.detach())


def steep_tanh(factor):
    def backend(graph, examples):
        for node in graph.graph.nodes:
            if node.op == "call_function" and "tanh" in str(node.target):
                node.target = lambda x: steeper(x.tanh(), factor)
        graph.recompile()
        return graph.forward

    return backend


def verdicts(found):
    return {each.name.removeprefix("gradient of "): each.verdict for each in found.results[0].outputs}


def failed(found):
    return {name for name, verdict in verdicts(found).items() if verdict != "pass"}


def test_each_parameter_and_floating_input_is_judged_and_the_model_is_left_alone():
    model, args = small()
    model[0].bias.requires_grad_(False)
    found = numerics.compare(model, args, backends=["cpu", SIM], gradients=True)
    assert (found.verdict, found.warnings) == ("pass", ())
    names = ["output", "input input", "parameter 0.weight", "parameter 2.weight", "parameter 2.bias"]
    assert list(verdicts(found)) == names
    assert [each.grad for each in (*model.parameters(), *args)] == [None] * 5
    assert not model[0].bias.requires_grad


@pytest.mark.parametrize(("factor", "wrong"), [(3, True), (1.0001, True), (1, False)])
def test_a_compiler_whose_backward_alone_is_wrong_fails(factor, wrong):
    found = numerics.compare(*small(), backends=steep_tanh(factor), gradients=True)
    assert failed(found) == ({"input input", "parameter 0.weight", "parameter 0.bias"} if wrong else set())


@pytest.mark.parametrize("given", [{}, {"dtype": "bfloat16"}, {"autocast": "bfloat16"}])
def test_a_candidates_own_backward_is_judged(given):
    def build(factor):
        def built(model, args):
            dtype = getattr(torch, given.get("dtype", "float32"))
            model.to(dtype)
            return lambda x: steeper(model(x.to(dtype)), factor)

        return built

    model, args = small()
    assert numerics.compare(model, args, build=build(1), gradients=True, **given).verdict == "pass"
    found = numerics.compare(model, args, build=build(1.08), gradients=True, **given)
    assert failed(found) == set(verdicts(found)) - {"output"}


def test_a_built_copy_has_its_parameters_found_inside_a_wrapper():
    model, args = small()
    twin = copy.deepcopy(model)
    twin[0].bias.grad = earlier = torch.ones(16)
    assert numerics.compare(model, args, candidate=nn.Sequential(twin), gradients=True).verdict == "pass"
    twin[2].bias.register_hook(torch.neg)
    found = numerics.compare(model, args, candidate=lambda x: twin(x), gradients=True)
    assert failed(found) == {"parameter 2.bias"}
    assert (twin[0].bias.grad is earlier, earlier.sum(), twin[0].weight.grad) == (True, 16, None)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_gives_the_gradients_of_the_plain_model(reentrant):
    model, args = small()

    def saving(x):
        return model[2](checkpoint(model[:2], x, use_reentrant=reentrant))

    found = numerics.compare(saving, args, gradients=True)
    assert (found.verdict, len(verdicts(found)), found.warnings) == ("pass", 6, ())
    assert numerics.compare(model, args, candidate=saving, gradients=True).verdict == "pass"


def test_a_forward_may_take_gradients_itself():
    model, args = small()

    def penalised(x):
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().mean()

    assert numerics.compare(penalised, args, gradients=True).verdict == "pass"


def test_a_gradient_that_is_cut_off_fails():
    def build(model, args):
        return lambda x: model[2](model[:2](x).detach())

    assert "parameter 0.weight" in failed(numerics.compare(*small(), build=build, gradients=True))


def test_a_parameter_that_a_candidate_freezes_fails():
    def build(model, args):
        model[2].weight.requires_grad_(False)
        return model

    assert failed(numerics.compare(*small(), build=build, gradients=True)) == {"parameter 2.weight"}


def test_what_has_no_backward_is_inconclusive():
    def detaching(graph, examples):
        return lambda *inputs: [each.detach() for each in graph(*inputs)]

    backends = ["onnxruntime", "sim:tensorrt", detaching]
    found = numerics.compare(
        *small(), backends=backends, build=lambda own, _: torch.no_grad()(own), gradients=True
    )
    assert [each.verdict for each in found.results] == ["inconclusive"] * 4
    assert all("no backward" in each.reason for each in found.results)


def test_an_unchecked_backward_gets_a_warning():
    model, (x,) = small()
    assert "backward was not checked" in numerics.compare(model, x).warnings[0]
    assert numerics.compare(model.eval(), x).warnings == ()
    assert "an input requires grad" in numerics.compare(model, x.requires_grad_()).warnings[0]


def test_a_custom_backward_stays_in_the_truth_and_is_judged_as_a_candidate():
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(context, gradient):
            return gradient * context.saved_tensors[0].sin()

    x = torch.randn(8)
    (own,) = numerics.compare(lambda x: Sine.apply(x), x, gradients=True).results
    assert (own.verdict, "SineBackward" in own.reason) == ("inconclusive", True)
    assert numerics.compare(torch.sin, x, candidate=Sine.apply, gradients=True).verdict == "fail"


def test_an_input_without_a_derivative_is_named():
    args = torch.randn(6, 4), torch.randint(4, (6,)), torch.rand(4)
    found = numerics.compare(lambda x, y, weight: F.cross_entropy(x, y, weight), args, gradients=True)
    assert (found.verdict, list(verdicts(found))) == ("pass", ["output", "input x"])
    assert "no derivative for the input weight" in found.warnings[0]


def test_a_model_without_gradients_is_refused():
    with pytest.raises(numerics.NumericsError, match="no result of the model has a gradient"):
        numerics.compare(lambda x: x.argmax(), torch.randn(8), gradients=True)


def test_batch_norm_trains_over_several_calls():
    """The first bias has a true gradient of zero, so all that a backend gives for it is rounding."""
    model, samples = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), [(torch.randn(16, 8),) for _ in "ab"]
    found = numerics.compare(model, samples=samples, gradients=True)
    assert (found.verdict, verdicts(found)["buffer 1.running_var"]) == ("pass", "pass")
    assert found.results[0].relative_l2 < 1e-5

    def build(own, args):
        own[0].bias.register_hook(lambda gradient: gradient + 1e-3)
        return own

    assert failed(numerics.compare(model, samples[0], build=build, gradients=True)) == {"parameter 0.bias"}


@pytest.mark.parametrize("factor", [1, 1.5])
def test_a_gradient_that_flips_turn_must_keep_its_norm(factor):
    """The offset makes bfloat16 change many signs."""
    weight, x = torch.randn(64, 64).bfloat16().float(), 100 + torch.randn(256, 64)
    weight[32:] = -weight[:32]

    def model(x):
        return (x @ weight).abs()

    found = numerics.compare(
        model, x, candidate=lambda x: model(steeper(x, factor)), autocast="bfloat16", gradients=True
    )
    gradient = found.results[0].outputs[1]
    assert gradient.measurement.relative_l2 > 0.3
    assert (gradient.conformant, "norm" in (gradient.reason or "")) == (factor == 1, factor != 1)


class OffByAChannel(nn.BatchNorm2d):
    """Its scale is off by this many roundoffs in each channel, as after a long sum for the variance."""

    def forward(self, x):
        signs = torch.arange(x.shape[1]).remainder(2)[:, None, None] * 2 - 1
        return super().forward(x) * (1 + self.off * 2.0**-24 * signs)


@pytest.mark.parametrize(("off", "verdict"), [(6, "pass"), (200, "fail")])
def test_an_error_that_a_channel_shares_does_not_average_out_of_the_next_running_mean(off, verdict):
    def build(own, args):
        own[0].__class__, own[0].off = OffByAChannel, off
        return own

    model = nn.Sequential(nn.BatchNorm2d(2), nn.ReLU(), nn.Conv2d(2, 2, 1, bias=False), nn.BatchNorm2d(2))
    model[2].weight.data = torch.tensor([[1.0, -1.0], [1.0, 1.0]])[..., None, None]
    found = numerics.compare(model, torch.randn(4, 2, 64, 64), build=build)
    assert verdicts(found)["buffer 3.running_mean"] == verdict


@pytest.mark.parametrize("autocast", [None, "bfloat16"])
@pytest.mark.parametrize(
    "make", [lambda: training.gpt(32, 16, 1, 8), lambda: training.resnet((4, 8), 16)], ids=["gpt", "resnet"]
)
def test_a_training_step_passes_and_a_doubled_gradient_does_not(make, autocast):
    model, args = make()
    found = numerics.compare(
        model, args, backends="cpu", build=training.doubled, autocast=autocast, gradients=True
    )
    sound, doubled = found.results
    assert doubled.verdict == "fail"
    # In bfloat16 a sound run misses some of the ResNet's gradients by more than the gate.
    is_too_noisy = autocast and isinstance(model, training.ResNet)
    assert sound.verdict == ("inconclusive" if is_too_noisy else "pass")
