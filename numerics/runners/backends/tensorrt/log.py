"""TensorRT gives the cause of a failure to its logger, and only False or None to its caller."""

import functools
import sys
from collections import deque
from typing import Any, TypeVar

from numerics._support.logs import is_verbose
from numerics.runners.backends.base import BackendError

T = TypeVar("T")
_KEPT = 8


class Log:
    """The messages that TensorRT has logged."""

    def __init__(self, trt: Any) -> None:
        errors, warnings = deque[str](maxlen=_KEPT), deque[str](maxlen=_KEPT)
        self.errors, self.warnings = errors, warnings
        levels = trt.ILogger.Severity
        kept = {levels.INTERNAL_ERROR: errors, levels.ERROR: errors, levels.WARNING: warnings}

        class Logger(trt.ILogger):
            def __init__(self) -> None:
                trt.ILogger.__init__(self)

            def log(self, severity: Any, msg: str) -> None:
                if severity in kept:
                    kept[severity].append(" ".join(msg.split()))
                if severity != levels.VERBOSE and is_verbose():
                    print(f"TensorRT: {msg}", file=sys.stderr)

        self.logger = Logger()

    def clear(self) -> None:
        self.errors.clear()
        self.warnings.clear()

    def failure(self, action: str, *causes: str) -> BackendError:
        """With the errors logged since `clear`, or else the warnings."""
        logged = self.errors or (() if causes else self.warnings)
        said = "; ".join(dict.fromkeys([*causes, *logged])) or "it logged no cause"
        return BackendError(f"TensorRT could not {action}: {said}")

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


@functools.cache
def log_of(trt: Any) -> Log:
    """TensorRT keeps the first logger that it is given, so one serves the process for good."""
    return Log(trt)
