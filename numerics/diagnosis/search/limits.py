"""What a search may spend. It is counted in trials, so that a seed gives one answer on any machine."""

import math
import time
from dataclasses import dataclass, field

from numerics._support.errors import NumericsError
from numerics.model.program.nodes import info
from numerics.model.program.program import Program
from numerics.runners.sessions.observations import DEFAULT_BUDGET

_FEWEST_TRIALS, _MOST_TRIALS = 16, 256
_BYTES_IN_ALL = 1 << 35
"""By default, the trials together read and write about this much."""
_NODE_BYTES = 1 << 19
"""An op of a file takes as long as this many bytes do, however small it is. A file may have thousands."""
_REFINING = 0.6
"""The share of the search time after which no fix is shrunk further, so that it can still be verified."""


class Clock:
    """The search time. It starts when it is first read, and serves every search of one diagnosis."""

    def __init__(self, seconds: float | None = None) -> None:
        self.seconds, self._start = seconds, math.inf

    def left(self, share: float = 1) -> float:
        """The seconds until this share of it has gone."""
        self._start = min(self._start, now := time.monotonic())
        return math.inf if self.seconds is None else self._start + share * self.seconds - now


@dataclass(frozen=True)
class Limits:
    """The bytes, seconds and trials that the user allows."""

    memory: int = DEFAULT_BUDGET
    clock: Clock = field(default_factory=Clock)
    trials: int | None = None

    @classmethod
    def of(cls, memory_mib: float | None, seconds: float | None, trials: int | None = None) -> "Limits":
        for name, value in (("memory budget", memory_mib), ("search time", seconds)):
            if value is not None and not 0 < value < math.inf:
                raise NumericsError(f"the {name} is {value!r}. Give a positive number.")
        if trials is not None and (not isinstance(trials, int) or trials < 0):
            raise NumericsError(f"the number of trials is {trials!r}. Give a whole number, from 0 up.")
        return cls(int(memory_mib * 2**20) if memory_mib else cls.memory, Clock(seconds), trials)

    def budget(self, program: Program) -> "Budget":
        if self.trials is not None or self.clock.seconds is not None:
            return Budget(self.trials, self.clock)
        size = sum(max(info(node).size, _NODE_BYTES if program.file else 0) for node in program.ops())
        size += sum(weight.nbytes for weight in program.weights.tensors())
        return Budget(min(max(_BYTES_IN_ALL // (size + 1), _FEWEST_TRIALS), _MOST_TRIALS), self.clock)


class Budget:
    """The trials that only confirm a culprit or shrink a fix. Those that find one are not counted."""

    def __init__(self, trials: int | None, clock: Clock | None = None) -> None:
        self._trials, self._clock, self._taken = trials, clock or Clock(), 0

    def has_time(self) -> bool:
        return self._clock.left(_REFINING) > 0

    def take(self) -> bool:
        """Whether one more may be made, which is then counted."""
        if self._taken == self._trials or not self.has_time():
            return False
        self._taken += 1
        return True

    def __str__(self) -> str:
        if not self._taken:
            return "searching for a fix"
        return f"trial {self._taken}" + ("" if self._trials is None else f" of at most {self._trials}")
