"""The four passes, and `lint --fix`."""

import functools
import io
import operator
import random

import pytest
import torch
from torch import nn
from torch.export import Dim

import numerics
from numerics.passes import decompose_norms, fixing, integer_arange, resolve_zero_dim, set_accumulation
from numerics.passes.rewrites import Rewrite, aten
from numerics.program.capture import Call
from numerics.reporting.fixing import fix_lines
from numerics.reporting.text import as_plain


class Of(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("count", torch.tensor(3))

    def forward(self, input):
        return self.function(input)


def exported(function, x, dynamic=False):
    return torch.export.export(Of(function), (x,), dynamic_shapes=({0: Dim.DYNAMIC},) if dynamic else None)


def reloaded(program):
    content = io.BytesIO()
    torch.export.save(program, content)
    content.seek(0)
    return torch.export.load(content)


def nodes(program, name):
    graphs = (each.graph for each in program.graph_module.modules())
    return [node for graph in graphs for node in graph.nodes if str(node.target).startswith(f"aten.{name}.")]


def dtypes(program, name):
    return [str(node.args[0].meta["val"].dtype).removeprefix("torch.") for node in nodes(program, name)]


def size(x):
    return torch.scalar_tensor(x.shape[0], dtype=torch.int64)


def chain(rng, depth):
    """A random function of a tensor that gives a 0-D integer tensor."""
    number = rng.choice([-7, -3, -2, -1, 1, 2, 5])
    if depth == 0:
        return rng.choice([size, size, lambda x: torch.tensor(number), lambda x: torch.full((), x.shape[0])])
    first, second = chain(rng, depth - 1), chain(rng, rng.randrange(depth))
    op = rng.choice([operator.add, operator.sub, operator.mul])
    return rng.choice(
        [
            lambda x: op(first(x), second(x)),
            lambda x: op(number, first(x)),
            lambda x: op(first(x), x.shape[0]),
            lambda x: first(x) // number,
            lambda x: first(x) // (second(x) * 2 + 1),
            lambda x: torch.div(first(x), -3, rounding_mode="floor"),
            lambda x: torch.sub(first(x), second(x), alpha=number),
        ]
    )


@pytest.mark.parametrize("seed", range(6))
def test_chains_resolve_to_the_same_ints_at_every_size(seed):
    rng = random.Random(seed)
    chains = [chain(rng, rng.randint(1, 3)) for _ in range(5)]

    def function(x):
        return [x + (each(x) - size(x)).item() for each in chains]

    before = exported(function, torch.zeros(4), dynamic=True)
    after = resolve_zero_dim(before.run_decompositions() if seed == 0 else before)
    assert nodes(before, "item")
    assert [
        node for name in ("item", "_local_scalar_dense", "scalar_tensor") for node in nodes(after, name)
    ] == []
    module = reloaded(after).module()
    for length in (2, 3, 7, 30):
        torch.testing.assert_close(module(torch.zeros(length)), function(torch.zeros(length)), rtol=0, atol=0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_resolved_size_reaches_later_shapes(dynamic):
    def function(x):
        count = (size(x) * 2).item()
        half = (torch.tensor(x.shape)[0] // 2).item()
        return x.reshape(count, 3).softmax(1), torch.arange(count), x[:half], count

    after = reloaded(resolve_zero_dim(exported(function, torch.randn(4, 6), dynamic)))
    assert not nodes(after, "item")
    x = torch.randn(9 if dynamic else 4, 6)
    torch.testing.assert_close(after.run_decompositions().module()(x), function(x))


def test_a_chain_of_constants_leaves_nothing_behind():
    before = exported(lambda x: x.reshape(int(torch.tensor(-7) // 2 * -1), -1), torch.ones(8))
    after = reloaded(resolve_zero_dim(before))
    assert [node.target for node in after.graph.nodes if node.op == "call_function"] == [aten.reshape.default]
    assert after.module()(torch.ones(8)).shape == (4, 2)


def written(x):
    count = size(x)
    count.view(1).add_(2)
    return count * 2


OTHER_CHAINS = {
    "data": lambda x: x.long().sum() * 2,
    "remainder": lambda x: (size(x) % 3) * 2,
    "trunc": lambda x: torch.div(size(x) - 9, 2, rounding_mode="trunc"),
    "float": lambda x: (size(x) * 1.5).long(),
    "wraps": lambda x: size(x).to(torch.uint8) * 100,
    "bool": lambda x: (size(x) > 2) + size(x),
    "written": written,
}


@pytest.mark.parametrize("dynamic", [False, True])
def test_other_chains_are_untouched(dynamic):
    model = Of(
        lambda x: [x * each(x).item() for each in (*OTHER_CHAINS.values(), lambda x: model.count * size(x))]
    )
    before = torch.export.export(
        model, (torch.ones(4),), dynamic_shapes=({0: Dim.DYNAMIC},) if dynamic else None
    )
    assert len(nodes(before, "item")) == len(OTHER_CHAINS) + 1
    assert resolve_zero_dim(before).graph_module.code == before.graph_module.code


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_range_keeps_every_bit_or_is_left(dtype):
    rng = random.Random(0)
    bounds = [
        (0.0, 5.0, 0.5),
        (3, -4, -0.25),
        (2.0, 2.0, 1.0),
        (0, 1, 0.1),
        (2**24 - 3, 2**24 + 9, 1),
        (0, 5000, 1),
    ]
    for _ in range(25):
        start, step = rng.choice([0, 1, -2.5, 0.3, 1000]), rng.choice([1, -3, 0.125, 0.1, -0.7, 1e-3])
        bounds.append((start, start + step * rng.uniform(0, 70), step))

    def function(x):
        return [torch.arange(*each, dtype=dtype) for each in bounds]

    after = integer_arange(exported(function, torch.ones(1)))
    torch.testing.assert_close(after.module()(torch.ones(1)), function(None), rtol=0, atol=0)
    kinds = [node.meta["val"].dtype for node in nodes(after, "arange")]
    assert kinds[:3] == [torch.int64] * 3
    assert dtype in kinds
    assert "float64" not in after.graph_module.code


def test_ranges_of_a_dynamic_length_and_in_float64():
    def function(x):
        n = x.shape[0]
        fixed = (
            (torch.arange(10).double() * 0.5 + 1).float(),
            torch.arange(0, 5, 0.5, dtype=torch.float64).half(),
        )
        left = (
            torch.arange(0, n, 0.1),
            torch.arange(n, dtype=torch.bfloat16),
            torch.arange(3, dtype=torch.float64),
        )
        return x + torch.arange(n, dtype=torch.float32), torch.arange(n, -1, -0.75), *fixed, *left

    after = reloaded(integer_arange(exported(function, torch.ones(4), dynamic=True)))
    assert [node.meta["val"].dtype == torch.int64 for node in nodes(after, "arange")].count(False) == 3
    for length in (2, 5, 700):
        x = torch.ones(length)
        torch.testing.assert_close(after.module()(x), function(x), rtol=0, atol=0)


class Norms(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.group = nn.LayerNorm((4, 5)), nn.GroupNorm(3, 6)
        self.bare = nn.LayerNorm(6, elementwise_affine=False)
        for each in self.parameters():
            nn.init.normal_(each)

    def forward(self, x):
        turned = self.bare(x.permute(0, 2, 3, 1)).view(x.shape[0], -1)
        return self.layer(x), self.group(x), self.group(x[:, :, 0, 0]), turned


@pytest.mark.parametrize(("dtype", "lowered"), [("float16", False), ("bfloat16", True), ("float64", False)])
def test_norms_become_var_mean(dtype, lowered):
    seen = []

    def rewrite(program):
        seen.append(decompose_norms(program.run_decompositions() if lowered else program))
        return seen[0]

    x = 300 * torch.randn(2, 6, 4, 5)
    result = numerics.verify_pass(Norms(), (x,), rewrite, dtype=dtype, dynamic_shapes=({0: Dim.DYNAMIC},))
    assert result, result.reason
    assert dtypes(seen[0], "var_mean") == ["float64" if dtype == "float64" else "float32"] * 4
    assert "_norm.default" not in seen[0].graph_module.code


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
    assert dtypes(set_accumulation(before, backend="tensorrt"), "matmul") == ["float32"]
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
        '[[lint.suppress]]\nrule = "f64-upcast"\nfile = "test_passes.py"\nreason = "Meant."'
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


def test_passes_take_graph_modules_and_refuse_other_things():
    x = torch.randn(3, 8)
    module = exported(lambda x: x.double().sum().float() * (size(x) * 2).item(), x).module()
    code = module.code
    after = resolve_zero_dim(set_accumulation(module))
    assert module.code == code
    assert "float64" not in after.code
    assert "item" not in after.code
    torch.testing.assert_close(after(x), module(x))
    with pytest.raises(numerics.NumericsError, match="export"):
        set_accumulation(nn.ReLU())


class Faulty(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, input, *, scale):
        self.calls += 1
        rows = (size(input) * 2).item()
        x = self.norm(input) + torch.arange(0.0, 4.0, 0.5, dtype=input.dtype)
        return {"mean": x.double().mean(0).to(x.dtype) * scale, "pairs": x.reshape(rows, 4)}


def test_fix_keeps_the_calling_convention_and_dynamic_shapes(cli, tmp_path):
    model, scale = Faulty().half().eval(), torch.tensor(2.0).half()
    shapes = {"input": {0: Dim("batch", max=64)}, "scale": None}
    program = torch.export.export(model, (torch.randn(4, 8).half(),), {"scale": scale}, dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "in.pt2")
    run = cli("lint", tmp_path / "in.pt2", "--fix", tmp_path / "out.pt2")
    assert {"f64-upcast", "zero-dim-arithmetic"} <= {each["rule"] for each in run.json["findings"]}
    assert {each["by"] for each in run.json["fix"]["kept"]} == set(fixing.PASSES)
    assert run.json["fix"]["rejected"] == run.json["fix"]["remaining"] == []
    assert cli("lint", tmp_path / "out.pt2").json["findings"] == []
    fixed, x = torch.export.load(tmp_path / "out.pt2"), torch.randn(33, 8).half()
    assert fixed.state_dict.keys() == model.state_dict().keys()
    module = fixed.module()
    torch.testing.assert_close(module(x, scale=scale), model(x, scale=scale), atol=4e-3, rtol=2e-3)
    assert module.calls == 1
    with pytest.raises(Exception, match="64"):
        module(torch.randn(65, 8).half(), scale=scale)


def fix(function, args, path):
    return fixing.fix_program(Call.checked(function, args), None, numerics.load_policy("default"), 0, path)


def test_fix_rejects_a_detour_that_is_needed(tmp_path):
    def function(x, y):
        return (x.double().pow(2).mean() - x.double().mean() ** 2).float(), y.double().sum().float()

    args = 100 + torch.randn(500), torch.randn(500)
    fixed = fix(function, args, tmp_path / "out.pt2")
    assert [each.op for each in fixed.kept] == ["aten.sum.default"]
    assert [(each.op, each.file, "relative L2" in each.reason) for each in fixed.rejected] == [
        ("aten.mean.default", __file__, True)
    ]
    assert torch.export.load(tmp_path / "out.pt2").module()(*args)[0] == function(*args)[0]


def test_fix_rejects_what_only_the_whole_model_shows(tmp_path, monkeypatch):
    def nudged(node, emit, new):
        return emit(aten.add.Tensor, emit(aten.sub.Tensor, new(node.args[0]), 1e-7), node.args[1])

    def nudge(graph, context):
        for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
            yield Rewrite("nudged", node, {node: functools.partial(nudged, node)}, [node])

    monkeypatch.setattr(fixing, "PASSES", {"nudge": nudge})
    fixed = fix(lambda x: (x + 3, (x + 0).floor()), (torch.ones(8),), tmp_path / "out.pt2")
    assert (len(fixed.kept), len(fixed.rejected)) == (1, 1)
    assert "the model's output[1] would fail" in fixed.rejected[0].reason


def test_fix_says_when_the_model_still_fails(tmp_path):
    fixed = fix(
        lambda x: (x * 300).pow(2).mean().sqrt() + x.sum(), (torch.ones(8).half(),), tmp_path / "out.pt2"
    )
    assert [each.op for each in fixed.kept] == ["aten.sum.default"]
    assert "already failed" in as_plain(fix_lines(fixed))


def test_fix_checks_inside_branches_and_refuses_what_it_cannot_check(tmp_path):
    def branching(x):
        return torch.cond(x[0] > 0, lambda x: x.sum(), lambda x: x.mean(), (x,))

    fixed = fix(branching, (torch.ones(8).half(),), tmp_path / "out.pt2")
    assert [each.op for each in fixed.kept] == ["aten.sum.default"]
    assert "do not reach it" in fixed.rejected[0].reason
    with pytest.raises(numerics.NumericsError, match="random"):
        fix(nn.Dropout(), (torch.ones(8),), tmp_path / "random.pt2")
    with pytest.raises(numerics.NumericsError, match="pt2"):
        fix(branching, (torch.ones(8),), tmp_path / "out.onnx")
    assert [each.name for each in tmp_path.iterdir()] == ["out.pt2"]
