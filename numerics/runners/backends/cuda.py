"""Eager PyTorch on a CUDA device."""

import torch

from numerics.policy.catalog.backends import BUILT_IN
from numerics.runners.backends import cpu
from numerics.runners.backends.base import Backend, Compiled, Job
from numerics.runners.backends.options import RuntimeFlags


class Cuda(Backend):
    """The `cuda` backend."""

    name = "cuda"
    facts = BUILT_IN[name]
    place = torch.device("cuda")

    def repro_source(self, options: RuntimeFlags) -> str | None:
        return cpu.REPRO

    def compile(self, job: Job) -> Compiled:
        return Compiled(job.program.module_on(self.place))
