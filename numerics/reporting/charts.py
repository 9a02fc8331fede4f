"""The geometry of the diagnosis page's charts."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

WIDTH, HEIGHT, LEFT, TOP, BOTTOM = 960, 260, 56, 26, 20


@dataclass(frozen=True)
class Axes:
    """Ops from left to right, and a logarithmic scale upwards."""

    count: int
    low: int
    high: int

    @classmethod
    def around(cls, count: int, values: Iterable[float], most_decades: int = 24) -> "Axes":
        logs = [math.log10(value) for value in values if 0 < value < math.inf] or [0.0]
        high = math.floor(max(logs)) + 1
        return cls(count, max(math.ceil(min(logs)) - 1, high - most_decades), high)

    def x(self, index: int) -> float:
        return round(LEFT + (WIDTH - LEFT - 12) * (index + 0.5) / max(self.count, 1), 1)

    def y(self, value: float) -> float:
        """Zero sits on the floor, and NaN and inf on the ceiling."""
        log = self.high if not value < math.inf else math.log10(value) if value > 0 else self.low
        share = min(max((log - self.low) / (self.high - self.low), 0), 1)
        return round(HEIGHT - BOTTOM - share * (HEIGHT - BOTTOM - TOP), 1)

    def ticks(self) -> list[tuple[float, str]]:
        step = math.ceil((self.high - self.low) / 8)
        return [(self.y(10.0**power), f"1e{power}") for power in range(self.high, self.low - 1, -step)]

    def line(self, values: Iterable[float]) -> str:
        return " ".join(f"{self.x(index)},{self.y(value)}" for index, value in enumerate(values))
