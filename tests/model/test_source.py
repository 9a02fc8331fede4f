from examples.models import outlier
from tests.comparison.models import result


def test_apply_rules_rewrite_and_are_listed(policy_file):
    model, args = outlier()
    assert result(model, args, dtype="float16").verdict == "fail"
    for selector in ('module = "norm"', 'module = "norm"\nop = ["pow", "mean", "add", "rsqrt"]'):
        policy = policy_file(f'[[rule]]\nrole = "apply"\n{selector}\ncompute = "float32"')
        found = result(model, args, dtype="float16", policy=policy)
        assert found.verdict == "pass"
        assert "compute in float32" in found.applied[0]
