"""Losses and their gradients. With `steps`, each step of a formula is stored in the op's dtype."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from numerics._support.formats.floats import name_of
from numerics.runners.simulation.kernels.call import OpCall
from numerics.runners.simulation.summation import divided, reduce

_NONE, _MEAN = 0, 1
_PIXELS_PER_BLOCK = 1024 * 128


@dataclass(frozen=True)
class _Operands:
    """A call's arguments, in the dtype of its steps."""

    call: OpCall

    def held(self, value: Any) -> Tensor:
        dtype = self.call.dtype if "steps" in self.call.how.rounds else self.call.working
        return torch.as_tensor(value, dtype=dtype)

    def __getitem__(self, name: str) -> Tensor:
        return self.held(self.call.given[name])

    def weighted(self, values: Tensor) -> Tensor:
        return values if self.call.given["weight"] is None else values * self["weight"]

    @property
    def gap(self) -> Tensor:
        return self["self"] - self["target"]

    @property
    def share(self) -> float:
        """What each element counts for in the result."""
        return 1 / self.call.given["self"].numel() if self.call.given["reduction"] == _MEAN else 1.0


def _smooth_l1(at: _Operands) -> Tensor:
    size, beta = at.gap.abs(), at["beta"]
    return torch.where(size < beta, 0.5 * size * size / beta, size - 0.5 * beta)


def _smooth_l1_backward(at: _Operands) -> Tensor:
    gap, share, grad = at.gap, at.held(at.share), at["grad_output"]
    return torch.where(gap.abs() > at["beta"], gap.sign() * share * grad, share * gap * grad / at["beta"])


def _huber(at: _Operands) -> Tensor:
    size, delta = at.gap.abs(), at["delta"]
    return torch.where(size < delta, 0.5 * size * size, delta * (size - 0.5 * delta))


def _huber_backward(at: _Operands) -> Tensor:
    gap, share, grad = at.gap, at.held(at.share), at["grad_output"]
    return torch.where(gap.abs() > at["delta"], gap.sign() * share * grad * at["delta"], share * gap * grad)


def _binary(at: _Operands) -> Tensor:
    chance, target = at["self"], at["target"]
    yes, no = chance.log().clamp(min=-100), (-chance).log1p().clamp(min=-100)
    return at.weighted((target - 1) * no - target * yes)


def _binary_backward(at: _Operands) -> Tensor:
    """In float16 the floor of 1e-12 is zero, so a chance of 0 or 1 gives no finite gradient."""
    spread = ((1 - at["self"]) * at["self"]).maximum(at.held(1e-12))
    return at.weighted(at["grad_output"] * at.gap / spread) * at.share


def _binary_with_logits(at: _Operands) -> Tensor:
    logs = F.logsigmoid(at["self"])
    if at.call.given["pos_weight"] is not None:
        logs = logs * ((at["pos_weight"] - 1) * at["target"] + 1)
    return at.weighted((1 - at["target"]) * at["self"] - logs)


def _soft_margin_backward(at: _Operands) -> Tensor:
    odds = (-at["target"] * at["self"]).exp()
    return at["target"] * odds * -at.share / (odds + 1) * at["grad_output"]


FORMULAS: dict[str, Callable[[_Operands], Tensor]] = {
    "mse_loss": lambda at: at.gap.square(),
    "mse_loss_backward": lambda at: at.held(2 * at.share) * at.gap * at["grad_output"],
    "smooth_l1_loss": _smooth_l1,
    "smooth_l1_loss_backward": _smooth_l1_backward,
    "huber_loss": _huber,
    "huber_loss_backward": _huber_backward,
    "binary_cross_entropy": _binary,
    "binary_cross_entropy_backward": _binary_backward,
    "binary_cross_entropy_with_logits": _binary_with_logits,
    "soft_margin_loss": lambda at: (-at["self"] * at["target"]).exp().log1p(),
    "soft_margin_loss_backward": _soft_margin_backward,
}


def elementwise(call: OpCall) -> Tensor:
    values = FORMULAS[call.name](_Operands(call))
    return values if call.name.endswith("backward") else _reduced(call, values)


def _reduced(call: OpCall, losses: Tensor) -> Tensor:
    if call.given["reduction"] == _NONE:
        return losses
    total = reduce(losses.flatten(), call.how, call.generator)
    return divided(total, losses.numel(), call.how) if call.given["reduction"] == _MEAN else total


def margin(call: OpCall) -> Any:
    """The margin losses over classes: a sum for each row, and then one over the rows."""
    result = call.run_in(call.working, reduction=_NONE)
    return (_reduced(call, call.rounded("steps", result[0] if isinstance(result, tuple) else result)),)


def nll_loss(call: OpCall) -> Any:
    """The loss, and the total weight of its targets."""
    reduction = call.given["reduction"]
    if reduction == _NONE or call.first.ndim < 2:
        return call.run_in(call.working)
    terms, weights = (
        call.run_in(call.working, self=scores, reduction=_NONE)[0]
        for scores in (call.first, torch.full_like(call.first, -1))
    )
    total, weight = (_total(call, value) for value in (terms, weights))
    return total / weight if reduction == _MEAN else total, weight


def _total(call: OpCall, terms: Tensor) -> Tensor:
    """With `partials`, each block of threads sums part of one picture, and adds that to the stored result."""
    if "partials" not in call.how.rounds or terms.ndim < 2:
        return reduce(terms.flatten(), call.how, call.generator)
    blocks = terms.flatten(1).chunk(max(terms[0].numel() // _PIXELS_PER_BLOCK, 1), 1)
    parts = torch.cat([reduce(block, call.how, call.generator) for block in blocks])
    return reduce(parts, replace(call.how, accumulate=name_of(call.dtype), order="shuffled"), call.generator)
