"""TensorRT's ONNX parser where it can be had. Elsewhere, Torch-TensorRT's ops stand in for TensorRT's."""

from dataclasses import replace

from numerics.backends.base import Options
from numerics.backends.execution import Executor
from numerics.backends.tensorrt import TensorRT
from numerics.coverage.estimate import estimate
from numerics.coverage.surveys import Survey, UnavailableError
from numerics.coverage.trials import try_ops
from numerics.program.graph import Program

_OTHER_PATH = "tensorrt goes through ONNX, whose parser has other gaps and cannot be run here"


def parse(backend: TensorRT, program: Program, options: Options) -> None:
    backend.parse(program)


def survey(program: Program, executor: Executor) -> Survey:
    try:
        return try_ops(
            program, executor, parse, "by giving the graph and its parts to TensorRT's ONNX parser"
        )
    except UnavailableError:
        guess = estimate(program)
        return replace(guess, falls_back=False, notes=(*guess.notes, _OTHER_PATH))
