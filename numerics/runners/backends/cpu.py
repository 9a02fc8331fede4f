"""Eager PyTorch on the CPU."""

import torch

from numerics.model.program.interpreter import Interpreter
from numerics.policy.catalog.backends import BUILT_IN
from numerics.runners.backends.base import Backend, Compiled, Job
from numerics.runners.backends.options import RuntimeFlags

REPRO = """\
def run(model, inputs):
    return model(*inputs)"""


class Cpu(Backend):
    """The `cpu` backend."""

    name = "cpu"
    facts = BUILT_IN[name]

    def repro_source(self, options: RuntimeFlags) -> str | None:
        return REPRO

    def compile(self, job: Job) -> Compiled:
        details = {"capability": torch.backends.cpu.get_cpu_capability(), "threads": torch.get_num_threads()}
        return Compiled(lambda *inputs: Interpreter().run(job.program, inputs), details=details)
