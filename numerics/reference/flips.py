"""How far close decisions can move each element of an output.

A program is run in float64 with a sound run's errors added only to what its decisions weigh. Such a run
differs from one with the truth's decisions just where a flip reaches, and by what the flip does there.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.errors import OpError
from numerics._support.tensors import identical, map_tensors
from numerics._support.time_limits import is_out_of_time
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.reference.baseline import SoundRun, Weighed
from numerics.reference.decisions import DecidingCall
from numerics.reference.spreads.spread import rms
from numerics.reference.truth import WideInterpreter
from numerics.reference.wide import widen


@dataclass(frozen=True)
class FixedDecisionRun:
    """A program in float64 with the truth's decisions, and no rounding but that of its weights and inputs."""

    outputs: dict[str, Tensor]
    calls: dict[str, DecidingCall]
    outcomes: Mapping[str, Tensor]

    @classmethod
    def of(cls, program: Program, sample: Sample, outcomes: Mapping[str, Tensor]) -> "FixedDecisionRun":
        holding = _Holding(program, outcomes)
        return cls(_outputs(holding, program, sample), holding.calls, outcomes)


class _Holding(WideInterpreter):
    def __init__(self, program: Program, held: Mapping[str, Tensor]) -> None:
        super().__init__(program)
        self._held = held
        self.calls: dict[str, DecidingCall] = {}

    def decide(self, node: fx.Node, call: DecidingCall) -> Any:
        key, result = self.keys[node], super().decide(node, call)
        if key not in self._held or self._held[key].shape != call.outcome(result).shape:
            return result
        self.calls[key] = call
        return call.result(self._held[key])


class _Flipping(WideInterpreter):
    """Takes each decision with `gain` times the error that `sound` has there."""

    def __init__(self, program: Program, held: FixedDecisionRun, sound: Weighed, gain: float) -> None:
        super().__init__(program)
        self._held, self._sound, self._gain = held, sound, gain
        self._open = {node: key for node, key in self.keys.items() if key in held.calls and key in sound}

    def flips_any(self) -> bool:
        """Known without a run, since up to its first flip a run is the held one."""
        return not all(
            identical(self._outcome(node, self._held.calls[key]), self._held.outcomes[key])
            for node, key in self._open.items()
        )

    def decide(self, node: fx.Node, call: DecidingCall) -> Any:
        return call.result(self._outcome(node, call)) if node in self._open else super().decide(node, call)

    def _outcome(self, node: fx.Node, call: DecidingCall) -> Tensor:
        others = zip(self._held.calls[self._open[node]].weighed, self._sound[self._open[node]], strict=True)
        args, kwargs = map_tensors(lambda own: self._pushed(own, *next(others)), (call.args, call.kwargs))
        pushed = DecidingCall(call.op, args, kwargs)
        return pushed.outcome(super().decide(node, pushed))

    def _pushed(self, own: Tensor, wide: Tensor, sound: Tensor) -> Tensor:
        if not own.is_floating_point() or not own.shape == wide.shape == sound.shape:
            return own
        dtype, (own, wide, sound) = sound.dtype, widen((own, wide, sound))
        # In this order, a gain of 1 gives the sound run's own values, infinities included.
        pushed = sound + ((own - wide) + (self._gain - 1) * (sound - wide)).nan_to_num_(0, 0, 0)
        return pushed.to(dtype).double()  # Rounding makes ties.


def _outputs(interpreter: WideInterpreter, program: Program, sample: Sample) -> dict[str, Tensor]:
    return dict(zip(program.output_names, widen(interpreter.run(program, sample.tensors)), strict=True))


def flip_moves(
    program: Program, sample: Sample, held: FixedDecisionRun, sound: SoundRun, gain: float
) -> dict[str, Tensor]:
    """What flips do to each output that they change, where decisions err `gain` times as in `sound`."""
    flipping = _Flipping(program, held, sound.weighed, gain)
    try:
        flipped = _outputs(flipping, program, sample) if flipping.flips_any() else {}
    except OpError as error:  # The graph holds a size that the flips changed.
        if is_out_of_time(error):
            raise
        return {}
    moves = {
        name: value - held.outputs[name]
        for name, value in flipped.items()
        if value.dtype == torch.float64 and value.shape == held.outputs[name].shape
    }
    return {name: move for name, move in moves.items() if bool(move.nan_to_num_(0, 0, 0).any())}


def clear_move(free: Tensor, steady: Tensor, truth: Tensor, factor: float) -> Tensor | None:
    """What a sound run's own flips did to an output, where that is clearly more than its rounding."""
    if not (free.is_floating_point() and free.shape == steady.shape == truth.shape):
        return None
    move = (free.double() - steady.double()).nan_to_num_(0, 0, 0)
    move *= move.abs() > factor * rms(steady - truth)
    return move if bool(move.any()) else None


@dataclass(frozen=True)
class Reach:
    """The interval around the truth in which flips can put each element."""

    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, moves: Sequence[Tensor], rounding: float) -> "Reach":
        """The range of the moves, and more where they fall inside it too.

        One flip gives an element two values, and the range is then exact. Many flips act as noise does,
        of which a few runs do not show the extremes. A move is itself good to a share `rounding`.
        """
        low = high = inside = torch.zeros_like(moves[0])
        for move in moves:
            low, high = low.minimum(move), high.maximum(move)
        for move in moves:
            inside = inside.maximum(torch.minimum(move - low, high - move))
        margin = inside + rounding * (high - low)
        return cls(low - margin, high + margin)

    def beyond(self, error: Tensor) -> Tensor:
        """The part of a signed error that no flip explains."""
        return error - error.clamp(self.low, self.high)
