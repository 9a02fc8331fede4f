"""Finding the entries of known failures that name no case, though a run may select only a few cases."""

import contextlib
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from numerics._support.errors import NumericsError
from numerics._support.files import package_data
from numerics.pytest_plugin import transport
from numerics.pytest_plugin.cases import backend_of, case_of, suite_case

if TYPE_CHECKING:
    from numerics.pytest_plugin.known import ListedFile

NAME = "numerics-unmatched"


class Unmatched:
    """A plugin in each process that collects tests. It sees them before any is deselected."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._children: dict[str, list[pytest.Item | pytest.Collector]] = {}
        self._reported: set[str] = set()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if report.passed and report.result:
            self._children[report.nodeid] = list(report.result)
        return report

    def report(self, item: pytest.Item, sources: list["ListedFile"]) -> None:
        """Say what became of one backend's files, with the first test that reads them."""
        for source in sources:
            if source.name not in self._reported:
                self._reported.add(source.name)
                missing = [] if source.other_version else list(self._missing(source))
                row: dict[str, Any] = {"file": source.name, "backend": source.file.backend}
                row |= {
                    "shipped": source.package_data,
                    "not_used": source.other_version,
                    "unmatched": missing,
                }
                transport.post(item, "known_failure_files", row)

    def _missing(self, source: "ListedFile") -> Iterator[str]:
        from numerics.pytest_plugin.known_files import fits

        items = [
            other for found in self._children.values() for other in found if isinstance(other, pytest.Item)
        ]
        ids = [case_of(other, name) for other in items if (name := backend_of(other))]
        cases = set()
        for item in items:
            with contextlib.suppress(NumericsError):  # A wrong mark fails its own test.
                cases.update([(case.name, case.dtype)] if (case := suite_case(item)) else [])

        def names_a_case(pattern: str, dtypes: tuple[str, ...], among: set[tuple[str, str]]) -> bool:
            return any(fits(pattern, name) and dtype in (dtypes or [dtype]) for name, dtype in among)

        every: set[tuple[str, str]] = set()
        for entry in source.file.known_failure:
            for pattern in entry.case:
                test = pattern.rpartition("#")[0] if pattern.rpartition("#")[2].isdigit() else pattern
                if names_a_case(pattern, entry.dtype, cases) or any(fits(test, name) for name in ids):
                    continue
                if "::" in pattern:
                    gone = self._would_be_collected(pattern)
                else:
                    every = every or {(case.id, dtype) for case in _suite_cases() for dtype in case.dtypes}
                    gone = not names_a_case(pattern, entry.dtype, every)
                if gone:
                    yield f"{pattern} ({', '.join(entry.dtype)})" if entry.dtype else pattern

    def _would_be_collected(self, nodeid: str) -> bool:
        """Whether this run would have seen such a test, if there were one."""
        file, *parts = nodeid.partition("[")[0].split("::")
        if file not in self._children:
            roots = self._config.rootpath, package_data("suites").parent
            return "*" not in file and not any((root / file).exists() for root in roots)
        parent = file
        for part in parts[:-1]:
            inner = f"{parent}::{part}"
            if inner not in self._children:
                return "*" not in part and all(item.nodeid != inner for item in self._children[parent])
            parent = inner
        return True


def _suite_cases() -> list[Any]:
    from numerics._support.user_code import load_module

    return list(load_module(str(package_data("suites") / "catalog.py")).all_cases())
