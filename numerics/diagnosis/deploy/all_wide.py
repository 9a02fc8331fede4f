"""Telling a fix from a plan that only gives the narrow dtype up."""

from dataclasses import replace

import torch
from torch import Tensor, fx

from numerics._support.formats.floats import FLOATS, HALVES
from numerics.diagnosis.locate.suspects import computes
from numerics.model.program.interpreter import Interpreter
from numerics.model.program.nodes import float_dtypes, op_of, site_of
from numerics.model.program.program import Program
from numerics.model.program.weights import Weights
from numerics.policy.ops import family
from numerics.reference.expectation import Expectation
from numerics.reference.judge.judge import gate_error

_LOOK_UPS = "embedding", "index_select", "index", "gather"


def is_all_wide(fixed: Program, unmended: Expectation) -> bool:
    """Whether `fixed` keeps every op and every weight wider than the dtype that was asked for.

    Wide arithmetic on narrow data is not that: ops with no weights, or one op that can do with rounded ones.
    """
    dtype = unmended.program.dtype
    narrow = set(HALVES if dtype in HALVES else (*HALVES, dtype))
    ops = [op for op in fixed.ops() if site_of(op).dtype in FLOATS and (computes(op) or _reads_a_table(op))]
    weights = [
        node
        for node in fixed.nodes
        if node.op == "get_attr" and float_dtypes(node) and fixed.weights[str(node.target)].numel() > 1
    ]
    if any(site_of(op).dtype in narrow for op in ops) or any(narrow & {*float_dtypes(n)} for n in weights):
        return False
    if not weights:
        return not any(narrow & {*float_dtypes(node)} for node in fixed.nodes)
    has_narrow_inputs = any(narrow & {*float_dtypes(node)} for node in fixed.placeholders)
    return not (len(ops) == 1 and has_narrow_inputs and _does_with_rounded_weights(fixed, unmended))


def _reads_a_table(op: fx.Node) -> bool:
    """`patch` stores such a table narrow, though the graph hands its rows to a kept op unrounded."""
    return family(op_of(op)) in _LOOK_UPS and op.all_input_nodes[0].op == "get_attr"


def _does_with_rounded_weights(fixed: Program, unmended: Expectation) -> bool:
    dtype = getattr(torch, unmended.program.dtype)
    rounded = {
        name: weight.to(dtype).to(weight.dtype)
        for name, weight in fixed.weights.items()
        if isinstance(weight, Tensor) and weight.is_floating_point()
    }
    program = replace(fixed, weights=Weights({**fixed.weights, **rounded}))
    return gate_error(unmended, Interpreter().run(program, program.feed(unmended.sample).tensors))[1]
