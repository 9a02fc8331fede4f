import pytest
import torch

from numerics import NumericsError, compare
from numerics.runners.backends import base
from tests import doubles
from tests.doubles import named


@pytest.mark.parametrize(
    ("backend", "extra"),
    [
        ("onnxruntime", "onnx"),
        ("openvino", "cpu-backends"),
        ("mlir", "cpu-backends"),
        ("tensorrt",) * 2,
        ("tensorrt-rtx",) * 2,
    ],
)
def test_a_missing_backend_names_its_extra(monkeypatch, backend, extra):
    monkeypatch.setattr(base, "is_importable", lambda module: False)
    (result,) = compare(torch.exp, torch.ones(3), backends=backend).results
    assert (result.verdict, result.stage) == ("inconclusive", "load")
    assert f'pip install "torch-numerics[{extra}]"' in result.reason


@pytest.mark.parametrize(
    ("backend", "word"),
    [
        ("dynamo:inductr", '"inductor"'),
        (named(doubles.honest) + "y", '"honest"'),
        ("absent.py:fn", "no file"),
    ],
)
def test_a_misnamed_backend_is_bad_input(backend, word):
    with pytest.raises(NumericsError, match=word):
        compare(torch.exp, torch.ones(3), backends=backend)
