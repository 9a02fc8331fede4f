import pytest
import torch
from torch import nn

import numerics
from numerics.linting.passes.accumulation import set_accumulation
from numerics.linting.passes.zero_dim import resolve_zero_dim
from tests.linting.passes.programs import exported, size


def test_passes_take_graph_modules_and_refuse_other_things():
    x = torch.randn(3, 8)
    module = exported(lambda x: x.double().sum().float() * (size(x) * 2).item(), x).module()
    code = module.code
    after = resolve_zero_dim(set_accumulation(module))
    assert module.code == code
    assert "float64" not in after.code
    assert "item" not in after.code
    torch.testing.assert_close(after(x), module(x))
    with pytest.raises(numerics.NumericsError, match="export"):
        set_accumulation(nn.ReLU())
