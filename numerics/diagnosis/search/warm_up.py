"""For a fault that shows only after earlier calls, or in a build for a range of shapes."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from numerics.model.program.interpreter import Interpreter
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample

Values = Mapping[str, Tensor]
"""Each tensor of one call of the program, by the name of its node."""


class EarlierCalls:
    """A runner's warm-up, with which it builds the program, or any piece of it, as the comparison did."""

    def __init__(self, program: Program, spanning: Sequence[Sample], earlier: Sequence[Sample]) -> None:
        def values(sample: Sample) -> Values:
            steps = Interpreter().steps(program, program.feed(sample).tensors)
            return {node.name: held[node] for node, held in steps if isinstance(held.get(node), Tensor)}

        self._spanning, self._earlier = list(map(values, spanning)), list(map(values, earlier))

    def samples(self, program: Program) -> tuple[Sequence[Sample], Sequence[Sample]]:
        names = [node.name for node in program.placeholders]

        def inputs(calls: Sequence[Values]) -> list[Sample]:
            known = (values for values in calls if values.keys() >= set(names))
            return [program.feed(Sample(tuple(values[name] for name in names))) for values in known]

        return inputs(self._spanning), inputs(self._earlier)
