"""Judging one output of a shipped graph: is it the model's, is it run right, and is it good enough?"""

from dataclasses import replace
from typing import Any

from torch import Tensor

from numerics._support.tensors import is_inexact
from numerics.model.program.program import is_gradient
from numerics.reference.expectation import Expectation
from numerics.reference.judge.gradients import GradientJudge
from numerics.reference.judge.limits import Check
from numerics.reference.judge.measure import measure
from numerics.reference.judge.outputs import OutputJudge
from numerics.reference.judge.records import (
    EXPORT,
    FAIL,
    INCONCLUSIVE,
    PASS,
    PRECISION,
    RUNTIME,
    OutputResult,
)
from numerics.reference.truth import Truth

_GUESSES = 3
_APART = 100
"""A gap that is this many times what unknown roundings of weights make is not theirs."""


def output_judge(name: str, expectation: Expectation) -> OutputJudge:
    if is_gradient(name):
        return GradientJudge(name, expectation)
    return (FileJudge if expectation.file else OutputJudge)(name, expectation)


class FileJudge(OutputJudge):
    """The runtime answers to the file's own graph, and that graph and the result to the model."""

    def __init__(self, name: str, expectation: Expectation) -> None:
        super().__init__(name, expectation)
        assert expectation.file is not None
        self._file = expectation.file
        self._own = OutputJudge(name, replace(expectation, truth=self._file.own(), file=None))

    def judge(self, actual: Any) -> OutputResult:
        truth, exact, wrong = self.expected.value, self._own.expected.value, f"the {self._file.step} is wrong"
        if exact.shape != truth.shape or is_inexact(exact) != is_inexact(truth):
            reason = f"{wrong}: the file gives {_kind(exact)}, and the model {_kind(truth)}"
            return OutputResult(self.name, FAIL, reason, blame=EXPORT)
        ran = self._own.judge(actual)
        if ran.measurement is None:
            return replace(ran, reason=f"the runtime is wrong: {ran.reason}", blame=RUNTIME)
        found = measure(actual, self.truth_for(actual))
        adequate, faithful, baseline = self.adequacy(actual, found), self._fidelity(), self.baseline()
        conformant = self._own.conformance(actual)
        faults = {}
        if not faithful.holds or (not adequate.holds and self._is_off_unrounded()):
            gap = measure(exact, self.truth_for(exact)).relative_l2
            faults[EXPORT] = (
                f"{wrong}: even in float64, the file is off the model by {gap:.3g} in relative L2"
            )
        if not conformant.holds:
            faults[RUNTIME] = self._unconformant(conformant)
        if not adequate.holds and not faults:
            faults[PRECISION] = f"{self.lineage.gate} is too narrow for this file"
        doubt = self._lack_of_truth() or (ran.reason if ran.verdict == INCONCLUSIVE else None)
        reasons = [*faults.values(), *[adequate.text] * (not adequate.holds)]
        return OutputResult(
            name=self.name,
            verdict=FAIL if faults else INCONCLUSIVE if doubt else PASS,
            reason="; ".join(reasons) or doubt,
            measurement=found,
            conformant=None if conformant.doubt else conformant.holds and faithful.holds,
            adequate=adequate.holds,
            tolerance_used=max(adequate.used, conformant.used, faithful.used),
            baseline_relative_l2=None if baseline is None else self._error(baseline),
            resolution=None if faults or doubt else ran.resolution,
            blame=next(iter(faults), None),
        )

    def _error(self, value: Tensor) -> float:
        return measure(value, self.truth_for(value)).relative_l2

    def _unconformant(self, check: Check) -> str:
        text = check.text or "NaN or inf differs"
        return f"the runtime is wrong: against the file's own graph, it is {text}"

    def _fidelity(self) -> Check:
        """Whether rounding explains the gap to the model: that of the file's own ops, or of the weights."""
        if self._file.unrounded is None:
            return Check(0.0, "")
        truth = self.expected.value
        check = self._own.conformance(truth)
        for draw in range(_GUESSES):
            if not check.holds and (guess := self._holding_to(self._file.unrounded(draw))):
                check = min(check, guess.conformance(truth), key=lambda each: each.used)
        return check

    def _is_off_unrounded(self) -> bool:
        """Whether the file misses the gate with no rounding at all, which wide noise would hide."""
        if self._file.unrounded is None or not is_inexact(self.expected.value):
            return False
        first, second = (self._file.unrounded(draw).outputs[self.name].value for draw in range(2))
        if not first.shape == second.shape == self.expected.value.shape:
            return False
        found = measure(first, self.truth_for(first))
        is_steady = measure(second, first).relative_l2 * _APART < found.relative_l2
        return is_steady and not self.adequacy(first, found).holds

    def _holding_to(self, truth: Truth) -> OutputJudge | None:
        if truth.outputs[self.name].value.shape != self.expected.value.shape:
            return None
        own = replace(self._file.own(), outputs=truth.outputs)
        return OutputJudge(self.name, replace(self._expectation, truth=own, file=None))


def _kind(value: Tensor) -> str:
    return f"{'floats' if is_inexact(value) else 'integers'} of shape {list(value.shape)}"
