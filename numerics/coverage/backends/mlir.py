"""Torch-MLIR supports an op if it lowers to linalg. What IREE then makes of it is not asked."""

from numerics.backends.base import Backend, Options
from numerics.backends.execution import Executor
from numerics.backends.mlir_lowering import lower
from numerics.coverage.surveys import Survey
from numerics.coverage.trials import try_ops
from numerics.program.graph import Program


def lower_to_linalg(backend: Backend, program: Program, options: Options) -> None:
    lower(program)


def survey(program: Program, executor: Executor) -> Survey:
    return try_ops(program, executor, lower_to_linalg, "by lowering the graph and its parts to linalg")
