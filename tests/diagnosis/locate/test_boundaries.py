"""Diagnosing a backend that runs a graph in segments, and narrows what passes between them."""

import itertools

import pytest
import torch
from torch import fx, nn
from torch.fx.passes.split_module import split_module

from numerics import diagnose


def in_segments(narrow, entering=False, leaving=False, between=False):
    """`erf` has no converter, so it runs in PyTorch between the segments."""

    def through(value):
        if isinstance(value, tuple):
            return tuple(map(through, value))
        wide = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.to(narrow).to(value.dtype) if wide and not isinstance(value, nn.Parameter) else value

    def backend(module, inputs):
        ops = [node for node in module.graph.nodes if node.op == "call_function"]
        runs = itertools.groupby(ops, lambda node: node.target == torch.ops.aten.erf.default)
        place = {node: index for index, (_, run) in enumerate(runs) for node in run}
        split = split_module(module, module, lambda node: place.get(node, 0))

        class Segments(fx.Interpreter):
            def call_module(self, target, args, kwargs):
                part = self.fetch_attr(target)
                if part.graph.find_nodes(op="call_function", target=torch.ops.aten.erf.default):
                    return part(*(through(args) if between else args))
                result = part(*(through(args) if entering else args))
                return through(result) if leaving else result

        return Segments(split).run

    return backend


class Erf(nn.Module):
    def forward(self, x):
        return x.erf()


def model(dtype=torch.float32):
    layers = [nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), Erf(), nn.Sigmoid(), nn.Linear(32, 32)]
    return nn.Sequential(*layers).to(dtype).eval(), (torch.randn(16, 32, dtype=dtype),)


def test_sound_segments_pass():
    assert diagnose(*model(), backend=in_segments(torch.float16)).verdict == "pass"


@pytest.mark.parametrize(
    ("how", "modules"), [("between", {"3"}), ("entering", {"0", "4"}), ("leaving", {"2", "5"})]
)
@pytest.mark.parametrize(("dtype", "narrow"), [("float32", "float16"), ("float64", "float32")])
def test_a_narrowed_boundary_is_named_and_the_ops_inside_are_not(how, modules, dtype, narrow):
    found = diagnose(
        *model(getattr(torch, dtype)), backend=in_segments(getattr(torch, narrow), **{how: True})
    )
    assert {(each.module, each.cause, each.confirmed) for each in found.culprits} == {
        (name, "segment_boundary", True) for name in modules
    }
    assert all(narrow in each.evidence for each in found.culprits)
    assert found.fix.verified
