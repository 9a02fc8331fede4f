"""The questions about a case itself, whose answers are the same on every backend."""

from dataclasses import dataclass, replace

import pytest

from numerics.comparison.check import check_reference
from numerics.comparison.reference import NoReferenceError, Reference
from numerics.comparison.request import Request
from numerics.pytest_plugin import recording
from numerics.pytest_plugin.portability.cases import CapturedCase
from numerics.pytest_plugin.portability.plugin import cuda_device
from numerics.pytest_plugin.portability.records import (
    MAY_DIFFER,
    NON_PORTABLE,
    ORDER_SENSITIVE,
    PORTABLE,
    UNKNOWN,
    Assessment,
)
from numerics.reference.judge.records import FAIL, Result
from numerics.runners.backends.cpu import Cpu


@dataclass(frozen=True)
class Answers:
    """The portability and sensitivity of one case."""

    findings: dict[str, Assessment]
    eager_fails: bool = False

    def flag(self) -> str | None:
        finding = self.findings.get("portability")
        if finding and finding.verdict == NON_PORTABLE:
            return f"{NON_PORTABLE}: it {finding.reason}" + (f", at {finding.op}" if finding.op else "")
        return "eager CPU fails it too" if self.eager_fails else None

    def excuses(self, result: Result, backend: set[str]) -> bool:
        """A flag is about the numbers, so it excuses no crash. Nor may a device be its own excuse."""
        if result.stage != "compare" or "cpu" in backend:
            return False
        return self.eager_fails or (self.flag() is not None and "cuda" not in backend)


def answer(
    config: pytest.Config,
    reference: Reference,
    request: Request,
    case: str,
    questions: list[str],
    eager: bool,
) -> Answers:
    """A captured case answers for itself, and on a real GPU where there is one."""
    runner = request.runners[0]
    try:
        expectation = reference.prepared(request.policy, "cuda").expectation
    except NoReferenceError as error:
        return Answers(dict.fromkeys(questions, Assessment(UNKNOWN, reason=str(error))))
    recorded = recording.recorded_cuda(config, case)
    captured = CapturedCase(expectation, runner, cuda_device(config), recorded)
    findings = {question: captured.finding(question) for question in questions}
    passes = "portability" in findings and findings["portability"].verdict in (
        PORTABLE,
        ORDER_SENSITIVE,
        MAY_DIFFER,
    )
    fails = (
        eager
        and not passes
        and check_reference(reference, replace(runner, backend=Cpu()), case).result.verdict == FAIL
    )
    return Answers(findings, fails)
