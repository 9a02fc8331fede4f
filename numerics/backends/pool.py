"""Warm worker processes, one for each backend."""

import atexit
import contextlib
import os
import pickle
import queue
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import torch

from numerics._errors import MEMORY_REMEDY
from numerics._logging import LOG, is_verbose
from numerics.backends.stages import Job, Ran, Report, Served, Stopped
from numerics.backends.wire import encode, receive, send

_KEPT = 6
_START_SECONDS = 120.0
_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}
_WARNING = re.compile(r"^\S.*:\d+: \w*Warning: .*\n(  .*\n)?", re.MULTILINE)
_CHANGING = ("PYTEST_CURRENT_TEST", "TORCHINDUCTOR_CACHE_DIR")
"""Variables that libraries set as they go. A change in any other needs a new worker."""


def worker_environment() -> dict[str, str]:
    """The caller's environment. Telemetry is off unless that says otherwise."""
    return _NO_TELEMETRY | {name: value for name, value in os.environ.items() if name not in _CHANGING}


class Worker:
    def __init__(self) -> None:
        self.environment, self.verbose = worker_environment(), is_verbose()
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._replies: queue.Queue[bytes | None] = queue.Queue()
        self._scratch = tempfile.mkdtemp(prefix="numerics-worker-")
        package = str(Path(__file__).parents[2])
        start = f"import sys; sys.path.append({package!r}); from numerics.backends.worker import main; main()"
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", start, self._scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if self.verbose else self._log,
            env=self.environment | dict(os.environ),
            start_new_session=True,
        )
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as stream:
            while (data := receive(stream)) is not None:
                self._replies.put(data)
        self._replies.put(None)

    def is_usable(self) -> bool:
        return self._process.poll() is None and (self.environment, self.verbose) == (
            worker_environment(),
            is_verbose(),
        )

    def perform(self, job: Job, timeout: float, report: Report) -> Ran | Stopped:
        assert self._process.stdin is not None
        context = os.getcwd(), sys.path, torch.get_num_threads(), LOG.level
        self._log.truncate(0)
        self._log.seek(0)
        stage = "load"
        try:
            with contextlib.suppress(BrokenPipeError):
                for message in (context, job):
                    send(self._process.stdin, encode(message))
            limit = max(timeout, _START_SECONDS)  # Importing torch is not the backend's time.
            while (data := self._next(limit)) is not None:
                reply = pickle.loads(data)
                if isinstance(reply, Ran | Stopped):
                    return reply
                stage, limit = reply if isinstance(reply, str) else stage, timeout
                report(reply)
            reason = self._cause_of_death()
        except queue.Empty:
            reason = f"no answer within {timeout:g} s, so it was stopped. Allow more time with --timeout"
        except BaseException:
            self.close()
            raise
        self.close()
        return Stopped(stage, reason)

    def _next(self, limit: float) -> bytes | None:
        """A child of the worker may hold the pipe open after its death, so that is watched for as well."""
        while limit > 0:
            with contextlib.suppress(queue.Empty):
                return self._replies.get(timeout=min(limit, 1))
            if self._process.poll() is not None:
                return None
            limit -= 1
        raise queue.Empty

    def _cause_of_death(self) -> str:
        try:
            status = self._process.wait(5)
        except subprocess.TimeoutExpired:
            return "the process closed its connection"
        if status == -getattr(signal, "SIGKILL", 9):
            return (
                f"the process was killed (SIGKILL), as the system does when memory runs out. {MEMORY_REMEDY}"
            )
        if status == -getattr(signal, "SIGVTALRM", 26):
            return "it does not end, and was stopped at its limit of CPU time"
        how = f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        self._log.seek(0)
        log = self._log.read()[-65536:].decode(errors="replace")
        last = _WARNING.sub("", log.partition("Fatal Python error")[0]).strip().rpartition("\n")[2]
        return f"the process {how}" + (f" after: {last[:300]}" if last else "")

    def close(self) -> None:
        if self._log.closed:
            return
        with contextlib.suppress(OSError):
            if hasattr(os, "killpg"):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        with contextlib.suppress(OSError):
            assert self._process.stdin is not None
            self._process.stdin.close()
        self._log.close()
        shutil.rmtree(self._scratch, ignore_errors=True)


_idle: dict[str, Worker] = {}
_lock = threading.Lock()


def _take(name: str) -> Worker:
    with _lock:
        worker = _idle.pop(name, None)
    if worker is not None and not worker.is_usable():
        worker.close()
        worker = None
    return worker or Worker()


def _put_back(name: str, worker: Worker) -> None:
    with _lock:
        surplus = [_idle.pop(name)] if name in _idle else []
        _idle[name] = worker
        surplus += [_idle.pop(old) for old in list(_idle)[:-_KEPT]]
    for each in surplus:
        each.close()


def warm(name: str) -> None:
    """Start the backend's worker, so that it imports torch while the caller does other work."""
    _put_back(name, _take(name))


def perform_isolated(job: Job, timeout: float, report: Report) -> Ran | Stopped:
    worker = _take(job.backend.name)
    outcomes: list[Ran | Stopped] = []

    def watching(event: str | Served) -> None:
        outcomes.extend([event.outcome] if isinstance(event, Served) else [])
        report(event)

    outcome = worker.perform(job, timeout, watching)
    if any(isinstance(each, Stopped) and "cuda" in each.reason.lower() for each in (outcome, *outcomes)):
        worker.close()  # A failed kernel spoils the device's context for good.
    _put_back(job.backend.name, worker)
    return outcome


@atexit.register
def close_workers() -> None:
    while _idle:
        _idle.popitem()[1].close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
