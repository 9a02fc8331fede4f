"""The worker process: it takes jobs on standard input and answers on standard output."""

import contextlib
import faulthandler
import gc
import os
import pickle
import queue
import select
import shutil
import signal
import sys
import threading
from typing import IO


def _listen(stream: IO[bytes], inbox: "queue.Queue[bytes]") -> None:
    from numerics.backends.wire import receive

    while (data := receive(stream)) is not None:
        inbox.put(data)
    os._exit(1)


def _watch_parent(scratch: str) -> None:
    """Fork a sentinel that clears up once the parent has gone, even while a compiler holds the GIL."""
    if not hasattr(os, "fork"):
        return
    parent, group = os.getppid(), os.getpgrp()
    if os.fork():
        return
    os.closerange(1, 3)
    hangup = select.poll()
    hangup.register(0, select.POLLHUP)
    with contextlib.suppress(OSError):
        while not hangup.poll(500):  # A child of the parent may hold the pipe open, so ask after it too.
            os.kill(parent, 0)
    with contextlib.suppress(OSError):
        os.setpgid(0, 0)
        os.killpg(group, signal.SIGKILL)  # The worker, and the compilers that it started.
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def main() -> None:
    _watch_parent(sys.argv[1])
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # Whatever a runtime prints goes to the log.
    faulthandler.enable()

    import torch

    from numerics._errors import summarize
    from numerics._logging import LOG
    from numerics.backends.host import keep_scratch_in
    from numerics.backends.stages import Stopped, perform
    from numerics.backends.wire import encode, send

    keep_scratch_in(sys.argv[1])
    inbox: queue.Queue[bytes] = queue.Queue()
    threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()
    while True:
        folder, sys.path[:], threads, level = pickle.loads(inbox.get())
        os.chdir(folder)
        torch.set_num_threads(threads)
        LOG.setLevel(level)
        try:
            job = pickle.loads(inbox.get())
        except Exception as error:
            send(replies, encode(Stopped("load", summarize(error))))
            continue
        send(replies, encode(perform(job, lambda event: send(replies, encode(event)))))
        del job
        if not gc.get_freeze_count():
            gc.freeze()  # What the first job imported need not be scanned again.
