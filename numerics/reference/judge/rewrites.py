"""The verdict on an output after a compiler pass, given what it was before."""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor

from numerics._support.tensors import identical
from numerics.model.program.outputs import is_returned
from numerics.reference.expectation import Expectation
from numerics.reference.judge.checks import NAN_TRUTH, malformed
from numerics.reference.judge.outputs import judge_output
from numerics.reference.judge.records import FAIL, INCONCLUSIVE, PASS, RUNTIME, OutputResult


def judge_change(expectation: Expectation, name: str, after: Any, before: Tensor) -> OutputResult:
    """Judge an output after a rewrite. A fault that it had before is not the rewrite's, but hides it."""
    if after is None and not is_returned(name):
        return OutputResult(name, FAIL, "it is no longer written to", blame=RUNTIME)
    if problem := malformed(after, before.shape, before.dtype):
        return OutputResult(name, FAIL, problem, blame=RUNTIME)
    truth = expectation.truth.outputs[name].value
    if truth.numel() and bool(truth.isnan().all()) and identical(after, before):
        return OutputResult(name, INCONCLUSIVE, NAN_TRUTH)
    new = judge_output(name, expectation, after)
    if new.verdict == PASS or (old := judge_output(name, expectation, before)).verdict == PASS:
        return new
    if identical(after, before) and bool(after.isfinite().all()):
        return replace(new, verdict=PASS, reason=None, blame=None)
    ours, theirs = new.measurement, old.measurement
    if ours is None or theirs is None or ours.nonfinite_mismatches > theirs.nonfinite_mismatches:
        return new
    is_noise = new.conformant and math.isfinite(ours.relative_l2)
    is_better = ours.nonfinite_mismatches < theirs.nonfinite_mismatches
    is_worse = ours.finite_relative_l2 > 2 * theirs.finite_relative_l2
    if is_noise or is_better or identical(after, before) or not is_worse:
        reason = f"it already failed before the rewrite: {old.reason}"
        return replace(new, verdict=INCONCLUSIVE, reason=reason, blame=None)
    return new
