import torch

from numerics import compare


def test_falling_back_to_eager_is_no_pass(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    assert compare(torch.exp, torch.ones(3), backends="dynamo:aot_eager").verdict == "inconclusive"
