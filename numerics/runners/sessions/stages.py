"""Taking a backend through load, compile and run, and saying at which of them it stopped."""

import contextlib
import re
import statistics
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from numerics._support import time_limits
from numerics._support.errors import NumericsError, is_out_of_memory, summarize
from numerics._support.logs import Progress, is_verbose
from numerics._support.tensors import copy_of, identical, results_of
from numerics._support.torch_internals.dynamo import Activity
from numerics._support.worker_process import report
from numerics.model.capture.effects import owned_copy
from numerics.model.program.sample import Sample
from numerics.model.program.state import default_dtype, seeded
from numerics.model.runs import Run, Stopped
from numerics.runners.backends.base import Backend, BackendError, Compiled, Job, NotCompiledError
from numerics.runners.backends.cuda_flags import flags_for, gpu_details
from numerics.runners.backends.options import RuntimeFlags
from numerics.runners.sessions.cache import compile_or_load
from numerics.runners.sessions.session import Session

T = TypeVar("T")
_SCRATCH_PATH = re.compile(r"\S*numerics-worker-\w+/tmp\w+/")
"""Its random name would make two reports differ."""
_STEADY_CALLS, _STEADY_SECONDS = 9, 1.0


class Stages:
    """Runs a backend's work, and turns whatever it raises into a `Stopped`."""

    def __init__(
        self, seed: int, dtype: torch.dtype, progress: Progress, flags: RuntimeFlags | None = None
    ) -> None:
        """`flags` are for work on CUDA, and hold only while it lasts."""
        self._flags = flags
        self._seed, self._dtype, self._progress, self._stage = seed, dtype, progress, "load"
        self.blames_user = True

    def enter(self, stage: str, blames_user: bool = False) -> None:
        """With `blames_user`, a `NumericsError` in this stage is bad input, as it is while loading."""
        self._stage, self.blames_user = stage, blames_user or stage == "load"
        self._progress(stage)
        time_limits.restart_stage()

    def attempt(self, work: Callable[[], T]) -> T | Stopped:
        """Do a backend's work in the state that its program was captured in. Each time has another seed."""
        self._seed += 1
        try:
            with (
                time_limits.stage("it"),
                torch.no_grad(),
                seeded(self._seed - 1),
                default_dtype(self._dtype),
                flags_for(self._flags) if self._flags else contextlib.nullcontext(),
            ):
                return work()
        except time_limits.OutOfTimeError as error:
            return Stopped(self._stage, str(error), at_limit=True)
        except (Exception, SystemExit) as error:
            if self.blames_user and isinstance(error, NumericsError):
                raise
            if is_verbose():
                traceback.print_exc()
            no_memory = is_out_of_memory(error)
            reason = str(error) if isinstance(error, BackendError) and not no_memory else summarize(error)
            uncompiled = isinstance(error, NotCompiledError)
            return Stopped(
                self._stage, _SCRATCH_PATH.sub("", reason), no_memory, uncompiled, _device_is_lost()
            )


def answer(
    job: Job, question: Callable[[Job], T], load: Callable[[], None] | None, progress: Progress = report
) -> T | Stopped:
    """Put a question to a compiler in place of compiling."""
    stages = Stages(job.options.seed, job.program.default_dtype, progress)

    def work() -> T:
        if load:
            load()
        stages.enter("compile")
        return question(job)

    return stages.attempt(work)


class LocalSession(Session):
    """A backend in this process."""

    def __init__(self, backend: Backend, job: Job, cache: Path | None, progress: Progress = report) -> None:
        self._backend, self._job, self._cache = backend, job, cache
        flags = job.options if backend.is_on_cuda else None
        self._stages = Stages(job.options.seed, job.program.default_dtype, progress, flags)
        self._built: Compiled | Stopped | None = None
        self._waited = 0.0

    def run(self, sample: Sample, timed: bool = False) -> Run | Stopped:
        graphs, is_first, compiles = Activity.now().graphs, self._built is None, self._backend.facts.compiles
        self._waited = 0.0
        self._built = compiled = self._built or self._stages.attempt(self._build)
        if isinstance(compiled, Stopped):
            return compiled
        built = is_first and compiles and not compiled.from_cache
        lazy, graphs = built and Activity.now().graphs == graphs, Activity.now().graphs
        outcome = self._stages.attempt(lambda: self._call(compiled, sample, timed))
        # Any backend may call on Dynamo, which compiles at the first call, and again when a guard fails.
        again = compiles and not lazy and Activity.now().graphs > graphs
        return replace(outcome, compiles=built + again)

    def _build(self) -> Compiled:
        self._stages.enter("load")
        self._backend.load()
        self._stages.enter("compile")
        start = time.perf_counter()
        compiled = compile_or_load(self._backend, self._job, self._cache)
        self._waited = time.perf_counter() - start
        return compiled

    def _call(self, compiled: Compiled, sample: Sample, timed: bool) -> Run:
        self._stages.enter("run")
        outputs, inputs, spent = self._timed_call(compiled, sample)
        outputs, seconds = _owned(outputs), {"compile": self._waited, "run": spent}
        pairs = enumerate(zip((tensor.cpu() for tensor in inputs), sample.tensors, strict=True))
        changed = [at for at, (new, old) in pairs if new.layout == torch.strided and not identical(new, old)]
        later, repeated = list[float](), None
        while timed and len(later) < _STEADY_CALLS and sum(later) < _STEADY_SECONDS:
            again, _, took = self._timed_call(compiled, sample)
            later.append(took)
            if repeated is None and not same_outputs(again := _owned(again), outputs):
                repeated = again
        if timed:
            seconds |= {"first_call": self._waited + spent, "steady": statistics.median(later)}
        details, unmodelled = dict(compiled.details), tuple(compiled.unmodelled())
        details |= gpu_details() if self._backend.is_on_cuda else {}
        run = Run(outputs, compiled.ran_dtype, details, seconds, tuple(changed), unmodelled)
        return replace(run, repeated=repeated, narrow_sums=compiled.narrow_sums and compiled.narrow_sums())

    def _timed_call(self, compiled: Compiled, sample: Sample) -> tuple[Any, list[Tensor], float]:
        """The outputs, the copies of the inputs that it was given, and the seconds that it took."""
        inputs = [copy_of(tensor, device=self._backend.place) for tensor in sample.tensors]
        start = time.perf_counter()
        outputs = finished(self._backend, compiled.run(*inputs))
        return outputs, inputs, time.perf_counter() - start


def finished(backend: Backend, outputs: T) -> T:
    """A call on a GPU returns before its kernels have run."""
    if backend.is_on_cuda:
        torch.cuda.synchronize()
    return outputs


def _device_is_lost() -> bool:
    """Whether a failed kernel has spoilt the GPU's context, so that every later call raises."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def same_outputs(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(identical, first, second))


def _owned(outputs: Any) -> tuple[Any, ...]:
    """Plain CPU copies. Whatever is not a tensor is kept as the name of its type, for the report."""
    copies = [(result, owned_copy(result)) for result in results_of(outputs)]
    return tuple(copy if isinstance(copy, Tensor) else type(value).__name__ for value, copy in copies)
