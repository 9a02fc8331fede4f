"""Eager PyTorch on the CPU."""

import torch

from numerics.backends.base import Backend, Compiled, Options
from numerics.program.graph import Program
from numerics.program.running import Runner


class Cpu(Backend):
    name = "cpu"
    isolated = False
    fuses = False

    def compile(self, program: Program, options: Options) -> Compiled:
        details = {"capability": torch.backends.cpu.get_cpu_capability(), "threads": torch.get_num_threads()}
        return Compiled(lambda *inputs: Runner().run(program, inputs), details=details)
