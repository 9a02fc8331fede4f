"""For a fault that shows only after earlier calls, or in a build for a range of shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from numerics.model.program.interpreter import Interpreter
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.runners.runner import Executor
from numerics.runners.sessions.session import Session

Values = Mapping[str, Tensor]
"""Each tensor of one call of the program, by the name of its node."""


@dataclass(frozen=True, kw_only=True)
class Rehearsed(Executor):
    """It builds the program, or any piece of it, as the comparison did, and makes the earlier calls first."""

    spanning: Sequence[Values]
    earlier: Sequence[Values]

    @classmethod
    def of(
        cls, executor: Executor, program: Program, spanning: Sequence[Sample], earlier: Sequence[Sample]
    ) -> "Rehearsed":
        def values(sample: Sample) -> Values:
            steps = Interpreter().steps(program, program.feed(sample).tensors)
            return {node.name: held[node] for node, held in steps if isinstance(held.get(node), Tensor)}

        return cls(**executor.settings(), spanning=[*map(values, spanning)], earlier=[*map(values, earlier)])

    def _open_whole(self, program: Program, example: Sample, serves: Sequence[Sample]) -> Session:
        def inputs(calls: Sequence[Values]) -> list[Sample]:
            names = [node.name for node in program.placeholders]
            known = (each for each in calls if each.keys() >= set(names))
            return [program.feed(Sample(tuple(each[name] for name in names))) for each in known]

        serves, earlier = inputs(self.spanning), inputs(self.earlier)
        session = super()._open_whole(program, [*serves, *earlier, example][0], serves)
        session.run_all(earlier)
        return session
