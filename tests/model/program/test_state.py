import torch

from examples.models import encoder
from tests.comparison.models import result


def test_the_callers_modes_and_flags_are_left_alone_and_only_autocast_matters(torch_flags):
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    with torch.inference_mode():
        assert result(*encoder()).relative_l2 < 1e-6
        with torch.autocast("cpu"):
            assert result(*encoder()).dtype == "bfloat16"
            assert torch.is_autocast_enabled("cpu")
        assert torch.is_inference_mode_enabled()
    assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.get_default_dtype() == torch.float32
