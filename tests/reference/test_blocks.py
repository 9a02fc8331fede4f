from dataclasses import astuple

import pytest
import torch
from torch.nn import functional

from numerics._support.torch_internals import DispatchMode
from numerics.model.capture.capture import capture
from numerics.model.program.nodes import is_op, site_of
from numerics.model.program.observations import Observation
from numerics.model.program.sample import Sample
from numerics.model.target import Target
from numerics.policy.load import load_policy
from numerics.reference import blocks
from numerics.reference.exact_op import ExactOp
from numerics.reference.judge.ops import judge_op
from numerics.reference.truth import Truth

PRODUCTS = {
    "linear": (functional.linear, (2, 3, 16), (101, 16), (101,)),
    "linear of a vector": (functional.linear, (16,), (101, 16)),
    "mm": (torch.mm, (3, 16), (16, 101)),
    "mm on the left": (torch.mm, (101, 16), (16, 3)),
    "mv": (torch.mv, (101, 16), (16,)),
    "matmul with a vector": (torch.matmul, (2, 51, 16), (16,)),
    "matmul of a vector": (torch.matmul, (16,), (2, 16, 51)),
    "bmm": (torch.bmm, (2, 3, 16), (2, 16, 51)),
    "addmm": (lambda *each: torch.addmm(*each, beta=2, alpha=-3), (101,), (3, 16), (16, 101)),
    "addmm with a row": (torch.addmm, (3,), (101, 16), (16, 3)),
    "addmm with a column": (torch.addmm, (3, 1), (3, 16), (16, 101)),
    "addmv": (torch.addmv, (101,), (101, 16), (16,)),
    "baddbmm": (torch.baddbmm, (2, 51, 3), (2, 51, 16), (2, 16, 3)),
    "einsum": (lambda *each: torch.einsum("...i, eoi -> ...oe", *each), (2, 3, 16), (2, 51, 16)),
}


class LargestWide(DispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.dtype == torch.float64:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_in_blocks_has_the_value_and_the_bounds_of_the_whole(name, monkeypatch):
    function, *shapes = PRODUCTS[name]
    tensors = tuple(torch.randn(shape).bfloat16() for shape in shapes)
    program = capture(Target.checked(lambda *each: function(*each), tensors), traced=True)
    (node,) = filter(is_op, program.nodes)
    given = torch.fx.node.map_arg((node.args, node.kwargs), program.leaves(Sample(tensors)).get)

    def figures():
        exact = ExactOp(node, *given, load_policy(None).tolerance_at(site_of(node)))
        with LargestWide() as largest:
            amounts = [torch.as_tensor(each).double() for each in astuple(exact.spreads[0])]
        return largest.elements, [exact.value, *(each.expand_as(exact.value) for each in amounts)]

    at_once, whole = figures()
    monkeypatch.setattr(blocks, "LARGE", 1000)
    at_a_time, joined = figures()
    torch.testing.assert_close(joined, whole, rtol=1e-12, atol=1e-12)
    assert at_a_time < 1000 < at_once


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_weight_that_is_cast_and_turned_is_never_wide_whole_and_is_still_judged(is_broken, monkeypatch):
    monkeypatch.setattr(blocks, "LARGE", 1000)
    x, weight = torch.randn(3, 16).bfloat16(), torch.randn(101, 16).bfloat16()
    program = capture(Target.checked(lambda x: x.float() @ weight.float().T, (x,)), traced=True)
    with LargestWide() as largest:
        (truth,) = Truth.of(program, Sample((x,))).outputs.values()
    assert largest.elements < 1000
    torch.testing.assert_close(truth.value, x.double() @ weight.double().T, rtol=1e-12, atol=1e-12)

    cast = [node for node in program.ops() if node.target is torch.ops.aten.to.dtype][-1]
    result = weight.float()
    result[-1, -1] += is_broken
    seen = Observation(cast, (weight, torch.float32), {}, (result,))
    judged = judge_op(seen, load_policy(None).tolerance_at(site_of(cast)), fused=False)
    assert judged.verdict == ("fail" if is_broken else "pass")
