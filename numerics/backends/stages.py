"""Taking a backend through load, compile and run, in whichever process it lives."""

import re
import statistics
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from numerics._errors import NumericsError, is_out_of_memory, summarize
from numerics._logging import is_verbose
from numerics._tensors import copy_of, results_of
from numerics._torch.shapes import dynamo_compiles
from numerics.backends.arrays import from_bits
from numerics.backends.base import Backend, BackendError, Compiled, Options
from numerics.backends.caching import HIT, compile_or_load
from numerics.program.graph import Program
from numerics.program.state import default_dtype, seeded

_SCRATCH_PATH = re.compile(r"\S*numerics-worker-\w+/tmp\w+/")
"""Its random name would make two reports differ."""
_STEADY_CALLS, _STEADY_SECONDS = 9, 1.0


@dataclass(frozen=True)
class Job:
    backend: Backend
    program: Program
    options: Options
    feeds: tuple[tuple[Tensor, ...], ...]
    """The sets of inputs to run the one compiled program on."""
    cache: Path | None = None
    timed: bool = False
    """Whether each feed is timed and reported by itself, so that one may fail and the rest still run."""


@dataclass(frozen=True)
class Ran:
    runs: tuple[tuple[Any, ...], ...]
    ran_dtype: str | None
    details: Mapping[str, Any]
    seconds: Mapping[str, float] = field(default_factory=dict)

    @property
    def outputs(self) -> tuple[Any, ...]:
        return self.runs[0]


@dataclass(frozen=True)
class Stopped:
    """A backend that gave no outputs."""

    stage: str
    reason: str
    misnamed: bool = False
    """Whether the user's name for the backend is at fault, and not the backend."""


@dataclass(frozen=True)
class Served:
    """What one feed of a timed job came to."""

    outcome: Ran | Stopped
    compiles: int
    """How often the backend compiled for it."""


Report = Callable[[str | Served], None]
"""Hears of each stage as it starts, and of each feed of a timed job as it ends."""


def perform(job: Job, report: Report) -> Ran | Stopped:
    started: dict[str, float] = {}

    def enter(stage: str) -> None:
        report(stage)
        started[stage] = time.perf_counter()

    try:
        with torch.no_grad(), seeded(job.options.seed), default_dtype(job.program.default_dtype):
            enter("load")
            job.backend.load()
            enter("compile")
            graphs = dynamo_compiles()
            compiled = compile_or_load(job.backend, job.program, job.options, job.cache)
            enter("run")
            waited = started["run"] - started["compile"]
            if not job.timed:
                return _run(compiled, job.feeds, waited)
            built = job.backend.compiles and compiled.details.get("cache") != HIT
            lazy = built and dynamo_compiles() == graphs  # Then a compile in the first call is the first one.
            for index, feed in enumerate(job.feeds):
                graphs = dynamo_compiles()
                outcome = _timed(compiled, feed, 0.0 if index else waited)
                # Any backend may call on Dynamo, which compiles again in silence when a guard fails.
                again = job.backend.compiles and dynamo_compiles() > graphs
                report(Served(outcome, int(again) if index else 1 if lazy else built + again))
            return Ran((), compiled.ran_dtype, compiled.details)
    except (Exception, SystemExit) as error:
        return _stopped(list(started)[-1], error)


def _run(compiled: Compiled, feeds: Sequence[tuple[Tensor, ...]], waited: float) -> Ran:
    copies = [tuple(map(copy_of, feed)) for feed in feeds]
    runs, seconds = [], 0.0
    for feed in copies:
        start = time.perf_counter()
        outputs = compiled.run(*feed)
        seconds += time.perf_counter() - start
        runs.append(_owned(outputs))
    pairs = enumerate(zip(copies[0], feeds[0], strict=True))
    changed = [index for index, (after, before) in pairs if not _unchanged(after, before)]
    details = {**compiled.details, **({"changed_inputs": changed} if changed else {})}
    return Ran(tuple(runs), compiled.ran_dtype, details, {"compile": waited, "run": seconds})


def _timed(compiled: Compiled, feed: tuple[Tensor, ...], waited: float) -> Ran | Stopped:
    """The first call, and the median of some more."""
    try:
        ran = _run(compiled, [feed], waited)
        later: list[float] = []
        while len(later) < _STEADY_CALLS and sum(later) < _STEADY_SECONDS:
            copies = tuple(map(copy_of, feed))
            start = time.perf_counter()
            compiled.run(*copies)
            later.append(time.perf_counter() - start)
        times = {"first_call": waited + ran.seconds["run"], "steady": statistics.median(later)}
        return replace(ran, seconds={**ran.seconds, **times})
    except (Exception, SystemExit) as error:
        return _stopped("run", error)


def _stopped(stage: str, error: BaseException) -> Stopped:
    if is_verbose():
        traceback.print_exc()
    misnamed = stage == "load" and isinstance(error, NumericsError)
    reason = str(error) if misnamed or isinstance(error, BackendError) else summarize(error)
    reason = summarize(error) if is_out_of_memory(error) else reason
    return Stopped(stage, _SCRATCH_PATH.sub("", reason), misnamed)


def _unchanged(after: Tensor, before: Tensor) -> bool:
    if after.layout != torch.strided or torch.equal(after, before):
        return True
    return after.shape == before.shape and bool(((after == before) | (after.isnan() & before.isnan())).all())


def _owned(outputs: Any) -> tuple[Any, ...]:
    """Plain CPU copies. Whatever is not a tensor is kept as the name of its type, for the report."""

    def own(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return from_bits(np.asarray(value), value.dtype.name == "bfloat16")
        return copy_of(value).as_subclass(Tensor) if isinstance(value, Tensor) else type(value).__name__

    return tuple(map(own, results_of(outputs)))
