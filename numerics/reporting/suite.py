"""The results of a pytest run, on the terminal. They are the rows of its JSON."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from rich.text import Text

from numerics.reporting.text import percent, safe, table

Row = Mapping[str, Any]
STANDINGS = ("pass", "fail", "inconclusive", "known", "flagged")
UNEXPECTED_PASS, DIFFERENT_FAILURE = "unexpected pass", "different failure"
_SHOWN = 20


def standing(row: Row) -> str:
    """The verdict, unless that is not counted against the backend."""
    return "known" if row["known_failure"] else "flagged" if row["excused"] else str(row["verdict"])


def title(row: Row) -> str:
    return f"{row['name']} in {row['dtype']}" if row["name"] else str(row["case"])


def tallies(results: Sequence[Row]) -> list[list[Any]]:
    """For each backend, dtype and basis: the count of each standing, and the most that a pass used."""
    groups: dict[tuple[str, str, str], list[Row]] = defaultdict(list)
    for row in results:
        groups[row["backend"], row["dtype"], row["basis"]].append(row)
    rows = []
    for key, group in sorted(groups.items()):
        counts = Counter(map(standing, group))
        used = [float(row["tolerance_used"]) for row in group if row["verdict"] == "pass"]
        rows.append([*key, *(counts[word] for word in STANDINGS), percent(max(used)) if used else "-"])
    return rows


def portability_line(results: Sequence[Row]) -> str | None:
    cases = {row["case"]: row for row in results if row["portability"]}.values()
    if not cases:
        return None
    counts = Counter(row["portability"] for row in cases)
    bases = " and ".join(sorted({row["portability_basis"] for row in cases}))
    return f"portability: {', '.join(f'{count} {word}' for word, count in sorted(counts.items()))} ({bases})"


def file_notes(files: Sequence[Row]) -> list[str]:
    """The entries that name no case, and the files that were passed over where none took their place."""
    served = {(file["backend"], file["shipped"]) for file in files if not file["not_used"]}
    notes = [
        f"{file['file']}: the entry {name} names no case" for file in files for name in file["unmatched"]
    ]
    return notes + [
        f"{file['file']} is not used: {file['not_used']}"
        for file in files
        if file["not_used"] and (file["backend"], file["shipped"]) not in served
    ]


def suite_lines(results: Sequence[Row], files: Sequence[Row], portability: bool = True) -> list[Text]:
    lines = table(("backend", "dtype", "basis", *STANDINGS, "most tolerance used"), tallies(results))
    counted = [row for row in results if standing(row) in ("fail", "inconclusive")]
    flagged = {row["case"]: row for row in results if row["flag"]}.values()
    groups = (
        [f"{r['verdict']} {r['case']} on {r['backend']}: {r['reason']}" for r in counted],
        [f"{r['mismatch']}: {r['case']} on {r['backend']}" for r in results if r["mismatch"]],
        list(filter(None, [portability and portability_line(results)])),
        [f"flagged {title(r)}: {r['flag']}" for r in flagged],
        file_notes(files),
    )
    for group in groups:
        lines += map(safe, group[:_SHOWN])
        if len(group) > _SHOWN:
            lines.append(safe(f"and {len(group) - _SHOWN} more, listed by --numerics-json"))
    return lines
