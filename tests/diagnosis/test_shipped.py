"""Faults that only the user's own compile, a run of calls or a black box shows."""

import inspect

import numpy as np
import pytest
import torch
from torch import nn

import numerics
from examples.models import outlier


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        x = self.first(x)
        x = torch.tanh(x)
        return self.last(x)


def wrong_tanh(graph, examples):
    for node in graph.graph.nodes:
        if node.op == "call_function" and "tanh" in str(node.target):
            node.target = torch.sigmoid
    graph.recompile()
    return graph.forward


def test_the_users_compile_is_narrowed_to_a_line_and_the_fix_holds(tmp_path):
    model, args = torch.compile(Net().eval(), backend=wrong_tanh), (torch.randn(4, 8),)
    found = numerics.diagnose(model, args)
    (culprit,) = found.culprits
    assert (culprit.op, culprit.file, culprit.confirmed) == ("aten.tanh.default", __file__, True)
    assert culprit.line == inspect.getsourcelines(Net.forward)[1] + 2
    assert (found.stage, found.fix.verified) == ("the compile's backend", True)
    (tmp_path / "fix.toml").write_text(found.fix.policy)
    (after,) = numerics.compare(model, args, policy=tmp_path / "fix.toml").results
    assert (after.verdict, after.details["graphs"]) == ("pass", 2)


def test_an_earlier_line_of_operators_does_not_take_the_blame():
    def model(x):
        x = -x * (x > 0)
        x = torch.tanh(x)
        return x + 1

    found = numerics.diagnose(torch.compile(model, backend=wrong_tanh), (torch.randn(4, 8),))
    assert [(each.op, each.confirmed) for each in found.culprits] == [("aten.tanh.default", True)]


def test_a_line_in_a_loop_does_not_take_the_blame_for_a_later_one():
    def model(x):
        for _ in range(2):
            x = x * 2
            x = torch.tanh(x)
        return x + 1

    found = numerics.diagnose(torch.compile(model, backend=wrong_tanh), (torch.randn(4, 8),))
    assert [(each.op, each.confirmed) for each in found.culprits] == [("aten.tanh.default", True)]
    assert "leaves nothing compiled" in found.notes[-1]


class Holder:
    def __init__(self, hidden):
        self.hidden = hidden


HELD = Holder(torch.zeros(1))


@torch.compiler.nested_compile_region
def from_held():
    return HELD.hidden.tanh() + 1


class ThroughAGlobal(Net):
    def forward(self, x):
        global HELD
        for _ in range(3):
            HELD = Holder(x)
            x = from_held()
        return self.last(x)


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="the fault is that of torch 2.13")
def test_a_line_that_calls_a_nested_region_is_named():
    found = numerics.diagnose(ThroughAGlobal(), (torch.zeros(1, 8),), backend="dynamo:eager")
    assert [each.line for each in found.culprits] == [ThroughAGlobal.forward.__code__.co_firstlineno + 4]


def test_a_layer_inside_torchs_own_loop_is_told_from_its_neighbours():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)).eval()
    found = numerics.diagnose(torch.compile(model, backend=wrong_tanh), (torch.randn(4, 8),))
    assert [each.module for each in found.culprits] == ["1"]


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="the faults are those of torch 2.13")
@pytest.mark.parametrize(
    ("case", "stage"), [("length_not_rounded", "Dynamo"), ("overlap_not_guarded", "AOTAutograd")]
)
def test_the_stage_is_named(case, stage):
    from benchmarks import compile_faults

    model, calls, _ = getattr(compile_faults, case)()
    found = numerics.diagnose(model, samples=calls, backend="dynamo:aot_eager")
    assert (found.stage, found.fix.verified, len(found.culprits)) == (stage, True, 1)


def test_a_fault_of_dynamic_shapes_alone_is_found():
    def backend(graph, examples):
        sizes = next(iter(graph.graph.nodes)).meta["val"].shape
        return wrong_tanh(graph, examples) if isinstance(sizes[0], torch.SymInt) else graph

    def model(x):
        return torch.tanh(x * 2).reshape(x.shape[0] * 2, 4) + 1

    found = numerics.diagnose(model, samples=[(torch.randn(n, 8),) for n in (3, 5, 7)], backend=backend)
    assert [(each.op, each.confirmed) for each in found.culprits] == [("aten.tanh.default", True)]
    assert "only with dynamic shapes" in found.notes[0]


def test_the_worst_sample_is_diagnosed_and_the_fix_is_checked_on_all():
    samples = [(torch.randn(rows, 8) * scale,) for rows, scale in ((3, 1), (5, 1000), (4, 2))]
    found = numerics.diagnose(lambda x: x * x.pow(2).mean().rsqrt(), samples=samples, dtype="float16")
    assert [each.verdict for each in found.results[0].samples] == ["pass", "fail", "pass"]
    assert (found.culprits[0].cause, found.fix.verified, len(found.fix.after.samples)) == (
        "overflow",
        True,
        3,
    )


def test_a_black_box_gets_hazards_and_no_confirmed_culprit():
    def build(model, args):
        model.half()
        return lambda x: model(x.half())

    found = numerics.diagnose(*outlier(), build=build, dtype="float16")
    assert (found.culprits[0].cause, found.fix) == ("overflow", None)
    assert not any(each.confirmed for each in found.culprits)
    assert "a simulation reproduces its error: cpu" in found.notes[1]


def test_no_culprit_is_invented_for_a_black_box():
    found = numerics.diagnose(Net().eval(), (torch.randn(4, 8),), candidate=lambda x: x * 0)
    assert (found.verdict, found.culprits) == ("fail", ())
    assert "no simulation reproduces" in found.notes[1]


@torch.no_grad()
def test_saved_intermediates_show_where_it_goes_wrong(tmp_path):
    model, x = Net().eval(), torch.randn(4, 8)
    bent = model.first(x).sigmoid()
    saved = {"/first/Gemm_output_0": model.first(x), "tanh": bent, "output": model.last(bent)}
    np.savez(tmp_path / "saved.npz", **saved)
    (culprit,) = numerics.diagnose(model, (x,), candidate=tmp_path / "saved.npz").culprits
    assert (culprit.op, culprit.cause, culprit.confirmed) == ("aten.tanh.default", "first_divergence", False)
    assert "/first/Gemm_output_0 before it is right" in culprit.evidence
