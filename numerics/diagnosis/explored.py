"""Diagnosing what exploration found. Its calls join the samples, as do those that then break a fix."""

import itertools
from collections.abc import Callable
from dataclasses import replace

from numerics.comparison.calls import Calls
from numerics.comparison.checker import RunnerResult, check_calls
from numerics.comparison.samples import Samples
from numerics.diagnosis.records import Diagnosis
from numerics.diagnosis.search.fixes import Verifier
from numerics.reference.judge.records import FAIL

_ROUNDS = 4


def with_found_calls(
    judged: RunnerResult, verify: Verifier, diagnose: Callable[[RunnerResult, Verifier], Diagnosis]
) -> Diagnosis:
    """What `diagnose` gives, once no new exploration breaks its fix or the rounds have run out."""
    calls, result, found = judged.calls.taken_by(None), judged.result, list(judged.found)
    diagnosis = None if found else diagnose(judged, verify)
    for number in range(1, _ROUNDS):
        if diagnosis and (not verify.broken or (diagnosis.fix and diagnosis.fix.verified)):
            break
        found += verify.broken[-1].found if verify.broken else ()
        given = calls.samples or [calls.target.sample]
        has_one_shape = not calls.samples or len(set(calls.samples.shapes)) == 1
        with Samples(itertools.chain(given, found), by_shape=has_one_shape) as samples:
            again = check_calls(Calls(calls.target, samples, calls.request), judged.runner, result.case)
            if again.result.verdict != FAIL:
                blank = Diagnosis(result.case, judged.runner.policy.name, judged.runner.seed, FAIL, (result,))
                return blank.noting("the call that was found did not fail again, so it needs a longer run.")
            told = {name: getattr(result, name) for name in ("explored", "skipped", "found", "margin")}
            again = replace(again, result=replace(again.result, **told))
            verify = replace(verify, calls=again.calls, seed=number + 1, broken=[])
            diagnosis = replace(diagnose(again, verify), results=(result,))
    assert diagnosis is not None
    return diagnosis
