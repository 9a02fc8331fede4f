"""A report as Markdown for a reviewer: what fails first, and the rest folded away."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from numerics._support.errors import counted
from numerics._support.output_kinds import MARKDOWN_MARK
from numerics.reporting.changes import Difference, Row, label_of, summary_of, version_texts
from numerics.reporting.text import number, safe, source

_IN_FULL, _ROWS, _CULPRITS, _LONGEST = 10, 200, 3, 600
_FLAGS = {"non-portable", "order-sensitive", "insensitive"}
_MARKUP = re.compile(
    r"[&<>\\`*\[\]|~$@#!]|(?<![^\W_])_|_(?![^\W_])|:(?=[/\w+-]+:|//)|(?<=www)\.", re.IGNORECASE
)


def report_markdown(report: Row) -> str:
    """Of the JSON of `compare`, `diagnose` or pytest."""
    rows = report["results"]
    open_rows = sorted(filter(is_against, rows), key=lambda row: row["verdict"] != "fail")
    flagged = [test for test in report.get("tests", ()) if is_flagged(test)]
    counts = Counter(
        row["verdict"] if is_against(row) or row["verdict"] == "pass" else "known" for row in rows
    )
    tally = ", ".join(
        f"{counts[word]:,} {word}" for word in ("fail", "inconclusive", "known", "pass") if counts[word]
    )
    word = report.get("verdict") or next(
        (row["verdict"] for row in open_rows), "pass" if rows else "nothing was checked"
    )
    lines = [f"## Numerics: {word}", f"{tally or 'No results'}, under the policy {_text(report['policy'])}."]
    lines += ["The run was stopped, and this is what it had finished."] if report.get("interrupted") else []
    for row in open_rows[:_IN_FULL]:
        # A diagnosis is that of its first result that did not pass.
        facts = _facts(row, row if "culprits" in row else report if row is open_rows[0] else {})
        lines += [f"### {row['verdict']}: {_text(title_of(row))}", "\n".join(f"- {fact}" for fact in facts)]
    if len(open_rows) > _IN_FULL:
        lines += _folded(
            f"{len(open_rows) - _IN_FULL:,} more that did not pass", _results(open_rows[_IN_FULL:])
        )
    if rest := [row for row in rows if not is_against(row)]:
        lines += _folded(f"{counted(len(rest), 'result')} with nothing against them", _results(rest))
    if flagged:
        cells = ((test["id"], test.get("reason")) for test in flagged)
        lines += _folded(f"{counted(len(flagged), 'test')} flagged", _table(("Test", "Why"), cells))
    if warnings := report.get("warnings"):
        lines += _folded(counted(len(warnings), "warning"), "\n".join(f"- {_text(one)}" for one in warnings))
    return _joined([*lines, *_folded("Versions", _table(("Package", "Version"), report["versions"].items()))])


def difference_markdown(found: Difference) -> str:
    lines = [f"## Numerics diff: {found.verdict}", f"{summary_of(found)}."]
    lines += [
        f"Versions: {', '.join(map(_text, version_texts(found))) or 'the same'}.",
        *map(_text, found.notes),
    ]
    for fails in (True, False):
        cells = [
            (change.title, change.kind, change.reason) for change in found.changes if change.fails == fails
        ]
        table = _table(("Case", "Change", "What"), cells)
        lines += (
            [] if not cells else [table] if fails else _folded(f"{len(cells):,} that fail nothing", table)
        )
    return _joined(lines)


def is_against(row: Row) -> bool:
    """Whether a result fails its run. A known or an excused failure does not, and an unexpected pass does."""
    is_spared = row.get("known_failure") or row.get("excused")
    return bool(row.get("mismatch")) or not (row["verdict"] == "pass" or is_spared)


def is_flagged(test: Row) -> bool:
    return not test.get("accepted") and not _FLAGS.isdisjoint(
        (test.get("portability"), test.get("sensitivity"))
    )


def title_of(row: Row) -> str:
    basis = "" if row["basis"] == "measured" else f", {row['basis']}"
    case = " ".join(filter(None, (row["case"], row.get("module"))))
    return f"{case} on {label_of(row)}, {row['dtype']}{basis}"


def culprit_words(culprit: Row) -> str:
    op = f"{culprit['op_type']} {culprit['node']}" if culprit.get("op_type") else culprit["op"]
    status = "confirmed" if culprit["confirmed"] else "unconfirmed"
    module = culprit["module"] or "(root)"
    return f"{culprit['cause']} in {op}, module {module} ({status}): {culprit['evidence']}"


def _facts(row: Row, diagnosis: Row) -> Iterator[str]:
    yield _text(row["reason"] or row.get("mismatch"))
    if math.isfinite(error := float(row["relative_l2"])):
        yield f"Relative L2 {number(error)} against float64" + (
            f"; the {row['blame']} is to blame" if row.get("blame") else ""
        )
    for found in row.get("found") or ():
        yield f"Fails when {_text(found['inputs'])}" + (
            f", saved as {_text(found['file'])}" if found["file"] else ""
        )
    if items := [claim["item"] for claim in row.get("unchecked") or () if not claim["waived"]]:
        yield f"Unchecked: {_text(', '.join(items))}"
    for culprit in (culprits := diagnosis.get("culprits") or ())[:_CULPRITS]:
        place = source(culprit["file"], culprit["line"])
        yield f"**Culprit:** {_text(culprit_words(culprit))}" + (f" at {_text(place)}" if place else "")
    if len(culprits) > _CULPRITS:
        yield f"And {counted(len(culprits) - _CULPRITS, 'more culprit')}"
    if fix := diagnosis.get("fix"):
        parts = [f"{op['op']} in {op['module'] or '(root)'}: {op['action']}" for op in fix["ops"]]
        parts = list(dict.fromkeys(parts)) or [f"leave out {name}" for name in fix.get("skip", ())]
        yield f"**Fix** ({'verified' if fix['verified'] else 'not verified'}): {_text('; '.join(parts))}"
    yield from (f"Written to {_text(path)}" for path in diagnosis.get("written", ()))
    if row["verdict"] == "fail" and not culprits and (command := row.get("diagnose")):
        yield f"For the culprit and a fix, run {_text(command)}"


def _results(rows: Sequence[Row]) -> str:
    def cells(row: Row) -> tuple[object, ...]:
        error = float(row["relative_l2"])
        waived = [f"waived {claim['item']}" for claim in row.get("unchecked") or () if claim["waived"]]
        explored = [f"{row['explored']:,} calls explored"] if row.get("explored") else []
        note = (
            row.get("known_failure")
            or row["reason"]
            or "; ".join([*explored, *waived, *row.get("notes", ())])
        )
        return title_of(row), row["verdict"], number(error) if math.isfinite(error) else "", note

    return _table(("Case", "Verdict", "Relative L2", "Note"), map(cells, rows))


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(_text, row)) + " |" for row in rows]
    more = [f"\nAnd {len(lines) - _ROWS:,} more, in the JSON."] if len(lines) > _ROWS else []
    return "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines[:_ROWS], *more])


def _folded(title: str, body: str) -> list[str]:
    return [f"<details><summary>{title}</summary>", body, "</details>"]


def _joined(blocks: Sequence[str]) -> str:
    return "\n\n".join([*blocks, MARKDOWN_MARK]) + "\n"


def _text(value: object) -> str:
    """On one line, and inside a `code` element, where a code host makes no mention or link of it."""
    line = " ".join(safe(value or "").plain.split())
    line = line if len(line) <= _LONGEST else line[:_LONGEST] + "..."
    return line and f"<code>{_MARKUP.sub(lambda match: f'&#{ord(match[0])};', line)}</code>"
