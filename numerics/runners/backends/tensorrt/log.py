"""TensorRT gives the cause of a failure to its logger, and only False or None to its caller."""

import functools
import importlib
import re
import sys
from collections import deque
from pathlib import Path
from typing import Any, TypeVar

from numerics._support.logs import is_verbose
from numerics.runners.backends.base import BackendError

T = TypeVar("T")
_KEPT = 8
_CLUTTER = re.compile(r"\[checkMacros\.cpp::catchCudaError.*cudaError 35.*| In \w+ at /\S+:\d+")
"""With no driver, each error is followed by one that says so. Places in NVIDIA's source help nobody."""


class Log:
    """A loaded library, and the messages that it has logged."""

    def __init__(self, trt: Any, product: str) -> None:
        self.trt, self.product = trt, product
        self.errors, self.warnings = deque[str](maxlen=_KEPT), deque[str](maxlen=_KEPT)
        self.layers = ""
        """The builder's list of the kernels of its last engine."""
        self.plugins: set[Path] = set()
        """The libraries in its registry, which takes each only once."""
        owner, levels = self, trt.ILogger.Severity
        kept = {levels.INTERNAL_ERROR: self.errors, levels.ERROR: self.errors, levels.WARNING: self.warnings}

        class Logger(trt.ILogger):
            def __init__(self) -> None:
                trt.ILogger.__init__(self)

            def log(self, severity: Any, msg: str) -> None:
                if severity in kept and (text := tidied(msg)):
                    kept[severity].append(text)
                if msg.startswith("Layers:"):
                    owner.layers = msg
                if severity != levels.VERBOSE and is_verbose():
                    print(f"{product}: {msg}", file=sys.stderr)

        self.logger = Logger()

    def clear(self) -> None:
        self.errors.clear()
        self.warnings.clear()
        self.layers = ""

    def failure(self, action: str, *causes: str) -> BackendError:
        """With the errors logged since `clear`, or else the warnings."""
        logged = self.errors or (() if causes else self.warnings)
        said = "; ".join(dict.fromkeys([*causes, *logged])) or "it logged no cause"
        return BackendError(f"{self.product} could not {action}: {said}")

    def need(self, returned: T, action: str) -> T:
        if returned is None or returned is False:
            raise self.failure(action)
        return returned

    def create(self, kind: Any) -> Any:
        """A `Builder` or a `Runtime`. Where the library gives null, the bindings raise TypeError."""
        try:
            return kind(self.logger)
        except TypeError as error:
            raise self.failure(f"create a {kind.__name__}", str(error)) from None


def tidied(message: str) -> str:
    return " ".join(_CLUTTER.sub("", message).split())


@functools.cache
def log_of(module: str, product: str) -> Log:
    """TensorRT keeps the first logger that it is given, so one serves the process for good."""
    return Log(importlib.import_module(module), product)
