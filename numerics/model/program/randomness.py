"""Ops that draw random numbers, whose results no two backends share."""

import torch
from torch import fx

from numerics._support.torch_internals import OpOverload, named_arguments
from numerics.model.program.nodes import op_of
from numerics.model.program.program import Program
from numerics.policy.ops import op_class


def is_random(op: OpOverload, arguments: dict[str, object]) -> bool:
    """Whether this call draws numbers. Dropout does not in eval mode, nor with a probability of 0."""
    if op_class(str(op)) != "random" and torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    if arguments.get("train") is False or arguments.get("training") is False:
        return False
    rates = ("dropout", "dropout_p", "p") if "dropout" in str(op) else ("dropout", "dropout_p")
    return not any(isinstance(rate := arguments.get(name), int | float) and rate == 0 for name in rates)


def random_ops(program: Program) -> list[str]:
    return sorted({op_of(node) for node in program.ops() if _draws(node)})


def _draws(node: fx.Node) -> bool:
    op = node.target
    return isinstance(op, OpOverload) and is_random(op, named_arguments(op, node.args, node.kwargs))
