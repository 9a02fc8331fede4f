"""Tracing a narrowed model with the sizes that the truth's decisions give, in place of its own."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from numerics._support.tensors import tensors_in
from numerics._support.torch_internals import Args, DispatchMode, Kwargs, without_dispatch_modes
from numerics.model.capture.copier import Copier
from numerics.model.capture.flat import Preparation
from numerics.model.program.nodes import op_of
from numerics.model.program.program import Program
from numerics.model.sizing import can_be_held, decides, sizing_decisions
from numerics.policy.ops import family

Outcomes = Mapping[tuple[str, int], Tensor]
"""By the family of the deciding op, and how many decisions of that family come before it."""


def placed_outcomes(program: Program, outcomes: Sequence[Tensor]) -> Outcomes:
    """`outcomes` are those of the program's sizing decisions."""
    given, counts = dict(zip(sizing_decisions(program), outcomes, strict=True)), Counter[str]()
    found: dict[tuple[str, int], Tensor] = {}
    for node in filter(can_be_held, program.nodes):
        counts[name := family(op_of(node))] += 1
        found |= {(name, counts[name]): given[node]} if node in given else {}
    return found


def following(outcomes: Outcomes, prepare: Preparation | None) -> Preparation:
    """`prepare`, after which the model's code sees these outcomes. A trace still records each deciding op."""

    def both(modules: dict[str, nn.Module], copier: Copier) -> None:
        if prepare:
            prepare(modules, copier)
        forward = modules[""].forward

        def followed(*args: Any, **kwargs: Any) -> Any:
            with _Following(outcomes):
                return forward(*args, **kwargs)

        modules[""].forward = followed

    return both


class _Following(DispatchMode):
    def __init__(self, outcomes: Outcomes) -> None:
        super().__init__()
        self._outcomes, self._counts = outcomes, Counter[str]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        result = op(*args, **(kwargs or {}))
        weighs = isinstance(result, Tensor) and any(map(torch.is_floating_point, tensors_in(args)))
        if weighs and decides(str(op), result.is_floating_point()):
            self._counts[name := family(str(op))] += 1
            outcome = self._outcomes.get((name, self._counts[name]))
            if outcome is not None and outcome.shape == result.shape:
                with without_dispatch_modes():
                    result.copy_(outcome)
        return result
