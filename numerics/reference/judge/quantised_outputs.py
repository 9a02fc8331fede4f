"""Judging one output of a quantised model: is it good enough, and is it what its quantised graph says?"""

from typing import Any

from numerics.model.quantised.records import Audit
from numerics.reference.expectation import Expectation
from numerics.reference.judge.measure import measure
from numerics.reference.judge.outputs import OutputJudge, malformed
from numerics.reference.judge.records import FAIL, INCONCLUSIVE, PASS, PRECISION, RUNTIME, OutputResult


class QuantisedJudge(OutputJudge):
    """No noise of sound float arithmetic describes a quantiser, so an audit answers for conformance."""

    def __init__(self, name: str, expectation: Expectation, audit: Audit) -> None:
        super().__init__(name, expectation)
        self.gate, self._audit = audit.format, audit

    def judge(self, actual: Any) -> OutputResult:
        if problem := malformed(actual, self.expected.value.shape, self.lineage.dtype):
            return OutputResult(self.name, FAIL, problem)
        found, audit, faults = measure(actual, self.truth_for(actual)), self._audit, {}
        adequate = self.adequacy(actual, found)
        if audit.departures:
            faults[RUNTIME] = f"not conformant: {audit.departures[0]}"
        if not adequate.holds:
            faults[PRECISION] = adequate.text
        doubt = self._lack_of_truth()
        return OutputResult(
            name=self.name,
            verdict=FAIL if faults else INCONCLUSIVE if doubt else PASS,
            reason="; ".join(faults.values()) or doubt,
            measurement=found,
            conformant=not audit.departures if audit.is_checked else None,
            adequate=adequate.holds,
            tolerance_used=max(adequate.used, audit.used),
            blame=next(iter(faults), None),
        )
