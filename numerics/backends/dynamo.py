"""Any backend of `torch.compile`."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from numerics._errors import NumericsError, unknown
from numerics._tensors import copy_of
from numerics._torch import dynamo_backend, fresh_dynamo
from numerics._torch.shapes import mark_varying, open_sizes
from numerics.backends.base import Backend, Compiled, Options
from numerics.program.graph import Program

REPRO = """\
def run(model, inputs):
    return torch.compile(model, backend={!r}, fullgraph=True)(*inputs)"""


class Dynamo(Backend):
    dynamic = True

    def __init__(self, compiler: str) -> None:
        self.compiler = compiler
        self.name = f"dynamo:{compiler}"

    def load(self) -> None:
        known = torch.compiler.list_backends(exclude_tags=())
        if self.compiler not in known:
            raise NumericsError(unknown("torch.compile backend", self.compiler, known))

    def repro_source(self, options: Options) -> str | None:
        return REPRO.format(self.compiler)

    def compile(self, program: Program, options: Options) -> Compiled:
        graphs = []

        def counting(module: fx.GraphModule, inputs: Sequence[Tensor]) -> Callable[..., Any]:
            compiled = dynamo_backend(self.compiler)(module, inputs)
            graphs.append(module)
            if self.compiler != "eager" and compiled in (module, module.forward):
                raise RuntimeError(
                    f"{self.compiler} gave the graph back uncompiled, so eager PyTorch would run"
                )
            return compiled

        def run(*inputs: Tensor) -> Any:
            with open_sizes() if program.served else contextlib.nullcontext():
                return compiled(*inputs)

        with fresh_dynamo():
            dynamic = None if program.served else False
            compiled = torch.compile(program.module(), backend=counting, fullgraph=True, dynamic=dynamic)
            run(*map(mark_varying, map(copy_of, program.inputs), program.varying()))  # Compilation is lazy.
        if not graphs and any(program.ops()):
            raise RuntimeError("torch.compile fell back to eager PyTorch; check that it is not disabled")
        return Compiled(run)
