"""TensorRT 10 and 11: ONNX export, a strongly typed network, and execution on torch's CUDA tensors."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from numerics._support.worker_process import scratch_folder
from numerics.model.program.nodes import float_dtypes, info
from numerics.policy.catalog.backends import BUILT_IN
from numerics.runners.backends.base import AheadOfTime, BackendError, Compiled, Job
from numerics.runners.backends.host import missing_gpu
from numerics.runners.backends.onnx_export import input_index
from numerics.runners.backends.options import RuntimeFlags
from numerics.runners.backends.survey import Survey
from numerics.runners.backends.tensorrt import builder
from numerics.runners.backends.tensorrt.availability import startup_problem
from numerics.runners.backends.tensorrt.engine import DTYPES, Engine
from numerics.runners.backends.tensorrt.log import Log, log_of
from numerics.runners.backends.tensorrt.repro import REPRO
from numerics.runners.backends.torch_tensorrt.op_table import estimate

_PLAN, _NOTES = "model.plan", "model.json"
_OTHER_PATH = "tensorrt goes through ONNX, whose parser has other gaps and cannot be run here"
_INSTEAD = "To simulate it on this machine, use --backend sim:tensorrt"


class TensorRT(AheadOfTime):
    """The `tensorrt` backend."""

    name = "tensorrt"
    facts = BUILT_IN[name]
    packages: ClassVar = {"tensorrt": "tensorrt", "onnx": "onnx", "onnxscript": "onnxscript"}
    extra = "tensorrt"
    trial = "by giving the graph and its parts to TensorRT's ONNX parser"

    def unavailable(self) -> str | None:
        lacking = ", and ".join(filter(None, [super().unavailable(), missing_gpu()]))
        problem = lacking or startup_problem()
        return problem and f"{problem}. {_INSTEAD}"

    def repro_source(self, options: RuntimeFlags) -> str | None:
        dtypes = ", ".join(f'"{name}": {dtype}' for name, dtype in DTYPES.items())
        return REPRO.format(tf32="set" if options.tf32 else "clear", dtypes=dtypes)

    def load(self) -> None:
        trt, log = _library()
        # The parser turns some ONNX ops into plugins, and an engine that has one needs it to load.
        log.need(trt.init_libnvinfer_plugins(log.logger, ""), "register its plugins")

    def target(self) -> dict[str, Any]:
        """A plan is tied to the exact version of the library and to the model of GPU."""
        return {
            "device": torch.cuda.get_device_name(_device()),
            "capability": list(torch.cuda.get_device_capability(_device())),
            "cuda": torch.version.cuda,
            "tensorrt": _library()[0].__version__,
            "NVIDIA_TF32_OVERRIDE": os.environ.get("NVIDIA_TF32_OVERRIDE"),
        }

    def check(self, job: Job) -> None:
        """Raise with the parser's messages unless it takes the whole program. Nothing is built."""
        with scratch_folder() as exported:
            builder.parse(*_library(), job, exported)

    def estimate(self, job: Job) -> Survey:
        """Torch-TensorRT's ops stand in for TensorRT's."""
        guess = estimate(job)
        return replace(guess, falls_back=False, notes=(*guess.notes, _OTHER_PATH))

    def build(self, job: Job, folder: Path) -> None:
        trt, log = _library()
        with scratch_folder() as exported:
            parsed = builder.parse(trt, log, job, exported)
            plan, notes = builder.build(trt, log, parsed, job)
            (folder / _PLAN).write_bytes(plan)
        (folder / _NOTES).write_text(json.dumps(notes))

    def open(self, job: Job, folder: Path) -> Compiled:
        program, notes = job.program, json.loads((folder / _NOTES).read_text())
        for name, values in notes["shape_inputs"].items():
            if values != builder.shape_values(job, name):
                raise BackendError(f"the engine was built for other values of {name}")
        engine = load_engine((folder / _PLAN).read_bytes(), notes["outputs"])
        dtypes = [info(node).dtypes[0] for node in program.outputs]

        def run(*inputs: Tensor) -> list[Tensor]:
            outputs = engine.run({name: inputs[input_index(job, name)] for name in engine.inputs})
            return [_restored(output, dtype) for output, dtype in zip(outputs, dtypes, strict=True)]

        details = self.target() | {"flags": notes["flags"]}
        if any("float64" in float_dtypes(node) for node in program.nodes[:-1]):
            details["narrowed"] = "float64 ran as float32, since TensorRT has no float64"
        return Compiled(run, "float32" if program.dtype == "float64" else None, details)


def load_engine(plan: bytes, outputs: Sequence[str] | None = None) -> Engine:
    return Engine(*_library(), plan, outputs, _device())


def _library() -> tuple[Any, Log]:
    import tensorrt

    log = log_of(tensorrt)
    log.clear()
    return tensorrt, log


def _device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def _restored(output: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Undo the narrowing of float64, and the pairs that stand for complex. Any other dtype must show."""
    if dtype in (torch.float64, torch.complex128) and output.dtype == torch.float32:
        output = output.double()
    return torch.view_as_complex(output.clone()) if dtype is not None and dtype.is_complex else output
