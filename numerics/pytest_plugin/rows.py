"""What the plugin adds to each result."""

from dataclasses import dataclass
from typing import Any

from numerics.diagnosis.records import Culprit, Fix
from numerics.reference.judge.records import INCONCLUSIVE, Result
from numerics.reporting.documents import plain


@dataclass(frozen=True)
class Notes:
    """The keys of a row beside those of its result."""

    op: str
    """Its row in the grid."""
    name: str | None = None
    """The id of a suite case."""
    replay: str | None = None
    diagnose: str | None = None
    portability: str | None = None
    portability_basis: str | None = None
    flag: str | None = None
    """Why the case is no fair test of a backend."""
    excused: bool = False
    """Whether it did not pass, and the flag keeps that from being counted."""
    known_failure: str | None = None
    mismatch: str | None = None
    """How it differs from its known failure."""
    culprits: tuple[Culprit, ...] = ()
    fix: Fix | None = None
    """These two are filled under `--numerics-diagnose`."""


def row_of(result: Result, notes: Notes) -> dict[str, Any]:
    return dict(plain(result) | plain(notes))


def function_of(case: str) -> str:
    return case.partition("[")[0].partition("::")[2] or case


def unanswered(
    case: str, backend: str, dtype: str = "unknown", basis: str = "measured", notes: Notes | None = None
) -> dict[str, Any]:
    """The row of a test that ended before its check did."""
    return row_of(
        Result(case, backend, dtype, None, INCONCLUSIVE, "run", basis), notes or Notes(function_of(case))
    )
