"""The verdicts on a test."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numerics.reporting.documents import plain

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


@dataclass(frozen=True)
class Objection:
    """What CUDA does with a call instead of what the CPU did, arithmetic aside."""

    reason: str
    """It follows the op's name."""
    remedy: str
    source: str
    is_certain: bool = True
    lacks_kernel: bool = False


def verdict_row(test: str, findings: Mapping[str, Assessment], accepted: str | None = None) -> dict[str, Any]:
    """A test's row in the JSON, from its findings by question."""
    row: dict[str, Any] = {"id": test, "accepted": accepted}
    for question, finding in findings.items():
        details = plain(finding)
        row[question] = details.pop("verdict")
        row |= details if question == "portability" else {"sensitivity_details": details}
    return row
