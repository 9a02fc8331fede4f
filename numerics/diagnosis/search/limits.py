"""What a search may spend. It is counted in trials, so that a seed gives one answer on any machine."""

import math
import time
from dataclasses import dataclass

from numerics._support.errors import NumericsError
from numerics.model.program.nodes import info
from numerics.model.program.program import Program
from numerics.runners.sessions.observations import DEFAULT_BUDGET

_FEWEST_TRIALS, _MOST_TRIALS = 16, 256
_BYTES_IN_ALL = 1 << 35
"""By default, the trials together read and write about this much."""
_NODE_BYTES = 1 << 19
"""An op of a file takes as long as this many bytes do, however small it is. A file may have thousands."""


@dataclass(frozen=True)
class Limits:
    """The bytes, seconds and trials that the user allows."""

    memory: int = DEFAULT_BUDGET
    seconds: float | None = None
    trials: int | None = None

    @classmethod
    def of(cls, memory_mib: float | None, seconds: float | None, trials: int | None = None) -> "Limits":
        for name, value in (("memory budget", memory_mib), ("search time", seconds)):
            if value is not None and not 0 < value < math.inf:
                raise NumericsError(f"the {name} is {value!r}. Give a positive number.")
        if trials is not None and (not isinstance(trials, int) or trials < 0):
            raise NumericsError(f"the number of trials is {trials!r}. Give a whole number, from 0 up.")
        return cls(int(memory_mib * 2**20) if memory_mib else cls.memory, seconds, trials)

    def budget(self, program: Program) -> "Budget":
        if self.trials is not None or self.seconds is not None:
            return Budget(self.trials, self.seconds)
        size = sum(max(info(node).size, _NODE_BYTES if program.file else 0) for node in program.ops())
        size += sum(weight.nbytes for weight in program.weights.tensors())
        return Budget(min(max(_BYTES_IN_ALL // (size + 1), _FEWEST_TRIALS), _MOST_TRIALS), None)


class Budget:
    """The trials that only confirm a culprit or shrink a fix. Those that find one are not counted."""

    def __init__(self, trials: int | None, seconds: float | None) -> None:
        self._trials, self._seconds = trials, seconds
        self._taken, self._start = 0, math.inf

    def has_time(self) -> bool:
        """The clock starts when it is first asked."""
        self._start = min(self._start, now := time.monotonic())
        return self._seconds is None or now - self._start < self._seconds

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
