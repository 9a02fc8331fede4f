import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.comparison.models import result


@pytest.mark.parametrize(
    ("model", "verdict"),
    [
        (nn.Dropout(0.5), "inconclusive"),
        (lambda x: x + torch.randn_like(x), "inconclusive"),
        (lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), "inconclusive"),
        (nn.Dropout(0.5).eval(), "pass"),
        (nn.Dropout(0.0), "pass"),
    ],
)
def test_only_active_random_ops_are_inconclusive(model, verdict):
    assert result(model, torch.randn(1, 2, 4, 4)).verdict == verdict
