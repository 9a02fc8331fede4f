"""The decisions on which a length depends, as the truth took them, beside a run's own."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from numerics._support.errors import OpError, call_op, counted
from numerics._support.tensors import map_tensors
from numerics._support.time_limits import stage
from numerics._support.torch_internals import OpOverload
from numerics.model.program.outputs import ValueKind, output_name
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.model.program.state import default_dtype
from numerics.model.sizing import describe, sizing_decisions, suppresses
from numerics.reference.decisions import DecidingCall
from numerics.reference.truth import WideInterpreter
from numerics.reference.wide import widen

_HALVINGS = 30


@dataclass(frozen=True)
class Flip:
    """A decision that a run took otherwise than the truth."""

    decision: str
    count: int
    """How many of its elements differ. The figures below are of the one that was least close."""
    elements: int
    index: tuple[int, ...] | None = None
    outcome: float | None = None
    expected_outcome: float | None = None
    weighed: float | None = None
    expected_weighed: float | None = None
    margin: float | None = None
    """How far the truth's input is from giving another outcome."""

    def __str__(self) -> str:
        text = f"{self.decision} flipped {self.count:,} of {counted(self.elements, 'decision')}"
        if self.index is None:
            return text
        return (
            f"{text}: at {list(self.index)} it gives {self.outcome:g} in place of {self.expected_outcome:g}, "
            f"from {self.weighed:.7g} in place of {self.expected_weighed:.7g}, "
            f"which is {self.margin:.2g} from the boundary"
        )


@dataclass(frozen=True)
class HeldDecision:
    """One call of a deciding op in the truth."""

    name: str
    call: DecidingCall
    weighed: dict[str, Tensor]
    """The data among its arguments, by the name of the output that shows each."""
    outcome: Tensor
    is_elementwise: bool

    def explains(self, weighed: Sequence[Tensor], outcome: Tensor, step: float) -> bool:
        """Whether the model's own op gives `outcome` on a run's data, or a relative `step` to either side."""
        tried = (self._on(self._pushed(weighed, push)) for push in (0, step, -step))
        same = [own.double() == outcome.double() for own in tried if own.shape == outcome.shape]
        if not self.is_elementwise:
            return any(bool(equal.all()) for equal in same)
        return bool(same) and bool(torch.stack(same).any(0).all())

    def flip(self, weighed: Sequence[Tensor], outcome: Tensor, step: float) -> Flip | None:
        if not self.is_elementwise:  # Its rows are what it chose, in order.
            ours, theirs = ([*map(str, side.tolist())] for side in (outcome.long(), self.outcome.long()))
            count = max(len({*ours} ^ {*theirs}), ours != theirs)
            return Flip(self.name, count, len({*ours, *theirs})) if count else None
        if not bool((differs := outcome.double() != self.outcome.double()).any()):
            return None
        own, true = (
            side.double().expand(differs.shape) for side in (weighed[0], next(iter(self.weighed.values())))
        )
        place = torch.unravel_index((own - true).abs().where(differs, -1).argmax(), differs.shape)
        index = tuple(map(int, place))
        figures = (float(side[index]) for side in (outcome, self.outcome, own, true))
        return Flip(
            self.name,
            int(differs.sum()),
            differs.numel(),
            index,
            *figures,
            self._margin(weighed, index, step),
        )  # type: ignore[call-arg]

    def _margin(self, weighed: Sequence[Tensor], index: tuple[int, ...], step: float) -> float:
        """Found by halving the way from the truth's data to the run's."""
        start = [*self.weighed.values()]

        def flips(values: Sequence[Tensor]) -> bool:
            return bool(self._on(values)[index] != self.outcome[index])

        ends = [self._pushed(weighed, push) for push in (0, step, -step)]
        near, far = start, next(filter(flips, ends), ends[0])
        for _ in range(_HALVINGS):
            middle = [(first + second) / 2 for first, second in zip(near, far, strict=True)]
            near, far = (near, middle) if flips(middle) else (middle, far)
        moves = ((end - own).abs().expand(self.outcome.shape) for own, end in zip(start, near, strict=True))
        return sum(float(move[index]) for move in moves)

    def _pushed(self, weighed: Sequence[Tensor], push: float) -> list[Tensor]:
        """The last is a threshold's only data, and a suppression's scores."""
        *others, last = (value.double() for value in weighed)
        return [*others, last * (1 + push)]

    def _on(self, weighed: Sequence[Tensor]) -> Tensor:
        others = dict(zip(map(id, self.weighed.values()), weighed, strict=True))
        args, kwargs = map_tensors(lambda own: others.get(id(own), own), (self.call.args, self.call.kwargs))
        result: Tensor = call_op(self.call.op, args, kwargs)
        return result


def held_decisions(program: Program, sample: Sample) -> list[HeldDecision]:
    """The program's sizing decisions in float64. Nothing after the last of them is computed."""
    decisions, found = program.derived(sizing_decisions), list[HeldDecision]()
    names: dict[str, None] = {}
    steps = WideInterpreter(program).steps(program, sample.tensors)
    with stage("running the graph", OpError), default_dtype(program.default_dtype):
        for decision, sources in decisions.items():
            values = next(values for node, values in steps if node is decision)
            wide = {source: widen(values[source]) for source in decision.all_input_nodes}
            weighed: dict[str, Tensor] = {}
            for source in sources:
                label = describe(decision)
                label += f" ({len(names)})" * (label in names)
                names[label], weighed[output_name(ValueKind.WEIGHED, label)] = None, wide[source]
            assert isinstance(decision.target, OpOverload)
            call = DecidingCall(
                decision.target, *fx.node.map_arg((decision.args, decision.kwargs), wide.__getitem__)
            )
            is_elementwise = not suppresses(decision) and _fits(wide[sources[0]], values[decision])
            found.append(HeldDecision(describe(decision), call, weighed, values[decision], is_elementwise))
    return found


def _fits(weighed: Tensor, outcome: Tensor) -> bool:
    sizes = zip(reversed(weighed.shape), reversed(outcome.shape), strict=False)
    return weighed.ndim <= outcome.ndim and all(own in (1, other) for own, other in sizes)
