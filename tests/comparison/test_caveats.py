import pytest
import torch
from torch import nn

import numerics
from numerics.reporting.diagnosis import diagnosis_lines
from numerics.reporting.text import as_plain

KEPT = {
    "narrow casts": lambda x: x.half().float() * 2,
    "fake quantisation (aten.fake": lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127),
    "fake quantisation (aten.round": lambda x: (x * 10).round().clamp(-128, 127) / 10,
}


@pytest.mark.parametrize("kind", KEPT)
def test_rounding_that_stays_in_the_truth_is_named(kind):
    (warning,) = numerics.compare(KEPT[kind], torch.randn(4, 8)).warnings
    assert kind in warning
    assert "test_caveats.py:" in warning
    assert "--candidate" in warning


def test_a_cast_that_follows_the_models_dtype_is_not_named():
    assert not numerics.compare(lambda x: x.float().round().to(x.dtype), torch.ones(4), dtype="half").warnings


def test_modules_that_a_pretrained_model_keeps_wide_are_named():
    model = nn.Linear(8, 8).eval()
    model._keep_in_fp32_modules, model.name_or_path = ["wo"], "org/t5"
    (warning,) = numerics.compare(model, torch.randn(4, 8), dtype="float16").warnings
    assert "wo stay in float32" in warning
    assert "--candidate hf:org/t5" in warning
    assert not numerics.compare(model, torch.randn(4, 8), dtype="bfloat16").warnings


def test_a_wrapper_around_modules_in_eval_mode_is_not_in_training():
    def warnings(*layers):
        return numerics.compare(nn.Sequential(nn.Linear(4, 4).eval(), *layers), torch.randn(3, 4)).warnings

    assert warnings(nn.ReLU()) == ()
    assert "training mode" in warnings(nn.BatchNorm1d(4))[0]


def test_a_wrong_length_has_no_cosine():
    found = numerics.diagnose(torch.tanh, torch.randn(4), candidate=lambda x: x[1:].tanh())
    text = as_plain(diagnosis_lines(found, []))
    assert "wrong shape" in text
    assert "nan" not in text
