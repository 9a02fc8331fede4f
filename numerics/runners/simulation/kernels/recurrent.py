"""One layer of an LSTM in one direction, which the CPU runs as a single op, and its gradient."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from numerics.runners.simulation.kernels.call import OpCall
from numerics.runners.simulation.kernels.products import multiply
from numerics.runners.simulation.summation import reduce


class _Step(NamedTuple):
    gates: tuple[Tensor, Tensor, Tensor, Tensor]
    before: tuple[Tensor, Tensor]
    hidden: Tensor
    cell: Tensor


def _in_order(call: OpCall, sequence: Tensor) -> Tensor:
    return sequence.flip(0) if call.given["reverse"] else sequence


def _steps(call: OpCall) -> Iterator[_Step]:
    """With `steps`, the state is stored in the op's dtype."""
    values, of_input, of_hidden, *biases, hidden, cell = (
        argument.to(call.working) for argument in call.args[:7]
    )
    driven = multiply(call, _in_order(call, values), of_input.mT)
    for drive in driven + sum(biases) if call.given["has_biases"] else driven:
        admit, keep, news, emit = (drive + multiply(call, hidden, of_hidden.mT)).chunk(4, -1)
        admit, keep, news, emit = admit.sigmoid(), keep.sigmoid(), news.tanh(), emit.sigmoid()
        before, cell = (hidden, cell), call.rounded("steps", keep * cell + admit * news)
        hidden = call.rounded("steps", emit * cell.tanh())
        yield _Step((admit, keep, news, emit), before, hidden, cell)


def lstm(call: OpCall) -> Any:
    steps = list(_steps(call))
    return _in_order(call, torch.stack([step.hidden for step in steps])), steps[-1].hidden, steps[-1].cell


def lstm_gradient(call: OpCall) -> Any:
    def upstream(name: str, like: str) -> Tensor:
        grad = call.given[name]
        return (torch.zeros_like(call.given[like]) if grad is None else grad).to(call.working)

    values, of_input, of_hidden = call.args[:3]
    steps, outputs = list(_steps(call)), _in_order(call, upstream("grad_output", "output"))
    hidden, cell, found = upstream("grad_hy", "hy_"), upstream("grad_cy", "cy_"), []
    for step, output in zip(steps[::-1], outputs.flip(0), strict=True):
        (admit, keep, news, emit), hidden, squashed = step.gates, hidden + output, step.cell.tanh()
        cell = cell + hidden * emit * (1 - squashed * squashed)
        parts = (
            cell * news * admit * (1 - admit),
            cell * step.before[1] * keep * (1 - keep),
            cell * admit * (1 - news * news),
            hidden * squashed * emit * (1 - emit),
        )
        found.append(call.rounded("steps", torch.cat(parts, -1)))
        hidden, cell = multiply(call, found[-1], of_hidden), cell * keep
    gates, earlier = torch.stack(found[::-1]), torch.cat([entry.before[0] for entry in steps])
    rows = gates.flatten(0, 1).mT
    bias = reduce(rows, call.how, call.generator)
    return (
        _in_order(call, multiply(call, gates, of_input)),
        multiply(call, rows, _in_order(call, values).flatten(0, 1)),
        multiply(call, rows, earlier),
        *(bias, bias, hidden, cell),
    )
