import torch
from torch.export import Dim

import numerics
from numerics.linting.passes.accumulation import set_accumulation
from tests.linting.passes.programs import dtypes, exported, nodes


def test_accumulation_goes_up_to_the_policys_dtype(policy_file):
    def function(x):
        with torch.no_grad():
            mean = x.mean(0)
        return (
            x.sum(1).sum(),
            *torch.var_mean(x),
            mean,
            x.float().cumsum(0, dtype=torch.half),
            x @ x,
            sum(x.unbind(0)),
        )

    x = torch.randn(20, 20).half()
    before = exported(function, x)
    after = set_accumulation(before)
    assert {each for name in ("sum", "var_mean", "mean", "cumsum") for each in dtypes(after, name)} == {
        "float32"
    }
    assert dtypes(after, "add")[1:] == ["float32"] * 19
    assert dtypes(after, "matmul") == ["float16"]
    assert dtypes(before, "sum") == ["float16"] * 2
    torch.testing.assert_close(after.module()(x), function(x), atol=0.03, rtol=0.01)
    for policy, dtype in ("default", "float16"), ("strict", "float32"):
        assert dtypes(set_accumulation(before, policy, backend="tensorrt"), "matmul") == [dtype]
    policy = policy_file(
        '[[rule]]\nop = "sum"\naccumulate = "half"\n[[rule]]\nop = "mean"\naccumulate = "double"'
    )
    after = set_accumulation(before, policy)
    assert (dtypes(after, "sum"), dtypes(after, "mean")) == (["float16"] * 2, ["float64"])


def test_accumulation_comes_down_unless_float64_is_meant(policy_file):
    def function(x):
        return x.double().var(1).half(), x.mean(dtype=torch.float64).half(), x.double().sum()

    before = exported(function, torch.randn(4, 64).half())
    after = set_accumulation(before)
    assert [dtypes(after, name) for name in ("var", "sum")] == [["float32"], ["float64"]]
    assert nodes(after, "mean")[0].meta["val"].dtype == torch.float32
    accepted = policy_file(
        '[[lint.suppress]]\nrule = "f64-upcast"\nfile = "passes/programs.py"\nreason = "Meant."'
    )
    assert dtypes(set_accumulation(before, accepted), "var") == ["float64"]


def test_variance_is_spelled_out_for_mlir():
    def function(x):
        pairs = *torch.var_mean(x, (0, -1), keepdim=True), *torch.std_mean(x, 0, unbiased=False)
        return x.var(), x.std(1, correction=3), *pairs

    def rewrite(program):
        program = set_accumulation(program, backend="mlir")
        assert [name for name in ("var", "std", "var_mean", "std_mean") if nodes(program, name)] == []
        return program

    x = 50 + torch.randn(4, 9, 5)
    result = numerics.verify_pass(function, (x,), rewrite, dtype="half", dynamic_shapes=({0: Dim.DYNAMIC},))
    assert result, result.reason
