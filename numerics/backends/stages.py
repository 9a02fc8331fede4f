"""Taking a backend through load, compile and run, in whichever process it lives."""

import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from numerics._errors import NumericsError, summarize
from numerics._logging import is_verbose
from numerics._tensors import copy_of, results_of
from numerics.backends.arrays import from_bits
from numerics.backends.base import Backend, Options
from numerics.program.graph import Program
from numerics.program.state import default_dtype, seeded


@dataclass(frozen=True)
class Job:
    backend: Backend
    program: Program
    options: Options
    feeds: tuple[tuple[Tensor, ...], ...]
    """The sets of inputs to run the one compiled program on."""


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


def perform(job: Job, announce: Callable[[str], None]) -> Ran | Stopped:
    started: dict[str, float] = {}

    def enter(stage: str) -> None:
        announce(stage)
        started[stage] = time.perf_counter()

    try:
        with torch.no_grad(), seeded(job.options.seed), default_dtype(job.program.default_dtype):
            enter("load")
            job.backend.load()
            enter("compile")
            compiled = job.backend.compile(job.program, job.options)
            enter("run")
            copies = [tuple(map(copy_of, feed)) for feed in job.feeds]
            runs = tuple(_owned(compiled.run(*feed)) for feed in copies)
    except (Exception, SystemExit) as error:
        if is_verbose():
            traceback.print_exc()
        stage = list(started)[-1]
        misnamed = stage == "load" and isinstance(error, NumericsError)
        return Stopped(stage, str(error) if misnamed else summarize(error), misnamed)
    seconds = {"compile": started["run"] - started["compile"], "run": time.perf_counter() - started["run"]}
    pairs = enumerate(zip(copies[0], job.feeds[0], strict=True))
    changed = [index for index, (after, before) in pairs if not _unchanged(after, before)]
    return Ran(
        runs,
        compiled.ran_dtype,
        {**compiled.details, **({"changed_inputs": changed} if changed else {})},
        seconds,
    )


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
