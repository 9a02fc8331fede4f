"""A report as Markdown for a reviewer: what fails first, and the rest folded away."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from numerics._support.errors import counted
from numerics._support.output_kinds import MARKDOWN_MARK
from numerics.diagnosis.names import abridged
from numerics.reporting.changes import Difference, Row, is_against, label_of, summary_of, versions_of
from numerics.reporting.diagnosis import edited_lines
from numerics.reporting.text import number, safe, source

_IN_FULL, _ROWS, _CULPRITS, _LONGEST = 10, 200, 3, 600
_FLAGS = {"non-portable", "order-sensitive", "insensitive"}
_MARKUP = re.compile(
    r"[&<>\\`*\[\]|~$@#!]|(?<![^\W_])_|_(?![^\W_])|:(?=[/\w+-]+:|//)|(?<=www)\.", re.IGNORECASE
)


def report_markdown(report: Row, steps: Sequence[str] = ()) -> str:
    """Of the JSON of `compare`, `diagnose` or pytest. `steps` are the lines that say what to do next."""
    rows, tests = report["results"], report.get("tests", ())
    open_rows = sorted(filter(is_against, rows), key=lambda row: row["verdict"] != "fail")
    flagged = [test for test in tests if is_flagged(test)]
    counts = Counter(
        row["verdict"] if is_against(row) or row["verdict"] == "pass" else "known" for row in rows
    )
    tally = ", ".join(
        f"{counts[word]:,} {word}" for word in ("fail", "inconclusive", "known", "pass") if counts[word]
    )
    word, doubt = _standing(report, open_rows)
    if tests and not rows:
        words = Counter(test[key] for test in tests for key in ("portability", "sensitivity") if key in test)
        tally = ", ".join(f"{count:,} {name}" for name, count in sorted(words.items()))
        word = word if doubt else f"{counted(len(flagged), 'test')} flagged"
    lines = [f"## Numerics: {word}", f"{tally or 'No results'}, under the policy {_text(report['policy'])}."]
    lines += doubt
    for row in open_rows[:_IN_FULL]:
        # A diagnosis is that of its first result that did not pass.
        facts = _facts(row, row if "culprits" in row else report if row is open_rows[0] else {})
        lines += [f"### {row['verdict']}: {_text(title_of(row))}", "\n".join(f"- {fact}" for fact in facts)]
    lines += [f"Note: {_text(note)}" for note in report.get("notes", ())]
    for why, what in zip(steps[::2], steps[1::2], strict=True):
        lines += [f"**Next:** {_text(why.removeprefix('next: '))}", _text(what)]
    if len(open_rows) > _IN_FULL:
        lines += _folded(
            f"{len(open_rows) - _IN_FULL:,} more that did not pass", _results(open_rows[_IN_FULL:])
        )
    if rest := [row for row in rows if not is_against(row)]:
        lines += _folded(f"{len(rest):,} passed, or known not to", _results(rest))
    if flagged:
        table = _table(("Flagged test", "Why"), ((test["id"], _why_flagged(test)) for test in flagged))
        lines += _folded(f"{counted(len(flagged), 'test')} flagged", table) if rows else [table]
    if warnings := report.get("warnings"):
        lines += _folded(counted(len(warnings), "warning"), "\n".join(f"- {_text(one)}" for one in warnings))
    return _joined([*lines, *_folded("Versions", _table(("Package", "Version"), report["versions"].items()))])


def _standing(report: Row, open_rows: Sequence[Row]) -> tuple[str, list[str]]:
    """The word for the whole run, and what its results do not show. A failed run of pytest is no pass."""
    word = "pass" if report["results"] else "nothing was checked"
    doubt = ["The run was stopped, and this is what it had finished."] if report.get("interrupted") else []
    if report.get("exit_status") and report["results"] and not (open_rows or doubt):
        doubt = ["pytest failed, so a test may have ended before its check. See pytest's own output."]
    word = open_rows[0]["verdict"] if open_rows else "inconclusive" if doubt else word
    is_unexpected = word == "pass" and bool(open_rows)
    return report.get("verdict") or ("unexpected pass" if is_unexpected else word), doubt


def _why_flagged(test: Row) -> str:
    reasons = {"portability": test, "sensitivity": test.get("sensitivity_details", {})}
    return "; ".join(f"{test[key]}: {at['reason']}" for key, at in reasons.items() if test.get(key) in _FLAGS)


def difference_markdown(found: Difference) -> str:
    lines = [f"## Numerics diff: {found.verdict}", f"{summary_of(found)}."]
    lines += [f"Versions: {_text(versions_of(found))}", *map(_text, found.notes)]
    for fails in (True, False):
        cells = [
            (change.title, change.kind, change.reason) for change in found.changes if change.fails == fails
        ]
        table = _table(("Case", "Change", "What"), cells)
        lines += (
            [] if not cells else [table] if fails else _folded(f"{len(cells):,} that fail nothing", table)
        )
    return _joined(lines)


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
        yield f"**Fix** ({'verified' if fix['verified'] else 'not verified'}): {_text(_fix_words(fix))}"
        edits = edited_lines(fix["source_change"] or "")
        for place, code in zip(edits[::2], edits[1::2], strict=True):
            yield f"Or edit {_text(place)} to {_text(code)}"
    yield from (f"Written to {_text(path)}" for path in diagnosis.get("written", ()))
    if row["verdict"] == "fail" and not culprits and (command := row.get("diagnose")):
        yield f"For the culprit and a fix, run {_text(command)}"


def _fix_words(fix: Row) -> str:
    modules: dict[tuple[str, str], list[str]] = {}
    for op in fix["ops"]:
        modules.setdefault((op["action"], op["op"]), []).append(op["module"])
    parts = [f"{action} for {op} in {', '.join(abridged(own))}" for (action, op), own in modules.items()]
    parts += [f"keep {name} uncast" for name in abridged(fix["modules"])]
    return "; ".join(parts or (f"leave out {name}" for name in fix["skip"]))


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
