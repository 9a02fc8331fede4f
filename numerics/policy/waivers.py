"""A policy's acceptance of a claim that cannot be checked."""

import fnmatch
import itertools
from dataclasses import dataclass

from numerics.policy.rules import Origin


@dataclass(frozen=True)
class Waiver:
    """One item of one `[[waiver]]`."""

    item: str
    """The claim's name, or a pattern with `*`."""
    backends: tuple[str, ...]
    """Patterns for the backends and candidates that it holds on. With none, it holds on all."""
    reason: str
    origin: Origin

    def covers(self, *names: str | None) -> bool:
        pairs = itertools.product(filter(None, names), self.backends)
        return not self.backends or any(fnmatch.fnmatchcase(name, pattern) for name, pattern in pairs)

    def includes(self, other: "Waiver") -> bool:
        """Whether it accepts all that the other does."""
        is_wider = not self.backends or (bool(other.backends) and all(map(self.covers, other.backends)))
        return is_wider and (self.item == other.item or fnmatch.fnmatchcase(other.item, self.item))

    def describe(self) -> str:
        return f"{self.item} on {', '.join(self.backends)}" if self.backends else self.item
