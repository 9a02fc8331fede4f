import torch
import torch.nn.functional as F
from torch import nn

from examples.models import encoder
from numerics import compare
from tests.comparison.models import result
from tests.doubles import cube, honest, miscompiling, named


def test_per_op_blames_only_the_wrong_op():
    backend = miscompiling("aten.gelu", lambda _, x: F.gelu(x, approximate="tanh"), "blocks.1.mlp.1")
    found = result(*encoder(), backends=backend, per_op=True)
    (wrong,) = [op for op in found.ops if op.verdict != "pass"]
    assert (wrong.op, wrong.module) == ("aten.gelu.default", "blocks.1.mlp.1")
    assert wrong.file.endswith("models.py")


def test_an_override_loosens_and_tightens(policy_file):
    backend, x = miscompiling("aten.exp", lambda y, *_: y * 1.0001), torch.randn(100)
    assert result(torch.exp, x, backends=backend).verdict == "fail"
    assert (
        result(
            torch.exp, x, backends=backend, policy=policy_file('[[rule]]\nop = "exp"\nrtol = 2e-4')
        ).verdict
        == "pass"
    )
    nudged = miscompiling("aten.exp", lambda y, *_: torch.nextafter(y, y * 2))
    assert result(torch.exp, x, backends=nudged).verdict == "pass"
    assert (
        result(torch.exp, x, backends=nudged, policy=policy_file('[[rule]]\nop = "exp"\nulp = 0.6')).verdict
        == "fail"
    )


def test_tf32_fails_by_default_and_passes_when_allowed():
    def cut(x):
        return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)

    backend = miscompiling("aten.linear", lambda _, x, w, b=None: F.linear(cut(x), cut(w), b))
    assert result(*encoder(), backends=backend).verdict == "fail"
    assert result(*encoder(), backends=backend, policy="relaxed", per_op=True).verdict == "pass"


def test_an_unclassified_op_is_reported_until_a_policy_classes_it(policy_file):
    comparison = compare(cube, torch.randn(100), backends=["cpu", named(honest)], per_op=True)
    assert comparison.unclassified == ("doubles.cube.default",)
    assert [each.verdict for each in comparison.results] == ["inconclusive"] * 2
    policy = policy_file('[[rule]]\nop = "doubles.cube"\ntreat_as = "pointwise"')
    comparison = compare(cube, torch.randn(100), backends=["cpu", named(honest)], per_op=True, policy=policy)
    assert (comparison.verdict, comparison.warnings) == ("pass", ())


def test_half_instance_norm_passes_per_op():
    assert (
        result(nn.InstanceNorm2d(4).eval(), torch.randn(1, 4, 8, 8) + 0.5, dtype="half", per_op=True).verdict
        == "pass"
    )
