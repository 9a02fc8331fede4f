"""The worker process: it takes jobs on standard input and answers on standard output."""

import contextlib
import faulthandler
import os
import pickle
import queue
import signal
import sys
import threading
from typing import IO


def _leave(*_: object) -> None:
    """End this process, and the compilers that it started."""
    if hasattr(os, "killpg"):
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _listen(stream: IO[bytes], inbox: "queue.Queue[bytes]") -> None:
    from numerics.backends.wire import receive

    while (data := receive(stream)) is not None:
        inbox.put(data)
    _leave()


def _watch_parent() -> None:
    """Fork a sentinel that ends the group once the parent has gone, even while a compiler holds the GIL."""
    if hasattr(os, "fork") and (parent := os.getppid()) and os.fork() == 0:
        os.closerange(0, 3)
        with contextlib.suppress(OSError):
            while True:
                os.kill(parent, 0)
                threading.Event().wait(0.5)
        _leave()


def main() -> None:
    _watch_parent()
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # Whatever a runtime prints goes to the log.
    faulthandler.enable()

    import torch

    from numerics._errors import summarize
    from numerics._logging import LOG
    from numerics.backends.stages import Stopped, perform
    from numerics.backends.wire import encode, send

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
        send(replies, encode(perform(job, lambda stage: send(replies, encode(stage)))))
        del job


if __name__ == "__main__":
    main()
