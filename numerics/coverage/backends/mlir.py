"""Torch-MLIR supports an op if it lowers to linalg. What IREE then makes of it is not asked."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import IO

from numerics.backends.base import BackendError, Compiled, Options
from numerics.backends.execution import Executor
from numerics.backends.mlir import Mlir, lower
from numerics.coverage.surveys import Survey
from numerics.coverage.trials import try_ops
from numerics.program.graph import Program


class Lowering(Mlir):
    def compile(self, program: Program, options: Options) -> Compiled:
        with _standard_error() as log:
            try:
                lower(program)
            except Exception as error:
                # The passes name the op on standard error, and leave it out of the exception.
                log.seek(0)
                if said := re.search(r"error: (.+)", log.read().decode(errors="replace")):
                    raise BackendError(said[1][:400]) from error
                raise
        return Compiled(lambda *inputs: ())


@contextlib.contextmanager
def _standard_error() -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile(buffering=0) as log, os.fdopen(os.dup(2), "wb") as original:
        os.dup2(log.fileno(), 2)
        try:
            yield log
        finally:
            os.dup2(original.fileno(), 2)
            log.seek(0)
            original.write(log.read())


def survey(program: Program, executor: Executor) -> Survey:
    method = "by lowering the graph and its parts to linalg"
    return try_ops(program, replace(executor, backend=Lowering()), method)
