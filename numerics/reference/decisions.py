"""Discrete decisions on floating data: routes, top-k, thresholds and stairs.

A small error can flip one, and the flip then changes what follows by far more than rounding does.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.tensors import results_of, tensors_in
from numerics._support.torch_internals import Args, Kwargs, OpOverload, named_arguments, with_arguments
from numerics.model.program.nodes import float_dtypes, info, is_op, op_of, parts_of
from numerics.model.program.program import Program
from numerics.model.sizing import COMPARING, STAIRS
from numerics.policy.ops import families, family, op_class
from numerics.reference.kinks import KINKED, moved_into, pieces
from numerics.reference.ties import SELECTING
from numerics.reference.wide import widen

_GATES = families("threshold hardshrink")
"""These keep an element, or put a constant in its place."""


def selects(node: fx.Node) -> bool:
    """Whether the node picks indices by score, and they are used."""
    name = family(op_of(node))
    if name not in SELECTING:
        return False
    return name.startswith("arg") or any(part.args[1] == 1 and part.users for part in parts_of(node))


def _routes_gradients(node: fx.Node) -> bool:
    """Whether it is a max pool whose backward reads its indices."""
    readers = (user for part in parts_of(node) if part.args[1] == 1 for user in part.users)
    return "max_pool" in op_of(node) and any(is_op(reader) and info(reader).backward for reader in readers)


def _decides(node: fx.Node) -> bool:
    if not isinstance(node.target, OpOverload) or not any(map(float_dtypes, node.all_input_nodes)):
        return False
    name = family(op_of(node))
    if name in KINKED or _routes_gradients(node):
        return True
    if name in COMPARING or name in STAIRS or name in _GATES or node.kwargs.get("rounding_mode"):
        return True
    return selects(node) or (op_class(op_of(node)) == "cast" and not float_dtypes(node))


def decision_keys(program: Program, apart_from: Collection[fx.Node]) -> dict[fx.Node, str]:
    """Each deciding node, with a name that it also has in the same model's programs at other precisions."""
    groups: dict[str, list[fx.Node]] = defaultdict(list)
    for node in program.nodes:
        if node not in apart_from and _decides(node):
            groups[f"{family(op_of(node))} in {info(node).module}"].append(node)
    return {
        node: f"{name}, {index} of {len(nodes)}"
        for name, nodes in groups.items()
        for index, node in enumerate(nodes)
    }


@dataclass(frozen=True)
class DecidingCall:
    """One call of an op that makes a discrete decision."""

    op: OpOverload
    args: Args
    kwargs: Kwargs

    @property
    def weighed(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    def outcome(self, result: Any) -> Tensor:
        """What was decided, without the values that only pass through."""
        if (name := family(str(self.op))) in KINKED:
            return pieces(name, named_arguments(self.op, self.args, self.kwargs))
        last: Tensor = results_of(result)[-1]
        return last == self.args[0] if family(str(self.op)) in _GATES else last

    def result(self, outcome: Tensor) -> Any:
        """What the call gives if it decides for `outcome`."""
        given = named_arguments(self.op, self.args, self.kwargs)
        if (name := family(str(self.op))) in KINKED:
            changes = moved_into(name, given, outcome)
            args, kwargs = with_arguments(self.op, self.args, self.kwargs, **changes)
            return self.op(*widen(tuple(args)), **widen(dict(kwargs)))
        if "max_pool" in name:
            first = -3 if "3d" in name else -2
            return given["self"].flatten(first).gather(-1, outcome.flatten(first)).view_as(outcome), outcome
        if family(str(self.op)) in _GATES:
            return torch.where(outcome, given["self"], given.get("value", 0))
        if family(str(self.op)) not in SELECTING or family(str(self.op)).startswith("arg"):
            return outcome
        scores, dim = given["self"], given["dim"]
        kept = outcome if outcome.ndim == scores.ndim else outcome.unsqueeze(dim)
        return scores.gather(dim, kept).reshape(outcome.shape), outcome
