"""The further inputs that a target comes with, on which a fix is checked where the user has no samples."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from numerics._support.errors import TargetError
from numerics.comparison.callers import open_caller
from numerics.comparison.calls import Call, Calls
from numerics.comparison.reference import NoReferenceError, Reference
from numerics.model.capture.eager import run_eagerly
from numerics.model.runs import Run
from numerics.model.saved_graph import SavedGraph
from numerics.reference.judge.judge import gate_error
from numerics.reference.judge.records import FAIL, PASS, SampleResult
from numerics.runners.runner import Runner

_MADE_UP = 4
"""How many more inputs are made up for a file that was given none."""


def built_in_calls(calls: Calls) -> Iterator[Call]:
    """Each with its truth, on the graph of the target's own sample."""
    target, seed = calls.target, calls.request.seed
    others = target.others if calls.samples is None and not target.gradients else ()
    if is_file := isinstance(target.model, SavedGraph):
        others = tuple(
            target.model.made_up(seed + 1 + number) for number in range(_MADE_UP * target.is_made_up)
        )
    source = calls.taken_by(None).first.source
    for index, sample in enumerate(others):
        if (sample.shapes, [*sample.kwargs]) == (target.sample.shapes, [*target.sample.kwargs]):
            calls.request.progress(f"the truth of built-in input {index + 1} of {len(others)}")
            with contextlib.suppress(NoReferenceError, TargetError):
                other = replace(target, sample=sample)
                reference = Reference(source.at(other, None if is_file else run_eagerly(other, seed)))
                call = calls.seen(Call(f"built-in input {index}", sample, reference, index))
                if isinstance(call.reference, Reference):
                    yield call


def gated(built_in: Sequence[Call], runner: Runner, calls: Calls) -> list[SampleResult]:
    """The gate alone, under each of a device's choices. The target's own sample has shown conformance."""
    program = calls.first.prepared_for(runner).rewritten.program
    outcomes = [(False, 0.0)] * len(built_in)
    for backend in (runner.backend, *runner.backend.alternatives(program).values()):
        with open_caller(way := replace(runner, backend=backend), calls) as caller:
            for index, call in enumerate(built_in):
                runner.progress(f"checking the fix on built-in input {index + 1} of {len(built_in)}")
                assert isinstance(call.reference, Reference)
                run, expectation = caller.run(call), call.reference.prepared_for(way).expectation
                error, holds = (
                    gate_error(expectation, run.outputs) if isinstance(run, Run) else (math.inf, False)
                )
                outcomes[index] = max(outcomes[index], (not holds, error))
    return [
        SampleResult(FAIL if fails else PASS, error, call.name, call.sample.shapes, {})
        for call, (fails, error) in zip(built_in, outcomes, strict=True)
    ]
