"""Whether TensorRT can work here. Only a constructed `Builder` shows that it can."""

import contextlib
import functools

from numerics._support.errors import NumericsError
from numerics._support.worker_process import RemoteError
from numerics._support.workers import Worker, WorkerLostError

OLDEST = 10
_SECONDS = 120


@functools.cache
def startup_problem() -> str | None:
    """Why TensorRT does not start, asked in a worker since a broken installation may crash its process."""
    with contextlib.closing(Worker()) as worker:
        try:
            worker.call(_start, timeout=_SECONDS)
        except (NumericsError, RemoteError, WorkerLostError) as error:
            return f"TensorRT does not start ({error}); check its libraries and the GPU's driver"
    return None


def _start() -> None:
    import tensorrt as trt

    if int(trt.__version__.split(".")[0]) < OLDEST:
        raise NumericsError(f"version {trt.__version__} is installed, and {OLDEST} or later is needed")
    logger = trt.Logger(trt.Logger.ERROR)
    trt.Builder(logger)
