"""Reading a saved graph in a process of its own, since a native parser may crash or hang on a broken file."""

import contextlib
import gc
import importlib
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numerics._errors import NumericsError, TargetError, summarize
from numerics._logging import is_verbose
from numerics.linting.view import Graph


def read_isolated(reader: str, path: Path, timeout: float, *arguments: Any) -> Graph:
    """Call `reader`, given as `module:function`, on the path."""
    package = str(Path(__file__).parents[2])
    start = f"import sys; sys.path.append({package!r}); from {__name__} import serve; serve()"
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", start],
            input=pickle.dumps((reader, path, arguments, is_verbose())),
            stdout=subprocess.PIPE,
            stderr=None if is_verbose() else subprocess.DEVNULL,
            env=os.environ
            | {"OPENBLAS_NUM_THREADS": "1"},  # Starting its threads takes longer than a small file.
            timeout=timeout,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise TargetError(
            f"{path} was not read within {timeout:g} s. Allow more time with --timeout."
        ) from None
    if status := done.returncode:
        how = f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        raise TargetError(f"{path} cannot be read: its parser {how}. Check that the file is whole and valid.")
    result: Graph | NumericsError = pickle.loads(done.stdout)
    if isinstance(result, NumericsError):
        raise result
    return result


@contextlib.contextmanager
def without_collector() -> Iterator[None]:
    """A graph is many objects and no cycles, so collecting as it grows only costs time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def serve() -> None:
    gc.disable()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a parser prints stays out of the reply.
    reader, path, arguments, verbose = pickle.load(sys.stdin.buffer)
    module, _, function = reader.partition(":")
    try:
        result = getattr(importlib.import_module(module), function)(path, *arguments)
    except NumericsError as error:
        result = error
    except Exception as error:
        if verbose:
            sys.excepthook(type(error), error, error.__traceback__)
        result = TargetError(
            f"{path} cannot be read ({summarize(error, 240)}). Check that the file is valid."
        )
    with replies:
        pickle.dump(result, replies, pickle.HIGHEST_PROTOCOL)
    os._exit(0)  # Tearing a large graph down would only cost time.
