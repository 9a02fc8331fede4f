"""Collecting the rows of a run, in the one process that reports."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import pytest

from numerics._support.errors import NumericsError
from numerics._support.outputs import write_output
from numerics.pytest_plugin import options, transport
from numerics.pytest_plugin.cases import split_id
from numerics.reporting.publishing import is_on_github, publish

Row = dict[str, Any]
_DIED = "the pytest worker died"
_STOPPED = pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR


class Summary:
    """The hooks that gather the rows, print them and write the reports."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._rows: dict[str, list[Row]] = defaultdict(list)
        self._unanswered: dict[str, Row | None] = {}
        """For each test under way, the row that stands for it until it has a result."""
        self._places: dict[int, Row] = {}
        """The file and the line of each result's test, by the row's id."""
        self._problems: list[str] = []
        self._written: list[str] = []
        self._ending: Row = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for kind, row in transport.rows_of(report):
            if kind == "started":
                self._unanswered[report.nodeid] = row
                continue
            self._rows[kind].append(row)
            if kind == "results":
                self._unanswered[report.nodeid] = None
                file, line, _ = report.location
                self._places[id(row)] = {"file": str(self._config.rootpath / file), "line": (line or 0) + 1}
        if report.when not in ("setup", "call", "teardown"):  # The xdist worker died, and sent nothing.
            self._crashed(report.nodeid)
        elif report.failed and (blank := self._unanswered.get(report.nodeid)) and blank["name"]:
            error = getattr(getattr(report.longrepr, "reprcrash", None), "message", report.longreprtext)
            self._rows["results"].append(
                blank | {"stage": "capture", "reason": " ".join(error.split())[:400]}
            )
            self._unanswered[report.nodeid] = None
        if report.when == "teardown":
            self._unanswered.pop(report.nodeid, None)

    def _crashed(self, nodeid: str) -> None:
        from numerics.pytest_plugin.portability.records import UNKNOWN, Assessment, verdict_row
        from numerics.pytest_plugin.rows import unanswered

        case, backend = split_id(nodeid, options.choices(self._config).backends)
        row = self._unanswered.pop(nodeid, unanswered(case, backend) if backend else None)
        if row:
            self._rows["results"].append(row | {"reason": _DIED})
        if questions := options.questions(self._config) or (["portability"] if row and row["name"] else []):
            unknown = dict.fromkeys(questions, Assessment(UNKNOWN, reason=_DIED))
            self._rows["tests"].append(verdict_row(nodeid, unknown))

    def results(self) -> list[Row]:
        return sorted(self._rows["results"], key=lambda row: (row["case"], row["backend"], row["dtype"]))

    def tests(self) -> list[Row]:
        return sorted(self._rows["tests"], key=lambda row: row["id"])

    def files(self) -> list[Row]:
        """Each worker reports on the files that it read."""
        distinct = {(row["file"], row["not_used"] or ""): row for row in self._rows["known_failure_files"]}
        return [distinct[key] for key in sorted(distinct)]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.OK and any(file["unmatched"] for file in self.files()):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        is_stopped = session.exitstatus in _STOPPED or bool(session.shouldfail or session.shouldstop)
        self._ending = {"exit_status": int(session.exitstatus), "interrupted": is_stopped}
        for name in options.REPORTS:
            path = options.output_path(self._config, f"numerics_{name}")
            try:
                if path or (
                    name == "markdown" and self._rows["results"] and "GITHUB_STEP_SUMMARY" in os.environ
                ):
                    self._write(name, path)
                    self._written += [str(path)] if path else []
            except NumericsError as error:
                self._problems.append(str(error))
                session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def _write(self, name: str, path: Path | None) -> None:
        import json

        from numerics.reporting.grid import grid_page
        from numerics.reporting.markdown import report_markdown

        whole = self._document()
        if name == "markdown":
            publish(report_markdown(whole), path)
        elif path:
            text = grid_page(whole) if name == "html" else json.dumps(whole, indent=2, allow_nan=False) + "\n"
            write_output(path, options.REPORTS[name], text)

    def _document(self) -> Row:
        from numerics.reporting.documents import document

        chosen = options.choices(self._config)
        content = {"policy": chosen.policy, "results": self.results(), "known_failure_files": self.files()}
        if self.tests() or options.questions(self._config):
            content["tests"] = self.tests()
        return document("pytest", content | self._ending, chosen.seed)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for problem in self._problems:
            terminalreporter.write_line(f"ERROR: {problem}", red=True)
        if results := self.results():
            from numerics.reporting.suite import suite_lines

            terminalreporter.section("numerics")
            is_tallied = "portability" in options.questions(self._config)  # With the tests', below.
            for text in suite_lines(results, self.files(), portability=not is_tallied):
                terminalreporter.write_line(text.plain)
            if is_on_github():
                from numerics.reporting.annotations import result_annotations

                for line in result_annotations(
                    {"results": [row | self._places.get(id(row), {}) for row in results]}
                ):
                    terminalreporter.write_line(line)
        for question in options.questions(self._config) if self.tests() else ():
            from numerics.pytest_plugin.portability.report import verdict_lines

            terminalreporter.section(f"numerics {question}")
            for text in verdict_lines(self.tests(), question):
                terminalreporter.write_line(text.plain)
        if self._written:
            terminalreporter.write_line(f"wrote {', '.join(self._written)}")
