"""Running functions in a copy of this process, so that nothing they do in memory reaches the tests."""

import contextlib
import ctypes
import functools
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from numerics._support.errors import summarize
from numerics.pytest_plugin.portability.assess import NoAnswerError

Request = TypeVar("Request")
Answer = TypeVar("Answer")
_SOFT_PAUSE = 1


@functools.cache
def _thread_releaser() -> Any:
    """OpenMP's threads do not survive a fork, and a child that expects them hangs. This ends them."""
    # Once autograd has started its threads for a GPU, it refuses to run in a forked child.
    if sys.platform != "linux" or torch.cuda.is_available():
        return None
    return getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)


def can_fork() -> bool:
    return _thread_releaser() is not None


class Fork(Generic[Request, Answer]):
    """A copy of this process as it is now, which answers one request after another."""

    def __init__(self, serve: Callable[[Request], Answer]) -> None:
        _thread_releaser()(_SOFT_PAUSE)
        self._pipe, theirs = multiprocessing.Pipe()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # About other threads, such as xdist's.
            self._child = os.fork()
        if not self._child:
            try:
                self._pipe.close()
                gc.freeze()  # A collection would touch, and so copy, every page of the parent.
                while True:
                    theirs.send(_answer(serve, theirs.recv()))
            finally:
                os._exit(0)
        theirs.close()

    def ask(self, request: Request, timeout: float) -> Answer:
        """After a `NoAnswerError` it can only be closed."""
        try:
            self._pipe.send_bytes(pickle.dumps(request))  # `send` would share a tensor through a socket.
            if not self._pipe.poll(timeout):
                raise NoAnswerError("a rerun took too long, and was stopped")
            answer: Answer = self._pipe.recv()
        except (EOFError, OSError):
            raise NoAnswerError("a rerun ended its process") from None
        if isinstance(answer, NoAnswerError):
            raise answer
        return answer

    def close(self) -> None:
        self._pipe.close()
        with contextlib.suppress(ProcessLookupError, ChildProcessError):  # A test may have waited for it.
            os.kill(self._child, signal.SIGKILL)
            os.waitpid(self._child, 0)


def _answer(serve: Callable[[Any], Any], request: Any) -> Any:
    try:
        return serve(request)
    except NoAnswerError as error:
        return error
    except BaseException as error:
        return NoAnswerError(f"a rerun raised {summarize(error)}")
