"""Findings and failures as workflow commands, which GitHub Actions shows on the lines of a pull request."""

import re
from collections.abc import Iterator

from numerics.linting.records import LintReport
from numerics.reporting.changes import Difference, Row, is_against
from numerics.reporting.locations import full_message, place_of, project_path, project_root, target_file
from numerics.reporting.markdown import culprit_words, title_of
from numerics.reporting.text import safe

_COMMANDS = {"error": "error", "warning": "warning", "note": "notice"}
Place = tuple[str, int]
_IN_MESSAGE, _IN_PROPERTY = "%\r\n", "%\r\n:,"


def annotation_lines(report: LintReport) -> list[str]:
    """One line for each finding. No text of the user's can end a line, and so start a command."""
    root = project_root()
    lines = [
        _command(
            _COMMANDS[finding.severity], finding.rule, full_message(finding, root), *place_of(finding, root)
        )
        for finding in report.findings
    ]
    lines += [
        _command(
            "warning",
            "unused suppression",
            suppression.message,
            project_path(suppression.file, root),
            suppression.line,
        )
        for suppression in report.unused_suppressions
    ]
    for unchecked in report.unchecked:
        file = project_path(target_file(unchecked.target), root)
        lines.append(
            _command("warning", "not checked", f"{unchecked.target}: {unchecked.reason}", file, None)
        )
    return lines


def result_annotations(report: Row, origin: Place | None = None) -> Iterator[str]:
    """Each result that did not pass: on its culprits' lines, or else on that of its test or its factory."""
    root, rows = project_root(), list(filter(is_against, report["results"]))
    for row in rows:
        message = f"{title_of(row)}: {row['reason'] or row.get('mismatch')}"
        culprits = row.get("culprits") or (report.get("culprits", ()) if row is rows[0] else ())
        places = [(one, f"{message}\n{culprit_words(one)}") for one in culprits]
        places += [(op, f"{message}\n{op['reason']}") for op in row["ops"] if op["verdict"] == "fail"]
        own = {(project_path(one["file"], root), one["line"]): text for one, text in reversed(places)}
        own = {place: text for place, text in reversed(own.items()) if place[0]}
        file, line = (row["file"], row["line"]) if row.get("file") else origin or (None, None)
        if not (path := project_path(file, root)):
            path, line = project_path(target_file(row["case"].removeprefix("run:")), root), None
        for place, text in (own or {(path, line): places[0][1] if places else message}).items():
            yield _command("error", row["verdict"], text, *place)


def change_annotations(found: Difference) -> Iterator[str]:
    root = project_root()
    for change in (change for change in found.changes if change.fails):
        file = project_path(target_file(change.case.partition("::")[0]), root)
        yield _command("error", change.kind, f"{change.title}: {change.reason}", file, None)


def _command(name: str, title: str, message: str, file: str | None, line: int | None) -> str:
    properties = {"file": file, "line": file and line, "title": f"numerics: {title}"}
    listed = ",".join(f"{key}={_escaped(value, _IN_PROPERTY)}" for key, value in properties.items() if value)
    return f"::{name} {listed}::{_escaped(message, _IN_MESSAGE)}"


def _escaped(text: object, special: str) -> str:
    return safe(re.sub(f"[{special}]", lambda match: f"%{ord(match[0]):02X}", str(text))).plain
