"""What is expected of one decoding step, cut from the one pass over the whole sequence."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace

from torch import Tensor

from numerics.reference.baseline import SoundRun
from numerics.reference.expectation import CandidateGraph, Expectation, Outputs
from numerics.reference.truth import Truth


@dataclass(frozen=True, eq=False)
class StepExpectation(Expectation):
    """One position of the logits. The sound runs are those of the whole pass, and so are made once."""

    name: str = ""
    position: int = -1
    whole_truth: Tensor | None = None
    neighbours: Sequence[int] = ()
    """Positions whose baseline errors stand in for draws, if any."""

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
        own = {"truth": cut(whole.truth), "graph": whole.graph and cut_graph(whole.graph)}
        return cls(**shared | own, name=name, position=position, whole_truth=whole.truth.outputs[name].value)

    def among(self, steps: int) -> "StepExpectation":
        """With the nearest of the last `steps` positions in the place of draws, which each cost a long pass.

        A row of logits errs in few directions, so that its one baseline is often small by luck.
        """
        others = (position for position in range(-steps, 0) if position != self.position)
        return replace(self, neighbours=sorted(others, key=lambda position: abs(position - self.position)))

    def _cut(self, outputs: Mapping[str, Tensor]) -> Outputs:
        return {self.name: _at(outputs[self.name], self.position)}

    def _baseline(self, hold: bool, keeps_range: bool = False) -> SoundRun:
        run = super()._baseline(hold, keeps_range)
        return replace(run, outputs=self._cut(run.outputs))

    def _draw(self, index: int, gain: float, hold: bool) -> SoundRun | None:
        if self.neighbours:
            return self._borrowed(self.neighbours[index]) if index < len(self.neighbours) else None
        run = super()._draw(index, gain, hold)
        return run and replace(run, outputs=self._cut(run.outputs))

    def _borrowed(self, position: int) -> SoundRun:
        """The truth with the rounding error of another position, scaled down if the logits are larger there."""
        assert self.whole_truth is not None
        steady = super()._baseline(hold=bool(self.in_range().flips), keeps_range=self.overflows())
        here, there = self.whole_truth[:, self.position], self.whole_truth[:, position]
        error = (steady.outputs[self.name][:, position] - there).nan_to_num_(0, 0, 0)
        scale = here.norm(dim=-1, keepdim=True) / there.norm(dim=-1, keepdim=True)
        return SoundRun({self.name: here + error * scale.nan_to_num_(1).clamp_(max=1)})

    def moves_by_flips(self, name: str, draws: int) -> Iterator[list[Tensor | None]]:
        for moves in super().moves_by_flips(name, draws):
            yield [None if move is None else _at(move, self.position) for move in moves]

    def clipped(self) -> Outputs:
        return self._cut(super().clipped())


def _at(logits: Tensor, position: int) -> Tensor:
    return logits[:, position].contiguous()
