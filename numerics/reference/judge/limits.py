"""An observed figure beside its limit."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    """One comparison with a limit."""

    used: float
    """The share of the limit; above 1 fails."""
    text: str
    doubt: str | None = None
    """Why it shows nothing, though it does not fail."""

    @property
    def holds(self) -> bool:
        return self.used <= 1


def share(observed: float, allowed: float) -> float:
    if math.isnan(observed) or math.isnan(allowed):
        return math.inf
    return observed / allowed if allowed else math.inf if observed else 0.0


def worst_check(checks: list[Check]) -> Check:
    """The first that fails, or else the closest to failing."""
    return next((check for check in checks if not check.holds), max(checks, key=lambda check: check.used))
