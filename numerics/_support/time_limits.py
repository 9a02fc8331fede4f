"""The timeout, for work in this process. A watchdog interrupts a stage that overruns, as Ctrl-C would."""

import contextlib
import ctypes
import importlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from numerics._support.errors import NumericsError

IMPORT_SECONDS = 120.0
"""For importing what a stage needs, which is not the stage's own time."""
_TICK, _AGAIN_SECONDS = 0.1, 5.0
_SIGNAL = getattr(signal, "SIGURG", None)
"""Ignored by default, so a late one does no harm. SIGALRM is pytest-timeout's."""


class OutOfTimeError(NumericsError):
    """A stage passed the timeout before there was a result to report it in."""


class _Interrupt(BaseException):
    """It is no `Exception`, so that the stage's own code does not take it for a failure and go on."""


class DeadlineReached(BaseException):
    """The time for a whole piece of work is up. It unwinds as Ctrl-C does."""


def _imports_under_way() -> int:
    """Counted by their locks. Walking another thread's frames can crash Python 3.11."""
    return len(getattr(vars(importlib).get("_bootstrap"), "_module_locks", ()))


@dataclass
class _Stage:
    name: str
    limit: float
    spent: float = 0.0
    importing: float = 0.0
    interrupts: int = 0
    outer_imports: int = field(default_factory=_imports_under_way)

    def reason(self) -> str:
        return f"{self.name} did not end within {self.limit:g} s. Allow more time with --timeout"


class _Watchdog(threading.Thread):
    """Times the stages of the thread that made it."""

    def __init__(self, seconds: float) -> None:
        super().__init__(name="numerics-timeout", daemon=True)
        self.seconds, self.done = seconds, threading.Event()
        self.stage: _Stage | None = None
        self.deadline, self._is_due = math.inf, False
        self.imports = 0
        """Those that were under way when the deadline was set."""
        self.signals = _SIGNAL is not None and threading.current_thread() is threading.main_thread()
        self._watched = threading.get_ident()

    def run(self) -> None:
        last = time.monotonic()
        while not self.done.wait(_TICK):
            passed, last = time.monotonic() - last, time.monotonic()
            if last >= self.deadline and _imports_under_way() <= self.imports:
                self.deadline, self._is_due = last + _AGAIN_SECONDS, True
                self._interrupt(DeadlineReached)
            if (current := self.stage) is None:
                continue
            if _imports_under_way() > current.outer_imports and current.importing < IMPORT_SECONDS:
                current.importing += passed
                continue
            current.spent += passed
            if current.spent > current.limit + current.interrupts * _AGAIN_SECONDS and current is self.stage:
                current.interrupts += 1
                self._interrupt(_Interrupt)

    def _interrupt(self, kind: type[BaseException]) -> None:
        if self.signals and _SIGNAL:  # It also ends a sleep or a blocking read.
            signal.pthread_kill(self._watched, _SIGNAL)
        else:
            thread, error = ctypes.c_ulong(self._watched), ctypes.py_object(kind)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)

    def on_signal(self, *_: object) -> None:
        is_due, self._is_due = self._is_due, False
        if is_due and self.deadline < math.inf:
            raise DeadlineReached
        if self.stage and self.stage.interrupts:
            raise _Interrupt


_WATCHDOG: ContextVar[_Watchdog | None] = ContextVar("watchdog", default=None)


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Give each `stage` within this many seconds."""
    with contextlib.ExitStack() as stack:
        watchdog = _Watchdog(seconds)
        if watchdog.signals and _SIGNAL:
            stack.callback(
                signal.signal, _SIGNAL, signal.signal(_SIGNAL, watchdog.on_signal) or signal.SIG_DFL
            )
        stack.callback(_WATCHDOG.reset, _WATCHDOG.set(watchdog))
        watchdog.start()
        stack.callback(watchdog.join)
        stack.callback(watchdog.done.set)
        try:
            yield
        except _Interrupt:  # It came just as its stage ended.
            raise OutOfTimeError(_Stage("a stage", seconds).reason()) from None
        except Exception as error:
            if is_out_of_time(error):  # No result took up a stage's own error.
                raise OutOfTimeError(str(error)) from None
            raise


@contextlib.contextmanager
def stage(name: str, error: Callable[[str], Exception] = OutOfTimeError, least: float = 0) -> Iterator[None]:
    """Raise `error` once this has taken the time limit, or `least` seconds if that is more.

    A stage within another is part of that one. It also serves as a decorator.
    """
    watchdog = _WATCHDOG.get()
    if watchdog is None or watchdog.stage:
        yield
        return
    watchdog.stage = current = _Stage(name, max(watchdog.seconds, least))
    try:
        yield
    except (Exception, _Interrupt):  # Native code may have made another exception of it.
        if not current.interrupts:
            raise
    finally:
        watchdog.stage = None
    if current.interrupts:  # Even if it went on: what it gave then is not what it would have given.
        raise error(current.reason()) from OutOfTimeError(current.reason())


@contextlib.contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Within a `time_limit`, raise `DeadlineReached` after so many seconds, wherever the work then is."""
    if (watchdog := _WATCHDOG.get()) is None:
        yield
        return
    watchdog.imports, watchdog.deadline = _imports_under_way(), time.monotonic() + seconds
    try:
        yield
    finally:
        watchdog.deadline = math.inf


def is_out_of_time(error: BaseException) -> bool:
    """Whether a stage raised it at its limit. It then says nothing of the model or its inputs."""
    return isinstance(error.__cause__, OutOfTimeError)


def restart_stage() -> None:
    """Start the clock of the stage under way anew."""
    if (watchdog := _WATCHDOG.get()) and watchdog.stage:
        watchdog.stage.spent = 0.0
