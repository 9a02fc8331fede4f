"""The real Torch-TensorRT as a backend with no GPU. All of it runs but the building of engines."""

import contextlib
import logging
import re
import runpy
import tempfile
from pathlib import Path

import torch
from torch import nn

from numerics.runners.backends.base import Compiled
from numerics.runners.backends.torch_tensorrt import TorchTensorRT
from tests.nvidia_packages import import_torch_tensorrt


class Engine(nn.Module):
    """Takes the place of a built engine: it holds its inputs to their profile, and computes in PyTorch."""

    def __init__(self, part, inputs, **_):
        super().__init__()
        self.part, self.profiles = part, inputs

    def forward(self, *inputs):
        for tensor, profile in zip(inputs, self.profiles, strict=True):
            if not isinstance(tensor, torch.Tensor):
                continue
            shape = profile.shape
            bounds = (shape["min_shape"], shape["max_shape"]) if isinstance(shape, dict) else (shape, shape)
            assert all(low <= size <= high for size, low, high in zip(tensor.shape, *bounds, strict=True))
            assert tensor.dtype == profile.dtype.to(torch.dtype) != torch.float64
        return self.part(*inputs)

    def set_output_tensors_as_unowned(self, _):
        pass


class OnCpu(TorchTensorRT):
    def unavailable(self):
        return None

    def load(self):
        import_torch_tensorrt().dynamo._compiler.convert_module = Engine
        super().load()

    def device(self):
        return torch.device("cpu"), "no GPU"


class Reporting(OnCpu):
    """Gives the text of the package's own dry-run report, with none of our reading of its graphs."""

    def compile(self, job):
        return Compiled(lambda *inputs: (), details=own_report(job.exported(), job.example.tensors))


class Listing(OnCpu):
    """Gives the table that the script would write."""

    def compile(self, job):
        script = runpy.run_path(str(Path(__file__).parents[4] / "scripts" / "list_torch_tensorrt_ops.py"))
        return Compiled(lambda *inputs: (), details=script["read_table"]())


def own_report(exported, inputs):
    compile_program = import_torch_tensorrt().dynamo.compile
    logging.getLogger("torch_tensorrt").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        file = Path(folder) / "report.txt"
        compile_program(exported, arg_inputs=inputs, min_block_size=1, truncate_double=True, dryrun=str(file))
        text = file.read_text()
    counts = re.findall(r"^ ?torch\.ops\.(\S+): (\d+)$", text, re.MULTILINE)
    return {"unsupported": {op: int(count) for op, count in counts}, "segments": text.count("TRT Engine #")}
