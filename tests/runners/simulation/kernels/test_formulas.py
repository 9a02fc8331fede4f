from functools import partial

import pytest
import torch
import torch.nn.functional as F

from numerics import simulate

FUNCTIONS = {
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu-tanh": partial(F.gelu, approximate="tanh"),
    "softplus": partial(F.softplus, beta=2, threshold=30),
    "elu": partial(F.elu, alpha=0.5),
    "selu": F.selu,
    "mish": F.mish,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_formula_is_its_function_and_has_float32s_limits(name):
    function, x = FUNCTIONS[name], torch.linspace(-12, 12, 999)
    far = torch.tensor([-200.0, 0.0, 20.0, 200.0])
    with simulate("pytorch-cuda"):
        got, limits = function(x), function(far)
    torch.testing.assert_close(got.double(), function(x.double()), rtol=1e-6, atol=1e-6)
    assert limits[[0, 2, 3]].tolist() == function(far)[[0, 2, 3]].tolist()


def test_the_steps_overflow_and_cancel_in_float32():
    with simulate("pytorch-cuda"):
        assert F.silu(torch.tensor(-100.0)) == 0
        assert torch.tensor(-100.0).sigmoid() == 0
        assert F.gelu(torch.tensor(-6.0)) == 0
        assert torch.tensor([-100, -200.0]).exp().tolist() == torch.tensor([3.7835e-44, 0]).tolist()
        assert torch.tensor([100, torch.inf]).exp().isposinf().all()
        assert torch.zeros(1).log().isneginf()
