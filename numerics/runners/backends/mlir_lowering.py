"""Torch-MLIR's lowering, bounded in memory and time, and with the op that it fails on named."""

import contextlib
import functools
import os
import re
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from numerics.model.program.files import OnnxJob
from numerics.runners.backends.base import BackendError, Job

_BYTES, _BYTES_PER_CORE, _COPIES = 1 << 30, 32 << 20, 16
"""What a lowering may allocate: a base, a share for each of its threads, and copies of the weights."""
_SECONDS, _SECONDS_PER_NODE, _BYTES_PER_SECOND = 20, 0.5, 4 << 20
"""The CPU time that it may take: a base, and more for each node and for the weights."""
_LOG_BYTES = 1 << 20


def lower(job: Job, dialect: str = "linalg-on-tensors") -> Any:
    """The program as an MLIR module. Its buffers are all persistent, as the importer needs."""
    from torch_mlir import fx

    if job.file:
        weights = sum(path.stat().st_size for path in (job.file.path, *job.file.data))
        lowering = functools.partial(_lower_file, job, job.file, dialect)
    else:
        weights = sum(tensor.nbytes for tensor in job.program.weights.tensors())
        lowering = functools.partial(fx.export_and_import, job.exported(), output_type=dialect)
    allowance = _BYTES + _BYTES_PER_CORE * (os.cpu_count() or 1) + _COPIES * weights
    seconds = _SECONDS + _SECONDS_PER_NODE * len(job.program.nodes) + weights / _BYTES_PER_SECOND
    # Running out of memory often ends the worker, whose last line then goes into the reason.
    print(f"Torch-MLIR began a lowering, which is stopped at {allowance >> 20} MiB", file=sys.stderr)
    with _standard_error() as written:
        try:
            with _growth_limited(allowance), _time_limited(seconds):
                module = lowering()
        except MemoryError:
            raise BackendError(
                f"its lowering does not end, and was stopped at {allowance >> 20} MiB"
            ) from None
        except Exception as error:
            # The passes name the op on standard error, and leave it out of the exception.
            if said := first_error(written().decode(errors="replace")):
                raise BackendError(said) from error
            raise
    print("Torch-MLIR finished its lowering", file=sys.stderr)
    return module


def _lower_file(job: Job, file: OnnxJob, dialect: str) -> Any:
    """The importer needs every value's type, and few lowerings take open sizes, so they are bound."""
    import onnx
    from torch_mlir import compiler_utils, ir
    from torch_mlir.dialects import torch as torch_dialect
    from torch_mlir.extras import onnx_importer

    model, ranges = onnx.load(file.path, format="protobuf"), job.ranges()
    graph, outputs = model.graph, {item.name: item for item in model.graph.output}
    graph.name = "main"
    inputs = [item for item in graph.input if item.name in file.inputs]
    for value in inputs:
        shape = value.type.tensor_type.shape
        shape.ClearField("dim")
        for low, high in zip(*ranges[file.inputs[value.name]], strict=True):
            shape.dim.add(**{"dim_value": low} if low == high else {})
    for field in ("input", "output", "value_info"):
        graph.ClearField(field)
    graph.input.extend(inputs)
    graph.output.extend(outputs[name] for name in file.outputs)
    for value in graph.output:
        value.type.tensor_type.ClearField("shape")
    context = ir.Context()
    torch_dialect.register_dialect(context)
    described = onnx_importer.ModelInfo(onnx.shape_inference.infer_shapes(model, data_prop=True))
    module = described.create_module(context=context)
    onnx_importer.NodeImporter.define_function(described.main_graph, module.operation).import_all()
    pipeline = "builtin.module(torch-onnx-to-torch-backend-pipeline)"
    compiler_utils.run_pipeline_with_repro_report(module, pipeline, "Lowering ONNX to the torch dialect")
    return compiler_utils.lower_mlir_module(False, compiler_utils.OutputType.get(dialect), module)


def first_error(diagnostics: str) -> str | None:
    """The first error among an MLIR tool's diagnostics, without its location."""
    found = re.search(r"error: (.+)", diagnostics)
    return found[1][:400] if found else None


@contextlib.contextmanager
def _growth_limited(allowance: int) -> Iterator[None]:
    """On some graphs a pass rewrites for ever, and would take all of the machine's memory."""
    if sys.platform != "linux":
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    limits = [used + allowance, *(number for number in before if number != resource.RLIM_INFINITY)]
    resource.setrlimit(resource.RLIMIT_DATA, (min(limits), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


@contextlib.contextmanager
def _time_limited(seconds: float) -> Iterator[None]:
    """A pass that spins holds the GIL, so only a signal's default action stops it. That ends the worker."""
    if sys.platform == "win32":
        yield
        return
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


@contextlib.contextmanager
def _standard_error() -> Iterator[Callable[[], bytes]]:
    """Reads what is written there. A worker's log stays in place, to hold a crash's last words."""
    try:
        start = os.fstat(2).st_size
        os.pread(2, 1, start)
    except (OSError, AttributeError):
        pass
    else:
        yield lambda: os.pread(2, _LOG_BYTES, start)
        return
    with tempfile.TemporaryFile(buffering=0) as log, os.fdopen(os.dup(2), "wb") as original:

        def written() -> bytes:
            log.seek(0)
            return log.read()

        os.dup2(log.fileno(), 2)
        try:
            yield written
        finally:
            os.dup2(original.fileno(), 2)
            original.write(written())
