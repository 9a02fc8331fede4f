"""Collecting the rows of a run, in the one process that reports."""

from collections import Counter, defaultdict
from typing import Any

import pytest

from numerics._errors import NumericsError
from numerics.pytest_plugin import options, transport
from numerics.pytest_plugin.cases import split_id

Row = dict[str, Any]
_SHOWN = 20


class Summary:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._rows: dict[str, list[Row]] = defaultdict(list)
        self._problem: str | None = None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for kind, row in transport.rows_of(report):
            self._rows[kind].append(row)
        if report.when not in ("setup", "call", "teardown"):  # The xdist worker died, and sent nothing.
            self._crashed(report.nodeid)

    def _crashed(self, nodeid: str) -> None:
        from numerics.comparison.records import INCONCLUSIVE, Result
        from numerics.portability.records import UNKNOWN, Finding
        from numerics.reporting.documents import plain

        if questions := options.questions(self._config):
            unknown = plain(Finding(UNKNOWN, reason="the pytest worker died"))
            verdicts = dict.fromkeys(questions, unknown.pop("verdict"))
            self._rows["tests"].append({"id": nodeid, "accepted": None, **verdicts, **unknown})
        case, backend = split_id(nodeid, options.choices(self._config).backends)
        if backend:
            result = Result(
                case,
                backend,
                "unknown",
                None,
                INCONCLUSIVE,
                "run",
                "measured",
                reason="the pytest worker died",
            )
            self._rows["results"].append(plain(result) | {"known_failure": None})

    def results(self) -> list[Row]:
        return sorted(self._rows["results"], key=lambda row: (row["case"], row["backend"], row["dtype"]))

    def tests(self) -> list[Row]:
        return sorted(self._rows["tests"], key=lambda row: row["id"])

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if path := options.output_path(self._config, "numerics_json"):
            from numerics.reporting.documents import write_document

            content = {"results": self.results()} | (
                {"tests": self.tests()} if options.questions(self._config) else {}
            )
            try:
                write_document(path, "pytest", content, options.choices(self._config).seed)
            except NumericsError as error:
                self._problem, session.exitstatus = str(error), pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._problem:
            terminalreporter.write_line(f"ERROR: {self._problem}", red=True)
        if results := self.results():
            terminalreporter.section("numerics")
            for line in _result_lines(results):
                terminalreporter.write_line(line)
        for question in options.questions(self._config) if self.tests() else ():
            from numerics.reporting.portability import verdict_lines

            terminalreporter.section(f"numerics {question}")
            for text in verdict_lines(self.tests(), question):
                terminalreporter.write_line(text.plain)


def _result_lines(results: list[Row]) -> list[str]:
    from numerics.reporting.text import as_plain, percent, safe, table

    groups: dict[tuple[str, str, str], list[Row]] = defaultdict(list)
    for row in results:
        groups[row["backend"], row["dtype"], row["basis"]].append(row)
    rows = []
    for key, group in sorted(groups.items()):
        counts = Counter("known" if row["known_failure"] else row["verdict"] for row in group)
        used = [float(row["tolerance_used"]) for row in group if row["verdict"] == "pass"]
        tally = [counts[word] for word in ("pass", "fail", "inconclusive", "known")]
        rows.append([*key, *tally, percent(max(used)) if used else "-"])
    lines = table(
        ("backend", "dtype", "basis", "pass", "fail", "inconclusive", "known", "most tolerance used"), rows
    )
    open_rows = [row for row in results if row["verdict"] != "pass" and not row["known_failure"]]
    lines += [
        safe(f"{r['verdict']} {r['case']} on {r['backend']}: {r['reason']}") for r in open_rows[:_SHOWN]
    ]
    if len(open_rows) > _SHOWN:
        lines.append(safe(f"and {len(open_rows) - _SHOWN} more, listed by --numerics-json"))
    return as_plain(lines).splitlines()
