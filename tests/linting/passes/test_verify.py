"""`verify_pass` on passes as compiler authors write them, sound and broken."""

import copy

import pytest
import torch
from torch import fx, nn
from torch.export import Dim, ExportedProgram
from torch.fx.passes.infra.pass_base import PassBase, PassResult

import numerics
from numerics import verify_pass
from numerics.linting.passes.accumulation import set_accumulation

aten = torch.ops.aten


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, input, *, scale=1.0):
        self.total.add_(input.amax())
        return {"mean": torch.relu(self.linear(input)).mean(0) * scale, "rows": input.shape[0]}


def retarget(graph, op):
    for node in graph.find_nodes(op="call_function", target=aten.relu.default):
        node.target = op


def in_place(op):
    return lambda gm: retarget(gm.graph, op)


def on_a_copy(op):
    def rewrite(gm, example_inputs):
        gm = copy.deepcopy(gm)
        retarget(gm.graph, op)
        return gm

    return rewrite


def pass_class(op):
    class Retarget(PassBase):
        def call(self, graph_module):
            retarget(graph_module.graph, op)
            return PassResult(graph_module, True)

    return Retarget


def transformer(op):
    class Retarget(fx.Transformer):
        def call_function(self, target, args, kwargs):
            return super().call_function(op if target is aten.relu.default else target, args, kwargs)

    return Retarget


def annotated(op):
    def rewrite(thing: ExportedProgram):
        retarget(thing.graph, aten.relu_.default if op is same else op)
        return thing

    return rewrite


SHAPES = {
    "in place": in_place,
    "copy": on_a_copy,
    "PassResult": pass_class,
    "transformer": transformer,
    "exported": annotated,
    "graph": lambda op: lambda graph: retarget(graph, op),
    "unsaid": lambda op: lambda it: it.run_decompositions({aten.relu.default: op}),
    "table": lambda op: {aten.relu: op},
    "list": lambda op: [in_place(op), {}],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_of_pass_is_judged(shape):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.randn(3, 4)
    sound = verify_pass(model, (x,), SHAPES[shape](same))
    assert (sound.verdict, sound.changed) == ("pass", True), sound.reason
    broken = verify_pass(model, (x,), SHAPES[shape](aten.abs.default))
    assert (broken.verdict, broken.stage) == ("fail", "compare"), broken.reason
    assert not broken


def same(x):
    return x.clamp(min=0)


def mean_as(function):
    return {aten.mean.dim: lambda x, dims, keepdim=False, dtype=None: function(x)}


def drops_the_write(gm):
    (node,) = gm.graph.find_nodes(op="call_function", target=aten.add_.Tensor)
    node.target = aten.add.Tensor


def writes_to_the_input(gm):
    with gm.graph.inserting_before(gm.graph.output_node()):
        gm.graph.call_function(aten.zero_.default, (gm.graph.find_nodes(op="placeholder")[0],))


def bakes_in_the_size(gm):
    for node in gm.graph.find_nodes(op="call_function", target=aten.sym_size.int):
        node.replace_all_uses_with(6)


def spoils_the_weights(gm):
    gm.get_parameter("linear.bias").add_(1e-3)


def raises(gm):
    spoils_the_weights(gm)
    raise KeyError("no such op")


BROKEN = {
    "values": (mean_as(lambda x: x.sum(0) / (x.shape[0] + 1e-3)), "compare", "not conformant"),
    "dtype": (in_place(lambda x: x.relu().double()), "compare", "wrong dtype"),
    "shape": (in_place(lambda x: x.relu()[:, None]), "compare", "wrong shape"),
    "write dropped": (drops_the_write, "compare", "buffer total: it is no longer written"),
    "write added": (writes_to_the_input, "compare", "was only read"),
    "size": (bakes_in_the_size, "compare", "at sizes [9, 8]"),
    "weights": (spoils_the_weights, "compare", "output['mean']"),
    "detour": (mean_as(lambda x: (x.double().sum(0) / x.shape[0]).float()), "lint", "needless-f64"),
    "raises": (raises, "pass", f"'no such op', at {__file__}"),
    "returns text": (lambda gm: "done", "pass", "returned a str"),
    "cannot run": (in_place(aten.mm.default), "run", "raised"),
}


@pytest.mark.parametrize(("rewrite", "stage", "words"), BROKEN.values(), ids=BROKEN)
def test_a_broken_pass_fails_and_the_model_is_left_alone(rewrite, stage, words):
    model, x = Net().eval(), torch.randn(6, 8)
    state, given = copy.deepcopy(model.state_dict()), x.clone()
    shapes = {"input": {0: Dim.DYNAMIC}, "scale": None} if rewrite is bakes_in_the_size else None
    result = verify_pass(model, (x,), rewrite, {"scale": 2.0}, dynamic_shapes=shapes)
    assert (result.verdict, result.stage) == ("fail", stage), result.reason
    assert words in result.reason
    torch.testing.assert_close((model.state_dict(), x), (state, given), rtol=0, atol=0)


def test_only_new_violations_count(policy_file):
    def function(x):
        return x.double().sum().to(x.dtype), x.mean(0)

    x, widen = torch.randn(6, 8), mean_as(lambda x: (x.double().sum(0) / 6).half())
    assert verify_pass(function, (x,), {}, dtype="half").findings == ()
    assert [each.rule for each in verify_pass(function, (x,), widen, dtype="half").findings] == ["f64-upcast"]
    lenient = policy_file('[lint.severity]\nf64-upcast = "note"')
    assert verify_pass(function, (x,), widen, dtype="half", policy=lenient)
    assert verify_pass(set_accumulation, function, (x,)).verdict == "pass"
    assert verify_pass(torch.mean, x, set_accumulation, dtype="bfloat16").changed


def test_an_exported_program_is_left_alone():
    program = torch.export.export(Net(), (torch.randn(6, 8),))
    code = program.graph_module.code
    assert not verify_pass(annotated(aten.abs.default), program)
    assert program.graph_module.code == code
    assert program.state_dict["total"] == 0
    unchanged = verify_pass(program, (), lambda gm: gm)
    assert (unchanged.verdict, unchanged.changed) == ("pass", False)


def test_what_cannot_be_checked_does_not_pass():
    x = torch.randn(8)
    assert verify_pass(nn.Dropout(), (x,), {}).verdict == "inconclusive"
    assert verify_pass(lambda x: x if x.sum() > 0 else -x, (x,), {}).stage == "capture"
    overflows = verify_pass(lambda x: (x * 1e4).pow(2).sqrt(), (x.half(),), lambda gm: gm)
    assert (overflows.verdict, "already failed" in overflows.reason) == ("inconclusive", True)
    for bad in ({"rewrite": "fold"}, {"rewrite": []}, {"rewrite": {}, "takes": "onnx"}):
        with pytest.raises(numerics.NumericsError):
            verify_pass(torch.relu, (x,), **bad)


@pytest.mark.parametrize(("scale", "verdict"), [(1, "pass"), (2, "fail")])
def test_a_decomposition_reaches_the_op_inside_a_composite_one(scale, verdict):
    table = {aten.addmm.default: lambda bias, x, weight: x.mm(weight) + bias * scale}
    result = verify_pass(nn.Linear(4, 4), (torch.randn(3, 4),), table)
    assert (result.verdict, result.changed) == (verdict, True), result.reason


def test_a_decomposition_that_never_fires_changes_nothing():
    assert not verify_pass(nn.Linear(4, 4), (torch.randn(3, 4),), {aten.sin.default: torch.cos}).changed
