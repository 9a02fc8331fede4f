import copy
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn

import numerics
from numerics import compare
from tests.comparison.models import result
from tests.doubles import changing_outputs


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("total", torch.zeros(4), persistent=False)
        self.lock = threading.Lock()

    def forward(self, x):
        x[:, 0].mul_(2)
        self.total += x.sum(0)
        return self.norm(x).relu_()


def test_mutations_are_judged_and_the_caller_is_left_alone():
    model, x = Stateful(), torch.randn(8, 4, requires_grad=False)
    before = (
        copy.deepcopy((model.state_dict(), x)),
        torch.get_rng_state(),
        random.getstate(),
        np.random.get_state()[1],
    )
    comparison = compare(model, (x,), dtype="float16", per_op=True)
    assert comparison.verdict == "pass"
    assert "training mode" in comparison.warnings[0]
    assert {"buffer total", "buffer norm.running_var", "input x"} <= {
        each.name for each in comparison.results[0].outputs
    }
    torch.testing.assert_close((model.state_dict(), x), before[0], rtol=0, atol=0)
    assert not model.total.any()
    assert model.training
    assert model.norm.weight.requires_grad
    assert torch.equal(torch.get_rng_state(), before[1])
    assert random.getstate() == before[2]
    assert (np.random.get_state()[1] == before[3]).all()
    stale = changing_outputs(lambda out: [*out[:-1], out[-1] * 0])
    assert result(model, (x,), backends=stale).verdict == "fail"


def test_a_function_is_cast_with_the_modules_that_it_uses():
    layer, shift = nn.Linear(8, 8), torch.randn(8)
    found = result(lambda x: layer(x) + shift, torch.randn(4, 8), dtype="half", per_op=True)
    assert found.verdict == "pass"
    assert [(op.module, op.dtype) for op in found.ops] == [("layer", "float16"), ("", "float16")]
    assert layer.weight.dtype == shift.dtype == torch.float32


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_script_module_with_parts_is_copied():
    model = torch.jit.script(nn.Sequential(nn.Linear(2, 2)))
    assert numerics.compare(model, torch.randn(2), gradients=True).verdict == "pass"
