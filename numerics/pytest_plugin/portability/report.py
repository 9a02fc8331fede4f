"""The verdicts on tests, on the terminal."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rich.text import Text

from numerics.pytest_plugin.portability.records import FLAGS, UNKNOWN
from numerics.reporting.comparison import simulation_lines
from numerics.reporting.text import field, safe, source

_UNKNOWN_SHOWN = 10


def finding_lines(test: str, verdict: str, details: Mapping[str, Any]) -> list[Text]:
    lines = [safe(f"{verdict} {test} ({details['basis']})"), field("why", details["reason"])]
    if details["op"]:
        lines.append(field("op", f"{details['op']}  {source(details['file'], details['line'])}".strip()))
    lines += simulation_lines(details)
    return [*lines, field("remedy", details["remedy"])] if details["remedy"] else lines


def verdict_lines(rows: Sequence[Mapping[str, Any]], question: str) -> list[Text]:
    """Counts, then each flagged test, then the commonest reasons for `unknown`."""
    found = [(row, row if question == "portability" else row["sensitivity_details"]) for row in rows]
    counts = Counter(row[question] for row in rows)
    bases = " and ".join(sorted({details["basis"] for _, details in found}))
    lines = [safe(f"{', '.join(f'{count} {word}' for word, count in sorted(counts.items()))} ({bases})")]
    for row, details in found:
        if row[question] in FLAGS or details["remedy"]:
            lines += finding_lines(row["id"], row[question], details)
            lines += [field("accepted", row["accepted"])] if row["accepted"] else []
    reasons: dict[str, list[str]] = {}
    for row, details in found:
        if row[question] == UNKNOWN and not details["remedy"]:
            reasons.setdefault(details["reason"], []).append(row["id"])
    for reason, tests in sorted(reasons.items(), key=lambda entry: (-len(entry[1]), entry[0]))[
        :_UNKNOWN_SHOWN
    ]:
        others = f" and {len(tests) - 1} more" if len(tests) > 1 else ""
        lines.append(safe(f"unknown {tests[0]}{others}: {reason}"))
    return lines
