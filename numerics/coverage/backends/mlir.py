"""Torch-MLIR supports an op if it lowers to linalg. What IREE then makes of it is not asked."""

from dataclasses import replace

from numerics.backends.base import Compiled, Options
from numerics.backends.execution import Executor
from numerics.backends.mlir import Mlir, lower
from numerics.coverage.surveys import Survey
from numerics.coverage.trials import try_ops
from numerics.program.graph import Program


class Lowering(Mlir):
    def compile(self, program: Program, options: Options) -> Compiled:
        lower(program)
        return Compiled(lambda *inputs: ())


def survey(program: Program, executor: Executor) -> Survey:
    method = "by lowering the graph and its parts to linalg"
    return try_ops(program, replace(executor, backend=Lowering()), method)
