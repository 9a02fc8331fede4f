"""Torch-TensorRT's own dry run where it can be had, and an estimate of it elsewhere."""

from dataclasses import replace

from torch import fx

from numerics.backends.base import Backend, Compiled, Options
from numerics.backends.execution import Executor
from numerics.backends.partitions import describe, segment_of
from numerics.backends.stages import Stopped
from numerics.backends.torch_tensorrt import Compilation, TorchTensorRT
from numerics.coverage.estimate import NO_CONVERTER, estimate
from numerics.coverage.surveys import MEASURED, NoAnswerError, Survey, steps_of
from numerics.program.graph import Program


class DryRun(Backend):
    """Lowers and partitions in the backend's worker, and builds nothing."""

    def __init__(self, backend: TorchTensorRT) -> None:
        self.backend, self.name, self.isolated = backend, backend.name, backend.isolated

    def load(self) -> None:
        self.backend.load()

    def compile(self, program: Program, options: Options) -> Compiled:
        import torch_tensorrt

        def refusal(node: fx.Node) -> str | None:
            if segment_of(node) is not None:
                return None
            has_converter = node.target in torch_tensorrt.dynamo.conversion.DYNAMO_CONVERTERS
            return "its converter refuses this call" if has_converter else NO_CONVERTER

        graph = Compilation(program, options, self.backend.device()[0]).dry_run()
        found = Survey(
            steps_of(list(graph.nodes), refusal),
            MEASURED,
            f"by the dry run of Torch-TensorRT {torch_tensorrt.__version__}",
            falls_back=True,
            segments=describe(graph, program)["segments"],
        )
        return Compiled(lambda *inputs: (), details={"survey": found})


def survey(program: Program, executor: Executor) -> Survey:
    backend = executor.backend
    if not isinstance(backend, TorchTensorRT) or backend.unavailable():
        return estimate(program)
    outcome = replace(executor, backend=DryRun(backend)).run(program)
    if not isinstance(outcome, Stopped):
        found: Survey = outcome.details["survey"]
        return found
    if outcome.stage != "load":
        raise NoAnswerError(f"its dry run failed: {outcome.reason}")
    guess = estimate(program)
    return replace(guess, notes=(*guess.notes, f"the dry run could not be used: {outcome.reason}"))
