"""Running another program, such that its log stays small and none of its processes outlives us."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

from numerics._support import sentinel

LOG_BYTES = 65536
_DRAIN_SECONDS = 2.0
"""A process that left the group may hold the log open for ever."""


def run_program(words: Sequence[str], timeout: float, scratch: Path) -> tuple[int | None, bytes]:
    """Its exit status, or None at the timeout, and the end of what it printed.

    If this process is killed meanwhile, the folder `scratch` is removed too.
    """
    tail = bytearray()
    with _watched(scratch) as watch:
        process = subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,
        )
        reader = threading.Thread(target=_keep_tail, args=(process.stdout, tail), daemon=True)
        try:
            watch(process.pid)
            reader.start()
            status = process.wait(timeout if math.isfinite(timeout) else None)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(OSError):
                if hasattr(os, "killpg"):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.wait()
    reader.join(_DRAIN_SECONDS)
    return status, bytes(tail)


def _keep_tail(log: IO[bytes], tail: bytearray) -> None:
    with log:
        while chunk := log.read(LOG_BYTES):
            tail[:] = (tail + chunk)[-LOG_BYTES:]


@contextlib.contextmanager
def _watched(scratch: Path) -> Iterator[Callable[[int], object]]:
    """Gives a function that hands a process group to a sentinel, which a SIGKILL of ours does not reach."""
    if not hasattr(os, "killpg"):
        yield lambda _: None
        return
    words = [sys.executable, "-I", "-S", sentinel.__file__, str(os.getpid()), str(scratch)]
    with subprocess.Popen(words, stdin=subprocess.PIPE, bufsize=0, start_new_session=True) as process:
        pipe = process.stdin
        assert pipe is not None
        try:
            yield lambda group: pipe.write(b"%d\n" % group)
        finally:
            process.kill()
