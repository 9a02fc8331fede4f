"""Lint findings as workflow commands, which GitHub Actions shows on the lines of a pull request."""

import re

from numerics.linting.records import LintReport
from numerics.reporting.locations import full_message, place_of, project_path, project_root, target_file
from numerics.reporting.text import safe

_COMMANDS = {"error": "error", "warning": "warning", "note": "notice"}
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


def _command(name: str, title: str, message: str, file: str | None, line: int | None) -> str:
    properties = {"file": file, "line": file and line, "title": f"numerics: {title}"}
    listed = ",".join(f"{key}={_escaped(value, _IN_PROPERTY)}" for key, value in properties.items() if value)
    return f"::{name} {listed}::{_escaped(message, _IN_MESSAGE)}"


def _escaped(text: object, special: str) -> str:
    return safe(re.sub(f"[{special}]", lambda match: f"%{ord(match[0]):02X}", str(text))).plain
