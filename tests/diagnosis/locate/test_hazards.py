import torch

import numerics


def embedded(x, t):
    angle = t.to(x.dtype).float()[:, None] * torch.exp(torch.arange(16, dtype=torch.float32) * -0.5)
    return x + angle.sin().to(x.dtype)


def test_a_cast_that_rounds_a_timestep_is_the_culprit():
    x, t = torch.randn(4, 16), torch.tensor([937, 833, 750, 611])
    found = numerics.diagnose(embedded, (x, t), dtype="bfloat16")
    (culprit,) = found.culprits
    assert (culprit.op, culprit.cause, culprit.confirmed) == ("aten.to.dtype", "not_representable", True)
    assert culprit.line == embedded.__code__.co_firstlineno + 1
    assert "750 to 752" in culprit.evidence
    assert found.fix.verified
    assert numerics.compare(embedded, (x, t // 4), dtype="bfloat16")
