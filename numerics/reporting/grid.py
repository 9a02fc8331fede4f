"""The results of a pytest run as one offline HTML page, with no script in it."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numerics._support.formats.floats import FORMATS
from numerics.reporting import suite
from numerics.reporting.suite import Row, standing
from numerics.reporting.templates import rendered

_WORST_FIRST = ("fail", "inconclusive", "known", "flagged", "pass")


@dataclass(frozen=True)
class Cell:
    """The cases of one op, on one backend, in one dtype."""

    standing: str
    counts: Counter[str]
    used: float
    """The largest share of its tolerance that a case of that standing used. NaN where none ran."""
    first: int | None
    """The number of the first result that has a note below the grid."""
    flagged: bool
    stale: bool
    wider: bool
    """Whether a case ran in another precision than the one asked for."""


def _cell(rows: Sequence[tuple[int, Row]]) -> Cell:
    counts = Counter(standing(row) for _, row in rows)
    worst = next(word for word in _WORST_FIRST if counts[word])
    shares = [float(row["tolerance_used"]) for _, row in rows if standing(row) == worst]
    return Cell(
        worst,
        counts,
        max((share for share in shares if not math.isnan(share)), default=math.nan),
        next((number for number, row in rows if _is_noted(row)), None),
        any(row["flag"] for _, row in rows),
        any(row["mismatch"] for _, row in rows),
        any(row["ran_dtype"] not in (None, row["dtype"]) for _, row in rows),
    )


def _is_noted(row: Row) -> bool:
    return bool(row["verdict"] != "pass" or row["flag"] or row["mismatch"])


def _dtype_order(dtype: str) -> tuple[int, str]:
    return -FORMATS[dtype].precision if dtype in FORMATS else 0, dtype


def grid_page(document: Mapping[str, Any]) -> str:
    """`document` is the JSON of the run."""

    def order(row: Row) -> tuple[Any, ...]:
        rank = 0 if row["mismatch"] else _WORST_FIRST.index(standing(row))
        return rank, row["op"], row["backend"], _dtype_order(row["dtype"]), row["case"]

    results = list(enumerate(sorted(document["results"], key=order)))
    groups: dict[tuple[str, str, str], list[tuple[int, Row]]] = defaultdict(list)
    for number, row in results:
        groups[row["op"], row["backend"], row["dtype"]].append((number, row))
    cells = {key: _cell(rows) for key, rows in groups.items()}
    columns = {
        backend: sorted({dtype for _, own, dtype in cells if own == backend}, key=_dtype_order)
        for backend in sorted({backend for _, backend, _ in cells})
    }
    return rendered(
        "grid.html.j2",
        document=document,
        suite=suite,
        ops=sorted({op for op, _, _ in cells}),
        quiet={op for op, _, _ in cells}
        - {op for (op, _, _), cell in cells.items() if cell.first is not None},
        columns=columns,
        bases={
            name: sorted({row["basis"] for _, row in results if row["backend"] == name}) for name in columns
        },
        cells=cells,
        noted=[(number, row) for number, row in results if _is_noted(row)],
    )
