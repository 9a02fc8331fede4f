"""What the builder of TensorRT for RTX makes of an ONNX graph that is diagnosed for TensorRT."""

from dataclasses import replace

from numerics.comparison.checker import RunnerResult
from numerics.comparison.reference import Reference
from numerics.diagnosis.records import Diagnosis
from numerics.model.program.program import Program
from numerics.model.runs import Stopped
from numerics.runners.backends.onnx_export import file_job
from numerics.runners.backends.simulated import Sim
from numerics.runners.backends.tensorrt import TensorRT, TensorRTRtx
from numerics.runners.backends.tensorrt.kernels import Kernel
from numerics.runners.runner import Runner
from numerics.runners.sessions.quantised_files import feeds_of


def kernels_of(reference: Reference, runner: Runner) -> list[Kernel] | Stopped | None:
    """Build the graph that was judged. None where that builder has no say."""
    backend = runner.backend
    is_simulated = isinstance(backend, Sim) and backend.device.policy.is_given_onnx
    if not (is_simulated or isinstance(backend, TensorRT)):
        return None
    builder = backend if isinstance(backend, TensorRTRtx) else TensorRTRtx()
    program: Program = reference.prepared_for(runner).rewritten.program
    if program.file is None or builder.unavailable():
        return None
    from numerics.onnx.cut import traced_of

    runner.progress(f"building with {builder.product}")
    feeds = feeds_of(program, program.feed(reference.source.target.sample))
    job = file_job(traced_of(program).model, feeds, runner.options(program))
    return replace(runner, backend=builder).ask(builder.kernels, job)


def with_kernels(diagnosis: Diagnosis, judged: RunnerResult) -> Diagnosis:
    """Give each culprit the fused kernel that holds its node, and the other nodes of that kernel."""
    reference, culprits = judged.call.reference, []
    if not isinstance(reference, Reference) or not any(culprit.op_type for culprit in diagnosis.culprits):
        return diagnosis
    if not isinstance(kernels := kernels_of(reference, judged.runner), list):
        return diagnosis
    from numerics.onnx.cut import traced_of

    own = traced_of(reference.source.original).model.nodes  # A conversion adds casts.
    for culprit in diagnosis.culprits:
        if kernel := next((kernel for kernel in kernels if culprit.node in kernel.nodes), None):
            others = tuple(node for node in kernel.nodes if node != culprit.node and node in own)
            culprit = replace(culprit, kernel=kernel.name, fused_with=others)
        culprits.append(culprit)
    return replace(diagnosis, culprits=tuple(culprits))
