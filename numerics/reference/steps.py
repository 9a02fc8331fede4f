"""What is expected of one decoding step, cut from the one pass over the whole sequence."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from numerics.reference.baseline import SoundRun
from numerics.reference.expectation import CandidateGraph, Expectation, Outputs
from numerics.reference.truth import Truth

_NOISIEST = 4


@dataclass(frozen=True, eq=False, kw_only=True)
class StepExpectation(Expectation):
    """One position of the logits. The sound runs are those of the whole pass, and so are made once."""

    ignores_shifts = True
    name: str
    position: int
    whole_truth: Tensor
    borrowed: Callable[[int], Tensor | None] | None = None
    """Gives the baseline's errors at other steps, which then stand in for the draws."""

    @classmethod
    def of(cls, whole: Expectation, name: str, position: int) -> "StepExpectation":
        """`position` counts from the end."""

        def cut(truth: Truth) -> Truth:
            expected = truth.outputs[name]
            return replace(truth, outputs={name: replace(expected, value=_at(expected.value, position))})

        def cut_graph(graph: CandidateGraph) -> CandidateGraph:
            return replace(
                graph,
                own=functools.cache(lambda: cut(graph.own())),
                unrounded=lambda draw: cut(graph.unrounded(draw)),
            )

        shared = {field.name: getattr(whole, field.name) for field in fields(Expectation)}
        own: dict[str, Any] = {"truth": cut(whole.truth), "graph": whole.graph and cut_graph(whole.graph)}
        return cls(**shared | own, name=name, position=position, whole_truth=whole.truth.outputs[name].value)

    def among_neighbours(self, steps: int) -> "StepExpectation":
        """With the nearest of the last `steps` positions in the place of draws, which each cost a long pass.

        A row of logits errs in few directions, so that its one baseline is often small by luck.
        """
        others = (position for position in range(-steps, 0) if position != self.position)
        nearest = sorted(others, key=lambda position: abs(position - self.position))

        def error(index: int) -> Tensor | None:
            """Scaled down where the logits are larger than here."""
            if index >= len(nearest):
                return None
            here, there = (self.whole_truth[:, at].norm(dim=-1) for at in (self.position, nearest[index]))
            return self._error_at(nearest[index]) * (here / there).nan_to_num_(1).clamp_(max=1)[:, None]

        return replace(self, borrowed=error)

    def among_the_noisiest(self, steps: int) -> "StepExpectation":
        """With the baseline's worst rows in the place of draws, at twice the variance as those are."""
        sizes = torch.stack([self._error_at(position).norm(dim=-1) for position in range(-steps, 0)])
        worst = sizes.flatten().argsort(descending=True)[:_NOISIEST].tolist()
        places = (divmod(place, sizes.shape[1]) for place in worst)
        errors = [math.sqrt(2) * self._error_at(step - steps)[row] for step, row in places]
        return replace(self, borrowed=dict(enumerate(errors)).get)

    def _error_at(self, position: int) -> Tensor:
        """The baseline's rounding error, with no flips and no overflows."""
        overflows = self.overflows()
        flips = super()._baseline(hold=False, keeps_range=overflows).flips
        steady = super()._baseline(hold=bool(flips), keeps_range=overflows).outputs[self.name]
        return (steady[:, position] - self.whole_truth[:, position]).nan_to_num_(0, 0, 0)

    def _cut(self, outputs: Mapping[str, Tensor]) -> Outputs:
        return {self.name: _at(outputs[self.name], self.position)}

    def _baseline(self, hold: bool, keeps_range: bool = False) -> SoundRun:
        run = super()._baseline(hold, keeps_range)
        return replace(run, outputs=self._cut(run.outputs))

    def _draw(self, index: int, gain: float, hold: bool) -> SoundRun | None:
        if self.borrowed:
            error = self.borrowed(index)
            return (
                None if error is None else SoundRun({self.name: self.whole_truth[:, self.position] + error})
            )
        run = super()._draw(index, gain, hold)
        return run and replace(run, outputs=self._cut(run.outputs))

    def moves_by_flips(self, name: str, draws: int) -> Iterator[list[Tensor | None]]:
        for moves in super().moves_by_flips(name, draws):
            yield [None if move is None else _at(move, self.position) for move in moves]

    def clipped(self) -> Outputs:
        return self._cut(super().clipped())


def _at(logits: Tensor, position: int) -> Tensor:
    return logits[:, position].contiguous()
