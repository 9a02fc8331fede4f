"""One op of a graph, computed again in float64 on given inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.formats.floats import format_of
from numerics._support.formats.rounding import roundoff
from numerics._support.tensors import map_tensors, results_of
from numerics._support.torch_internals import Args, Kwargs, OpOverload, named_arguments
from numerics.model.program.nodes import info
from numerics.policy.lookup import Tolerance
from numerics.policy.ops import EXACT_CLASSES
from numerics.reference.blocks import Cut, cut_of
from numerics.reference.bounds import accumulator_roundoff, allowance
from numerics.reference.spreads import spreads_of
from numerics.reference.spreads.spread import Spread, WideCall
from numerics.reference.wide import wide_call, widen
from numerics.reference.wide_nodes import operand_dtype, run_node_wide

_COMPARABLE = {torch.float16, torch.bfloat16, torch.float32}
_TYPICAL_ROUNDING = 0.3
"""In roundoffs. An error that is uniform over a range has a deviation of 1/sqrt(12) of that range."""


@dataclass(frozen=True)
class ExactOp:
    """An op's float64 results, with the error that its class allows."""

    node: fx.Node
    args: Args
    kwargs: Kwargs
    tolerance: Tolerance

    @cached_property
    def unlifted(self) -> set[str]:
        return set()

    @cached_property
    def value(self) -> Any:
        """The exact result, in the op's own structure."""
        return run_node_wide(self.node, self.args, self.kwargs, self.unlifted)

    @cached_property
    def results(self) -> tuple[Any, ...]:
        return widen(results_of(self.value))

    @cached_property
    def spreads(self) -> list[Spread]:
        op, results = self.node.target, self.results
        dtype = next((kind for kind in info(self.node).dtypes if format_of(kind)), None)
        if dtype is None or self.unlifted or self.tolerance.op_class in EXACT_CLASSES:
            return [Spread()] * len(results)
        assert isinstance(op, OpOverload)

        def spreads(args: Args, kwargs: Kwargs, *results: Any) -> list[Spread]:
            call = WideCall(op, *self._lifted(op, args, kwargs), results, dtype, self.tolerance.block)
            return spreads_of(call, self.tolerance.op_class)

        if not (cut := cut_of(op, self.args, self.kwargs)):
            return spreads(self.args, self.kwargs, *results)
        parts = [results[0].narrow(cut.dim, *span) for span in cut.spans()]
        calls = zip(cut.calls(op, self.args, self.kwargs, self._lift), parts, strict=True)
        return [_joined(cut, [spreads(*call, part)[0] for call, part in calls], parts)]

    def _lift(self, tensor: Tensor) -> Tensor:
        return widen(tensor)

    def _lifted(self, op: OpOverload, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        return wide_call(op, args, kwargs, operand_dtype(self.node))

    def only_moved_to(self, results: Sequence[Any]) -> bool:
        """Whether the op just moves or casts values, and `results` has them all. This widens nothing."""
        if self.tolerance.op_class not in ("movement", "cast") or info(self.node).several:
            return False
        actual, value = results[0], self.value
        is_alike = isinstance(actual, Tensor) and (actual.dtype,) == info(self.node).dtypes
        is_float = is_alike and isinstance(value, Tensor) and {actual.dtype, value.dtype} <= _COMPARABLE
        return is_float and torch.equal(actual, value)

    def with_input(self, old: Tensor, new: Tensor) -> "ExactOp":
        args, kwargs = map_tensors(lambda tensor: new if tensor is old else tensor, (self.args, self.kwargs))
        return ExactOp(self.node, args, kwargs, self.tolerance)

    def deviation(self, index: int, dtype: torch.dtype) -> Tensor | float:
        """The typical error of a sound kernel, before it rounds its result."""
        spread = self.spreads[index]
        return (
            accumulator_roundoff(self.tolerance, dtype) * spread.typical
            + _TYPICAL_ROUNDING * roundoff(dtype) * spread.inner
        )

    def channel_deviation(self, index: int, dtype: torch.dtype) -> Tensor | None:
        """The part of `deviation` that comes from batch statistics, and so is alike throughout a channel."""
        op = self.node.target
        if index or not isinstance(op, OpOverload) or "batch_norm" not in str(op):
            return None
        is_training = named_arguments(op, self.args, self.kwargs).get("training", "with_update" in str(op))
        typical = accumulator_roundoff(self.tolerance, dtype) * self.spreads[0].typical
        return typical * 0.5**0.5 if is_training and isinstance(typical, Tensor) else None

    def allowed(self, index: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or info(self.node).dtypes[index] or torch.float64
        return allowance(self.results[index], dtype, self.tolerance, self.spreads[index])


def _joined(cut: Cut, spreads: list[Spread], results: list[Tensor]) -> Spread:
    def amount(name: str) -> Tensor | float:
        amounts = [getattr(spread, name) for spread in spreads]
        if not any(isinstance(value, Tensor) or value for value in amounts):
            return 0.0
        pairs = zip(amounts, results, strict=True)
        return cut.joined(
            torch.as_tensor(value, dtype=torch.float64).expand_as(like) for value, like in pairs
        )

    return Spread(*(amount(field.name) for field in fields(Spread)))
