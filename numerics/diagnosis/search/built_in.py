"""The further inputs that a target comes with, on which a fix is checked where the user has no samples."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from numerics._support.errors import TargetError
from numerics.comparison.caller import Caller
from numerics.comparison.calls import Turn, Turns
from numerics.comparison.reference import NoReferenceError, Subject
from numerics.model.capture.eager import run_eagerly
from numerics.model.runs import Ran
from numerics.model.saved_graph import SavedGraph
from numerics.reference.judge.judge import gate_error
from numerics.reference.judge.records import FAIL, PASS, SampleResult
from numerics.runners.runner import Executor

_MADE_UP = 4
"""How many more inputs are made up for a file that was given none."""


def built_in_turns(turns: Turns) -> Iterator[Turn]:
    """Each with its truth, on the graph of the target's own sample."""
    call, seed = turns.call, turns.request.seed
    others = call.others if turns.samples is None and not call.gradients else ()
    if is_file := isinstance(call.model, SavedGraph):
        others = tuple(call.model.made_up(seed + 1 + each) for each in range(_MADE_UP * call.is_made_up))
    source = getattr(turns, "base", turns).first.source
    for index, sample in enumerate(others):
        if (sample.shapes, [*sample.kwargs]) == (call.sample.shapes, [*call.sample.kwargs]):
            turns.request.progress(f"the truth of built-in input {index + 1} of {len(others)}")
            with contextlib.suppress(NoReferenceError, TargetError):
                other = replace(call, sample=sample)
                subject = Subject(source.at(other, None if is_file else run_eagerly(other, seed)))
                turn = turns.seen(Turn(f"built-in input {index}", sample, subject, index))
                yield from [turn] * isinstance(turn.subject, Subject)


def gated(built_in: Sequence[Turn], executor: Executor, turns: Turns) -> list[SampleResult]:
    """The gate alone, under each of a device's choices. The target's own sample has shown conformance."""
    program = turns.first.prepared_for(executor)[0].program
    outcomes = [(False, 0.0)] * len(built_in)
    for backend in (executor.backend, *executor.backend.alternatives(program).values()):
        with Caller(way := replace(executor, backend=backend), turns) as caller:
            for index, turn in enumerate(built_in):
                executor.progress(f"checking the fix on built-in input {index + 1} of {len(built_in)}")
                assert isinstance(turn.subject, Subject)
                ran, expectation = caller(turn, turn.subject), turn.subject.prepared_for(way)[1]
                error, holds = (
                    gate_error(expectation, ran.outputs) if isinstance(ran, Ran) else (math.inf, False)
                )
                outcomes[index] = max(outcomes[index], (not holds, error))
    return [
        SampleResult(FAIL if fails else PASS, error, turn.name, turn.sample.shapes, {})
        for turn, (fails, error) in zip(built_in, outcomes, strict=True)
    ]
