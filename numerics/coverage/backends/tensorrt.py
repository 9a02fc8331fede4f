"""TensorRT's ONNX parser where it can be had. Elsewhere, Torch-TensorRT's ops stand in for TensorRT's."""

from dataclasses import replace

from numerics.backends.execution import Executor
from numerics.coverage.estimate import estimate
from numerics.coverage.surveys import Survey
from numerics.coverage.trials import try_ops
from numerics.program.graph import Program

_OTHER_PATH = (
    "the tensorrt backend goes through ONNX, whose parser has other gaps and needs a GPU to be asked"
)


def survey(program: Program, executor: Executor) -> Survey:
    if executor.backend.unavailable() is None:
        return try_ops(program, executor)
    guess = estimate(program)
    return replace(guess, falls_back=False, notes=(*guess.notes, _OTHER_PATH))
