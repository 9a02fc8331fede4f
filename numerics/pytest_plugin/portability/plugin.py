"""`--numerics-portability` and `--numerics-sensitivity`: a verdict on each test, beside its own outcome."""

import functools
from dataclasses import replace

import pytest

from numerics.pytest_plugin import devices, options, transport
from numerics.pytest_plugin.portability import assess
from numerics.pytest_plugin.portability.assess import NoAnswerError
from numerics.pytest_plugin.portability.records import (
    FLAGS,
    MAY_DIFFER,
    NON_PORTABLE,
    PORTABLE,
    UNKNOWN,
    Assessment,
    verdict_row,
)
from numerics.pytest_plugin.portability.report import finding_lines
from numerics.pytest_plugin.portability.reruns import Reruns
from numerics.pytest_plugin.portability.scenarios import CONTROL
from numerics.pytest_plugin.runs import FirstRun, Runs
from numerics.reporting.documents import plain
from numerics.reporting.text import as_plain
from numerics.runners.simulation.device import Device, device_for

CASE_FINDINGS = pytest.StashKey[dict[str, list[Assessment]]]()
"""What `check_numerics` found out about its own cases, by question."""


def cuda_device(config: pytest.Config) -> Device:
    return device_for("pytorch-cuda", config.getoption("numerics_gpu"))


def _badness(finding: Assessment) -> tuple[bool, ...]:
    verdict = finding.verdict
    return verdict == NON_PORTABLE, verdict in FLAGS, verdict == MAY_DIFFER, verdict == UNKNOWN


class Portability:
    """The hooks that assess each test after it has run."""

    def __init__(self, config: pytest.Config) -> None:
        self._questions = options.questions(config)
        self._runs = Runs(cuda_device(config))
        self._reruns = Reruns(self._runs)
        config.pluginmanager.register(self._runs, "numerics-runs")
        config.pluginmanager.register(self._reruns, "numerics-reruns")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        first = self._runs.first(item)
        if cancel := getattr(item.ihook, "pytest_timeout_cancel_timer", None):
            cancel(item=item)  # pytest-timeout's limit is for the test, not for its reruns.
        if self._fails_only_when_watched(item, first):
            first = self._runs.first(item, watched=False)
            findings = dict.fromkeys(
                self._questions, Assessment(UNKNOWN, reason="it cannot run under a dispatch mode")
            )
        else:
            findings = {question: self._answer(question, item, first) for question in self._questions}
        self._reruns.finish(item, nextitem)
        failure, late = self._runs.finish_teardown(item, nextitem)
        if failure and first.reports[-1].passed:
            first.reports[-1] = failure
        if late and (finding := findings.get("portability")) and finding.verdict == PORTABLE:
            reason = f"a wide fixture reads a result of {min(late)} in its teardown, which runs only once"
            findings["portability"] = replace(finding, verdict=UNKNOWN, reason=reason, op=min(late))
        self._report(item, first.reports, findings)
        for report in first.reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _fails_only_when_watched(self, item: pytest.Item, first: FirstRun) -> bool:
        if first.passed is not False or first.subtests or CASE_FINDINGS in item.stash:
            return False
        try:
            again = functools.partial(self._reruns.again, item, first)
            return all(again(None).passed and not again(CONTROL).passed for _ in range(3))
        except NoAnswerError:
            return False

    def _answer(self, question: str, item: pytest.Item, first: FirstRun) -> Assessment:
        if found := item.stash.get(CASE_FINDINGS, {}).get(question):
            has_own_ops = first.read.differing and not item.get_closest_marker("numerics_case")
            if question == "portability" and first.passed and has_own_ops:  # It may assert more by itself.
                rerun = functools.partial(self._reruns.again, item, first)
                found = [*found, assess.portability(True, first.read, rerun, can_screen=True)]
            return max(found, key=_badness)
        if first.passed is None:
            return Assessment(UNKNOWN, reason="it was skipped")
        rerun = functools.partial(self._reruns.again, item, first)
        if question == "sensitivity":
            return assess.sensitivity(first.passed, first.touched, rerun)
        touched = first.read if first.passed else first.touched
        finding = assess.portability(first.passed, touched, rerun, can_screen=True)
        is_unplaced = finding.verdict in (*FLAGS, MAY_DIFFER) and not self._reruns.has_placed()
        if is_unplaced and (name := devices.shared_device(item)):
            reason = (
                f"{finding.reason}, but it does not use its suite's `{name}`, so it may never run on a GPU"
            )
            return replace(finding, verdict=UNKNOWN, reason=reason)
        return finding

    def _report(
        self, item: pytest.Item, reports: list[pytest.TestReport], findings: dict[str, Assessment]
    ) -> None:
        mark = item.get_closest_marker("numerics_accept")
        reason = mark and str(next(iter(mark.args), mark.kwargs.get("reason", ""))).strip()
        transport.post(item, "tests", verdict_row(item.nodeid, findings, reason or None))
        transport.attach(item, reports[-1])
        failing = (*FLAGS, MAY_DIFFER) if item.config.getoption("numerics_strict_choices") else FLAGS
        flagged = [assessment for assessment in findings.values() if assessment.verdict in failing]
        call = next((report for report in reports if report.when == "call"), None)
        if options.is_strict(item.config) and flagged and not reason and call and not call.failed:
            lines = [
                line
                for assessment in flagged
                for line in finding_lines(item.nodeid, assessment.verdict, plain(assessment))
            ]
            accept = (
                'To keep it as it is, add @pytest.mark.numerics_accept("the reason"). The reason is required.'
            )
            call.outcome, call.longrepr = "failed", f"{as_plain(lines)}\n{accept}"
            vars(call).pop("wasxfail", None)
