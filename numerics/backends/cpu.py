"""Eager PyTorch on the CPU."""

import torch

from numerics.backends.base import Backend, Compiled, Options
from numerics.program.graph import Program
from numerics.program.running import Runner

REPRO = """\
def run(model, inputs):
    return model(*inputs)"""


class Cpu(Backend):
    name = "cpu"
    isolated = False
    fuses = False
    compiles = False

    def repro_source(self, options: Options) -> str | None:
        return REPRO

    def compile(self, program: Program, options: Options) -> Compiled:
        details = {"capability": torch.backends.cpu.get_cpu_capability(), "threads": torch.get_num_threads()}
        return Compiled(lambda *inputs: Runner().run(program, inputs), details=details)
