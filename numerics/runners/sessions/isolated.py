"""Sessions and questions in a worker process."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from numerics._support import workers
from numerics._support.errors import summarize
from numerics._support.logs import LOG, Progress, quietly
from numerics._support.worker_process import RemoteError
from numerics._support.workers import WorkerLostError
from numerics.model.capture.eager import EagerRun, run_eagerly
from numerics.model.program.sample import Sample
from numerics.model.program.state import contained, default_dtype
from numerics.model.runs import Run, Stopped
from numerics.runners.backends.base import CallableBackend, Job
from numerics.runners.backends.build_request import BuildRequest
from numerics.runners.sessions.callables import CallableSession
from numerics.runners.sessions.picklers import ModelPickler, ProgramPickler
from numerics.runners.sessions.session import Session
from numerics.runners.sessions.stages import same_outputs

_sessions: dict[int, Session] = {}
_request: BuildRequest | None = None
"""In a worker, those that it holds."""


def warm(name: str) -> None:
    """Start the worker, so that it imports torch while the caller does other work."""
    with workers.borrowed(name, __name__):
        pass


class Remote(contextlib.ExitStack):
    """A borrowed worker, which holds a job's weights from its first call on."""

    def __init__(self, name: str, job: Job | None, timeout: float, progress: Progress = quietly) -> None:
        """With no job, the calls carry the user's own objects."""
        super().__init__()
        self._timeout, self._progress = timeout, progress
        self._weights = list(job.program.weights.tensors()) if job else []
        self._pickler = ProgramPickler if job else ModelPickler
        self.worker = self.enter_context(workers.borrowed(name, __name__))

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Give `function(*args)`, or a `Stopped` at the stage that it last reported."""
        stages = ["load"]

        def progress(stage: str) -> None:
            stages.append(stage)
            self._progress(stage)

        try:
            outcome = self.worker.call(
                _with_threads,
                torch.get_num_threads(),
                function,
                *args,
                timeout=self._timeout,
                progress=progress,
                keep=self._weights,
                pickler=self._pickler,
            )
        except RemoteError as error:
            return Stopped(stages[-1], str(error))
        except WorkerLostError as error:
            return Stopped(stages[-1], str(error), error.at_limit, has_crashed=True)
        if isinstance(outcome, Stopped) and outcome.spoils_device:
            self.worker.close()
        return outcome


class WorkerSession(Session):
    """A session whose calls are made in a worker."""

    def __init__(self, remote: Remote, opening: Callable[[], Session], compiles: bool) -> None:
        """`opening` makes the session itself, in the worker."""
        self._remote, self._compiles = remote, compiles
        self._opening: Callable[[], Session] | None = opening
        self._lost: Stopped | None = None
        self._died_on: tuple[tuple[int, ...], ...] | None = None
        self._is_guest = False

    def beside(self, opening: Callable[[], Session]) -> Session:
        """A second session in the same worker, to be closed first. Starting another takes seconds."""
        guest = WorkerSession(self._remote, opening, self._compiles)
        guest._is_guest = True
        return guest

    def run(self, sample: Sample, timed: bool = False) -> Run | Stopped:
        if self._lost and self._died_on is not None:
            earlier = "call" if sample.shapes == self._died_on else "shape"
            return replace(self._lost, reason=f"after an earlier {earlier}, {self._lost.reason}")
        if self._lost:
            return self._lost
        if self._remote.worker.is_closed:
            return Stopped("run", "the process was lost in a call of another graph")
        opening, self._opening = self._opening, None
        outcome: Run | Stopped = self._remote.call(_run, id(self), opening, sample, timed)
        if isinstance(outcome, Stopped) and outcome.stage != "run":
            self._lost = outcome
        elif isinstance(outcome, Stopped) and not self._remote.worker.is_usable():
            self._lost, self._died_on = outcome, sample.shapes
            return replace(outcome, compiles=int(bool(opening) and self._compiles))
        return outcome

    def __exit__(self, *exception: object) -> None:
        with contextlib.nullcontext() if self._is_guest else self._remote:
            if self._remote.worker.is_usable():
                self._remote.call(_close, id(self))


def _with_threads(threads: int, function: Callable[..., Any], *args: Any) -> Any:
    torch.set_num_threads(threads)
    return function(*args)


def _run(key: int, opening: Callable[[], Session] | None, sample: Sample, timed: bool) -> Run | Stopped:
    if opening:
        _sessions[key] = opening()
    return _sessions[key].run(sample, timed)


def _close(key: int) -> None:
    global _request
    _request = None
    _sessions.pop(key, None)


def arrives(request: BuildRequest, eager: EagerRun | None, remote: Remote) -> bool:
    """Send the shipment ahead. Says whether it got there, and gives the outputs of `eager` there too.

    A model does not if it holds a handle, or depends on state that was set up in this process.
    """
    try:
        theirs = remote.call(_receive, request, eager is not None)
    except Exception as error:
        LOG.debug("the model cannot be sent to a worker: %s", summarize(error))
        return False
    ours = eager.outputs if eager else {}
    return isinstance(theirs, dict) and same_outputs(list(theirs.values()), list(ours.values()))


def _receive(request: BuildRequest, run: bool) -> dict[str, Tensor]:
    global _request
    _request = request
    with contained(request.seed), default_dtype(request.default_dtype):
        return run_eagerly(request.target, request.seed).outputs if run else {}


def open_received(backend: CallableBackend) -> Session:
    assert _request is not None
    # A function may have come by its name, and then its weights are those of a module imported here.
    return CallableSession(backend, _request, owns=isinstance(_request.target.model, torch.nn.Module))
