import torch

from tests.comparison.models import result
from tests.doubles import miscompiling


def test_truncation_fails_though_it_errs_by_under_a_step(policy_file):
    def cut(_, x, y):
        return ((x.float() @ y.float()).view(torch.int32) & ~0xFFFF).view(torch.float32).bfloat16()

    args, backend = torch.randn(2, 32, 32).bfloat16().unbind(), miscompiling("aten.mm", cut)
    assert "truncated" in result(torch.mm, args, backends=backend).reason
    inside = result(lambda x, y: x.mm(y).sin(), args, backends=backend, per_op=True)
    assert [op.verdict for op in inside.ops] == ["fail", "pass"]
    allowed = policy_file('[[rule]]\nop = "mm"\nulp = 1.5\natol = 1e-5')
    assert result(torch.mm, args, backends=backend, policy=allowed).verdict == "pass"
    elsewhere = policy_file('[[rule]]\nop = "sin"\nulp = 1.5')
    assert "truncated" in result(torch.mm, args, backends=backend, policy=elsewhere).reason
