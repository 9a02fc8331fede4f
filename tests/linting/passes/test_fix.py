import functools

import pytest
import torch
from torch import nn
from torch.export import Dim

import numerics
from numerics.linting.passes import fix as fixing
from numerics.linting.passes.nodes import aten
from numerics.linting.passes.rewrites import Rewrite
from numerics.model.target import Target
from numerics.reporting.fixes import fix_lines
from numerics.reporting.text import as_plain
from tests.linting.passes.programs import size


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
    return fixing.fix_program(Target.checked(function, args), None, numerics.load_policy("default"), 0, path)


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
