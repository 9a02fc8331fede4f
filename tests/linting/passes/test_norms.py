import pytest
import torch
from torch import nn
from torch.export import Dim

import numerics
from numerics.linting.passes.norms import decompose_norms
from tests.linting.passes.programs import dtypes


class Norms(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.group = nn.LayerNorm((4, 5)), nn.GroupNorm(3, 6)
        self.bare = nn.LayerNorm(6, elementwise_affine=False)
        for each in self.parameters():
            nn.init.normal_(each)

    def forward(self, x):
        turned = self.bare(x.permute(0, 2, 3, 1)).view(x.shape[0], -1)
        return self.layer(x), self.group(x), self.group(x[:, :, 0, 0]), turned


@pytest.mark.parametrize(("dtype", "lowered"), [("float16", False), ("bfloat16", True), ("float64", False)])
def test_norms_become_var_mean(dtype, lowered):
    seen = []

    def rewrite(program):
        seen.append(decompose_norms(program.run_decompositions() if lowered else program))
        return seen[0]

    x = 300 * torch.randn(2, 6, 4, 5)
    result = numerics.verify_pass(Norms(), (x,), rewrite, dtype=dtype, dynamic_shapes=({0: Dim.DYNAMIC},))
    assert result, result.reason
    assert dtypes(seen[0], "var_mean") == ["float64" if dtype == "float64" else "float32"] * 4
    assert "_norm.default" not in seen[0].graph_module.code
