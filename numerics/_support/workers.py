"""Calling a function in a warm worker process, where a crash or a hang harms nothing."""

import atexit
import contextlib
import io
import multiprocessing
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from numerics._support import worker_process
from numerics._support.errors import MEMORY_REMEDY
from numerics._support.logs import LOG, Progress, is_verbose, quietly
from numerics._support.time_limits import IMPORT_SECONDS

_IDLE_WORKERS = 6
_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}
_WARNING = re.compile(r"^\S.*:\d+: \w*Warning: .*\n(  .*\n)?", re.MULTILINE)
_CHANGING = ("PYTEST_CURRENT_TEST", "TORCHINDUCTOR_CACHE_DIR")
"""Variables that libraries set as they go. A change in any other needs a new worker."""


class WorkerLostError(Exception):
    """The worker died or was stopped. The message says how."""

    def __init__(self, reason: str, at_limit: bool = False) -> None:
        super().__init__(reason)
        self.at_limit = at_limit
        """Whether the time or the memory that it was given ran out."""


def worker_environment() -> dict[str, str]:
    """The caller's environment. Telemetry is off unless that says otherwise."""
    return _NO_TELEMETRY | {name: value for name, value in os.environ.items() if name not in _CHANGING}


class Worker:
    """One process, which answers calls until it is closed or lost."""

    def __init__(self, *preloaded: str) -> None:
        """Start the process, which imports the modules `preloaded` while it waits."""
        self._setting = worker_environment(), is_verbose()
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._scratch = tempfile.mkdtemp(prefix="numerics-worker-")
        self._kept: dict[int, Any] = {}
        self._connection, theirs = multiprocessing.Pipe()
        package = str(Path(__file__).parents[2])
        start = (
            f"import sys; sys.path.append({package!r}); from {worker_process.__name__} import main; main()"
        )
        arguments = [self._scratch, type(theirs).__name__, str(theirs.fileno()), *preloaded]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", start, *arguments],
                stdin=subprocess.PIPE,  # Never written: it closes when this process ends.
                stdout=2 if is_verbose() else self._log,
                stderr=subprocess.STDOUT,
                env=worker_environment() | dict(os.environ),
                start_new_session=True,
                **_inheriting(theirs.fileno()),
            )

    @property
    def is_closed(self) -> bool:
        return self._log.closed

    def is_usable(self) -> bool:
        return self._process.poll() is None and self._setting == (worker_environment(), is_verbose())

    def call(
        self,
        function: Callable[..., Any],
        *args: Any,
        timeout: float,
        progress: Progress = quietly,
        keep: Iterable[Any] = (),
        pickler: type[pickle.Pickler] = pickle.Pickler,
    ) -> Any:
        """Give `function(*args)`, or raise `NumericsError`, `RemoteError` or `WorkerLostError`.

        The objects in `keep` are sent once, and stay in the worker until `forget`. The pickler's `scratch`
        is a folder that goes with the worker.
        """
        request = self._request(function, args, keep, pickler)
        self._log.truncate(0)
        try:
            with contextlib.suppress(OSError):
                self._connection.send_bytes(request.getbuffer())
            del request
            kind, value = self._next_reply(max(timeout, IMPORT_SECONDS))
            while kind == worker_process.REPORTED:
                if value:
                    progress(value)
                kind, value = self._next_reply(timeout)
        except BaseException:
            self.close()
            raise
        if kind == worker_process.RAISED:
            raise value
        return value

    def _request(self, function: Any, args: Any, keep: Iterable[Any], pickler: Any) -> io.BytesIO:
        new = {id(value): value for value in keep if id(value) not in self._kept}
        kept, request = self._kept | new, io.BytesIO()

        class Sending(pickler):
            scratch = self._scratch

        class Referring(Sending):
            def persistent_id(self, value: Any) -> int | None:
                return id(value) if id(value) in kept else None

        pickle.dump((os.getcwd(), sys.path, LOG.level), request, pickle.HIGHEST_PROTOCOL)
        Sending(request, pickle.HIGHEST_PROTOCOL).dump(new)
        Referring(request, pickle.HIGHEST_PROTOCOL).dump((function, args))
        self._kept = kept
        return request

    def _next_reply(self, limit: float) -> tuple[int, Any]:
        """Wait for a reply, or for the worker's death: a child of it may hold the connection open."""
        deadline = time.monotonic() + limit
        with contextlib.suppress(EOFError, OSError):
            while (left := deadline - time.monotonic()) > 0:
                if self._connection.poll(min(left, 1)):
                    return pickle.loads(self._connection.recv_bytes())
                if self._process.poll() is not None:
                    raise EOFError
            reason = f"no answer within {limit:g} s, so it was stopped. Allow more time with --timeout"
            raise WorkerLostError(reason, at_limit=True)
        raise self._cause_of_death()

    def _cause_of_death(self) -> WorkerLostError:
        try:
            status = self._process.wait(5)
        except subprocess.TimeoutExpired:
            return WorkerLostError("the process closed its connection")
        if status == -getattr(signal, "SIGKILL", 9):
            reason = "the process was killed (SIGKILL), as the system does when memory runs out"
            return WorkerLostError(f"{reason}. {MEMORY_REMEDY}", at_limit=True)
        if status == -getattr(signal, "SIGVTALRM", 26):
            return WorkerLostError("it does not end, and was stopped at its limit of CPU time")
        how = f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        self._log.seek(0)
        last = last_words(self._log.read())
        return WorkerLostError(f"the process {how}" + (f" after: {last}" if last else ""))

    def forget(self) -> None:
        """Free the objects that the worker was told to keep."""
        with contextlib.suppress(OSError):
            self._connection.send_bytes(b"")
        self._kept = {}

    def close(self) -> None:
        if self.is_closed:
            return
        with contextlib.suppress(OSError):
            if hasattr(os, "killpg"):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        with contextlib.suppress(OSError):
            assert self._process.stdin is not None
            self._process.stdin.close()
        self._connection.close()
        self._log.close()
        shutil.rmtree(self._scratch, ignore_errors=True)


def last_words(log: bytes) -> str:
    """The last line that a process wrote before it ended, warnings aside."""
    text = log[-65536:].decode(errors="replace").partition("Fatal Python error")[0]
    return _WARNING.sub("", text).strip().rpartition("\n")[2][:300]


def _inheriting(handle: int) -> dict[str, Any]:
    if sys.platform != "win32":
        return {"pass_fds": [handle]}
    os.set_handle_inheritable(handle, True)
    return {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})}


_idle: dict[str, Worker] = {}
_lock = threading.Lock()


@contextlib.contextmanager
def borrowed(name: str, *preloaded: str) -> Iterator[Worker]:
    """The idle worker that goes by `name`, or a new one. It stays warm afterwards."""
    with _lock:
        worker = _idle.pop(name, None)
    if worker is None or not worker.is_usable():
        if worker:
            worker.close()
        worker = Worker(*preloaded)
    try:
        yield worker
    finally:
        with _lock:
            surplus = [_idle.pop(name)] if name in _idle else []
            _idle[name] = worker
            surplus += [_idle.pop(old) for old in list(_idle)[:-_IDLE_WORKERS]]
        for other in surplus:
            other.close()


def forget(name: str) -> None:
    """Have the idle worker that goes by `name` free what it keeps."""
    with _lock:
        if name in _idle:
            _idle[name].forget()


@atexit.register
def close_workers() -> None:
    while _idle:
        _idle.popitem()[1].close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
