"""Torch-TensorRT's own dry run where it can be had, and an estimate of it elsewhere."""

from torch import fx

from numerics.backends.base import Options
from numerics.backends.execution import Executor
from numerics.backends.partitions import describe, segment_of
from numerics.backends.stages import Stopped
from numerics.backends.torch_tensorrt import Compilation, TorchTensorRT
from numerics.coverage.asking import ask
from numerics.coverage.estimate import NO_CONVERTER, estimate
from numerics.coverage.surveys import MEASURED, NoAnswerError, Survey, UnavailableError, steps_of
from numerics.program.graph import Program


def dry_run(backend: TorchTensorRT, program: Program, options: Options) -> Survey:
    import torch_tensorrt

    def refusal(node: fx.Node) -> str | None:
        if segment_of(node) is not None:
            return None
        has_converter = node.target in torch_tensorrt.dynamo.conversion.DYNAMO_CONVERTERS
        return "its converter refuses this call" if has_converter else NO_CONVERTER

    graph = Compilation(program, options, backend.device()[0]).dry_run()
    method = f"by the dry run of Torch-TensorRT {torch_tensorrt.__version__}"
    segments = describe(graph, program)["segments"]
    return Survey(steps_of(list(graph.nodes), refusal), MEASURED, method, falls_back=True, segments=segments)


def survey(program: Program, executor: Executor) -> Survey:
    try:
        outcome = ask(executor, program, dry_run)
    except UnavailableError:
        return estimate(program)
    if isinstance(outcome, Stopped):
        raise NoAnswerError(f"its dry run failed: {outcome.reason}")
    found: Survey = outcome.details["answer"]
    return found
