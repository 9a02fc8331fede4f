"""Any backend of `torch.compile`."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.errors import NumericsError, unknown
from numerics._support.tensors import copy_of
from numerics._support.torch_internals import dynamo_backend, fresh_dynamo
from numerics._support.torch_internals.dynamo import Activity
from numerics._support.torch_internals.shapes import mark_varying, open_sizes
from numerics.policy.catalog.backends import BUILT_IN, PREFIXED
from numerics.runners.backends.base import Backend, CallableBackend, Compiled, Job
from numerics.runners.backends.build_request import BuildRequest
from numerics.runners.backends.options import RuntimeFlags

FELL_BACK = "torch.compile fell back to eager PyTorch; check that it is not disabled"
REPRO = """\
def run(model, inputs):
    return torch.compile(model, backend={!r}, fullgraph=True)(*inputs)"""


class Dynamo(CallableBackend):
    """The `dynamo:NAME` backends."""

    wraps = casts = can_move = True

    def __init__(self, compiler: str) -> None:
        self.compiler = compiler
        self.name = f"dynamo:{compiler}"
        self.facts = BUILT_IN["inductor"] if compiler == "inductor" else PREFIXED["dynamo"]

    @classmethod
    def named(cls, spec: str) -> Sequence[Backend]:
        return [cls(spec)]

    def load(self) -> None:
        known = torch.compiler.list_backends(exclude_tags=())
        if self.compiler not in known:
            raise NumericsError(unknown("torch.compile backend", self.compiler, known))

    def repro_source(self, options: RuntimeFlags) -> str | None:
        return REPRO.format(self.compiler)

    def ship(self, request: BuildRequest) -> Callable[..., Any]:
        return torch.compile(
            request.target.model, backend="inductor" if self.compiler == "inductor" else self._strictly
        )

    def _strictly(self, module: fx.GraphModule, inputs: Sequence[Tensor]) -> Callable[..., Any]:
        compiled = dynamo_backend(self.compiler)(module, inputs)
        if self.compiler != "eager" and compiled in (module, module.forward):
            raise RuntimeError(f"{self.compiler} gave the graph back uncompiled, so eager PyTorch would run")
        return compiled

    def compile(self, job: Job) -> Compiled:
        before = Activity.now()

        def run(*inputs: Tensor) -> Any:
            with open_sizes() if job.serves else contextlib.nullcontext():
                return compiled(*inputs)

        with fresh_dynamo():
            dynamic = None if job.serves else False
            compiled = torch.compile(
                job.program.module_on(self.place), backend=self._strictly, fullgraph=True, dynamic=dynamic
            )
            inputs = (copy_of(tensor, device=self.place) for tensor in job.example.tensors)
            run(*map(mark_varying, inputs, job.varying()))  # It is lazy.
        if not Activity.now().since(before).graphs and any(job.program.ops()):
            raise RuntimeError(FELL_BACK)
        return Compiled(run)
