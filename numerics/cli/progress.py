"""Telling the user that a command is at work: a bar on a terminal, and now and then a line in a log."""

import contextlib
import math
import os
import re
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import IO

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from numerics._support.logs import is_verbose
from numerics.reporting.text import safe

_COUNT = re.compile(r"(\d+) of (?:at most )?(\d+)")
_STAGE = re.compile(r"\S+: \w+")
"""Such as `inductor: compile`, which comes up inside each step that is counted."""
LOG_SECONDS, _VERBOSE_SECONDS = 15.0, 5.0


class _Pace:
    """Says how long a counted piece of work will still take, at the pace of its steps so far."""

    def __init__(self) -> None:
        self._firsts: dict[str, tuple[int, float]] = {}

    def __call__(self, step: str) -> str:
        if not (count := _COUNT.search(step)):
            return step
        done, kind, now = int(count[1]), _COUNT.sub("", step), time.monotonic()
        first, start = self._firsts.get(kind, (done, now))
        if done <= first:
            self._firsts[kind] = done, start if done == first else now
            return step
        left = (int(count[2]) - done + 1) * (now - start) / (done - first)
        time_left = f"{left / 60:.0f} min" if left >= 120 else f"{math.ceil(left)} s"
        return f"{step}, {'up to' if 'at most' in count[0] else 'about'} {time_left} left"


class StepLines:
    """For -v: each kind of step when it first comes up, and from then on now and then."""

    def __init__(self) -> None:
        self._shown: dict[str, float] = {}
        self._paced = _Pace()

    def __call__(self, step: str) -> None:
        kind, now = _COUNT.sub("", step).rstrip("0123456789"), time.monotonic()
        step = self._paced(step)
        if now - self._shown.get(kind, -math.inf) >= _VERBOSE_SECONDS:
            self._shown[kind] = now
            print(f"numerics: {safe(step).plain}", file=sys.stderr)

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """For writing to standard output meanwhile."""
        return contextlib.nullcontext()


class _Heartbeat(StepLines, contextlib.AbstractContextManager["_Heartbeat"]):
    """A thread writes the lines, so that they also come during one long compile."""

    def __init__(self, file: IO[str], first: str) -> None:
        super().__init__()
        self._file, self._step, self._start = file, first, time.monotonic()
        self._done, self._thread = threading.Event(), threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def __call__(self, step: str) -> None:
        if not (_STAGE.fullmatch(step) and _COUNT.search(self._step)):
            self._step = self._paced(step)

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _beat(self) -> None:
        while not self._done.wait(LOG_SECONDS):
            seconds = time.monotonic() - self._start
            print(f"numerics: {safe(self._step).plain} ({seconds:.0f} s)", file=self._file, flush=True)


class _Bar(StepLines, contextlib.AbstractContextManager["_Bar"]):
    def __init__(self, file: IO[str], first: str) -> None:
        super().__init__()
        columns = (
            SpinnerColumn(),
            BarColumn(20),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
        )
        self._bar = Progress(
            *columns, console=Console(file=file), transient=True, redirect_stdout=False, redirect_stderr=False
        )
        self._bar.add_task(first, total=None)
        self._bar.start()

    def __call__(self, step: str) -> None:
        (task,) = self._bar.tasks
        if count := _COUNT.search(step):
            task.completed, task.total = int(count[1]) - 1, int(count[2])
        elif _STAGE.fullmatch(step) and task.total:
            return
        else:
            task.total = None
        task.description = safe(self._paced(step)).plain

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._bar.stop()
        yield
        self._bar.start()


@contextlib.contextmanager
def working(first: str = "starting") -> Iterator[StepLines]:
    """Show progress on standard error, and keep what libraries write there behind -v."""
    if is_verbose():
        yield StepLines()
        return
    with os.fdopen(os.dup(2), "w") as terminal, tempfile.TemporaryFile() as noise:
        sys.stderr.flush()
        os.dup2(noise.fileno(), 2)
        try:
            with _Bar(terminal, first) if terminal.isatty() else _Heartbeat(terminal, first) as progress:
                yield progress
        except KeyboardInterrupt:
            print("numerics: stopped before there was a result, so no report was written.", file=terminal)
            raise
        finally:
            sys.stderr.flush()
            os.dup2(terminal.fileno(), 2)
