"""The verdicts on a test."""

from dataclasses import dataclass

PORTABLE, NON_PORTABLE, ORDER_SENSITIVE, UNKNOWN = "portable", "non-portable", "order-sensitive", "unknown"
MAY_DIFFER = "may-differ"
SENSITIVE, INSENSITIVE, NOT_APPLICABLE = "sensitive", "insensitive", "not-applicable"
FLAGS = (NON_PORTABLE, ORDER_SENSITIVE, INSENSITIVE)


@dataclass(frozen=True)
class Assessment:
    """A test's portability or sensitivity, with the op that decides it."""

    verdict: str
    basis: str = "simulated"
    reason: str | None = None
    op: str | None = None
    file: str | None = None
    line: int | None = None
    remedy: str | None = None
    evidence: tuple[dict[str, str], ...] = ()
    """The simulated rules behind the op, and how well each is known."""
