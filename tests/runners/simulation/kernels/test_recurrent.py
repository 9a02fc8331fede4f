import pytest
import torch

from numerics import compare, measure, simulate
from numerics._support.tensors import tensors_in


def step(dtype, used=slice(None), **options):
    torch.manual_seed(0)
    lstm, x = torch.nn.LSTM(6, 8, **options).to(dtype), torch.randn(5, 5, 6).to(dtype)
    state = torch.randn(2, lstm.num_layers * (1 + lstm.bidirectional), 5, 8).to(dtype)
    outputs = tensors_in(lstm(x.requires_grad_(), tuple(state.requires_grad_())))
    loss = sum((each * torch.randn(each.shape)).sum() for each in outputs[used])
    return *(each.detach() for each in outputs), *torch.autograd.grad(loss, [x, state, *lstm.parameters()])


def errors(dtype=torch.float32, **options):
    with simulate("pytorch-cuda") as simulation:
        found = step(dtype, **options)
    assert simulation.unmodelled == []
    return [measure(*pair).relative_l2 for pair in zip(found, step(torch.float64, **options), strict=True)]


@pytest.mark.parametrize(
    "options",
    [{}, {"bias": False, "used": slice(2, 3)}, {"num_layers": 2, "bidirectional": True, "batch_first": True}],
)
def test_an_lstm_and_its_gradients_use_tf32_unless_it_is_off(options, torch_flags):
    assert all(1e-5 < each < 2e-3 for each in errors(**options))
    torch_flags.cudnn.allow_tf32 = False
    assert max(errors(**options)) < 1e-6


def test_a_bfloat16_lstm():
    assert all(1e-4 < each < 2e-2 for each in errors(torch.bfloat16))


def test_as_a_backend_it_follows_the_policy(policy_file):
    model, args = torch.nn.LSTM(6, 8).eval(), (torch.randn(5, 2, 6),)
    allowing = policy_file('[[rule]]\nclass = "convolution"\ntf32 = true')
    plain, cut = (
        compare(model, args, backends=["sim:pytorch-cuda"], policy=each).results[0]
        for each in ("default", allowing)
    )
    assert plain.verdict == "pass"
    assert plain.relative_l2 < 1e-6 < cut.relative_l2
