"""TensorRT and TensorRT for RTX: ONNX export, a strongly typed network, and execution on CUDA tensors."""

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
from numerics.runners.backends.base import AheadOfTime, Backend, BackendError, Compiled, Job
from numerics.runners.backends.host import missing_gpu
from numerics.runners.backends.onnx_export import input_index
from numerics.runners.backends.options import RuntimeFlags
from numerics.runners.backends.survey import Survey
from numerics.runners.backends.tensorrt import builder
from numerics.runners.backends.tensorrt.availability import startup_problem
from numerics.runners.backends.tensorrt.engine import DTYPES, Engine
from numerics.runners.backends.tensorrt.kernels import Kernel, kernels_in
from numerics.runners.backends.tensorrt.log import Log, log_of
from numerics.runners.backends.tensorrt.repro import REPRO
from numerics.runners.backends.tensorrt.settings import LoadSettings, load_plugin
from numerics.runners.backends.tensorrt_flags import build_flags, departures
from numerics.runners.backends.torch_tensorrt.op_table import estimate

_PLAN, _NOTES = "model.plan", "model.json"
_OTHER_PATH = "tensorrt goes through ONNX, whose parser has other gaps. tensorrt-rtx asks one with no GPU"
_INSTEAD = "To simulate it on this machine, use --backend sim:tensorrt"


class TensorRT(AheadOfTime):
    """The `tensorrt` backend."""

    name = "tensorrt"
    facts = BUILT_IN[name]
    module, product = "tensorrt", "TensorRT"
    packages: ClassVar = {module: name, "onnx": "onnx", "onnxscript": "onnxscript"}
    extra = "tensorrt"

    def __init__(self, settings: LoadSettings | None = None) -> None:
        self.settings = settings or LoadSettings()
        self.trial = f"by giving the graph and its parts to the ONNX parser and the builder of {self.product}"

    @classmethod
    def named(cls, spec: str) -> Sequence[Backend]:
        return [cls(LoadSettings.parse(spec, cls.name))]

    @property
    def label(self) -> str:
        return f"{self.name}{self.settings}"

    def unavailable(self) -> str | None:
        lacking = ", and ".join(filter(None, [super().unavailable(), missing_gpu()]))
        problem = lacking or startup_problem()
        return problem and f"{problem}. {_INSTEAD}"

    def repro_source(self, options: RuntimeFlags) -> str | None:
        dtypes = ", ".join(f'"{name}": {dtype}' for name, dtype in DTYPES.items())
        return REPRO.format(module=self.module, flags=build_flags(options), dtypes=dtypes)

    def log(self) -> Log:
        """The library's log, emptied."""
        log = log_of(self.module, self.product)
        log.clear()
        return log

    def load(self) -> None:
        log = self.log()
        # The parser turns some ONNX ops into plugins, and an engine that has one needs it to load.
        log.need(log.trt.init_libnvinfer_plugins(log.logger, ""), "register its plugins")
        for path in self.settings.plugins:
            load_plugin(log, path)

    def target(self) -> dict[str, Any]:
        """A plan is tied to the exact version of the library and to the model of GPU."""
        return self._library() | _gpu()

    def _library(self) -> dict[str, Any]:
        return {
            self.name: self.log().trt.__version__,
            "NVIDIA_TF32_OVERRIDE": os.environ.get("NVIDIA_TF32_OVERRIDE"),
            "plugins": self.settings.plugin_digests(),
        }

    def check(self, job: Job) -> None:
        """Raise with the messages of the parser or the builder unless the whole program builds."""
        with scratch_folder() as folder:
            self.build(job, folder)

    def refused_nodes(self, job: Job) -> dict[str, str]:
        """The nodes that the parser names, with its reasons. It may stop at the first."""
        with scratch_folder() as exported:
            try:
                builder.parse(self.log(), job, exported)
            except builder.RefusedNodesError as error:
                return error.nodes
        return {}

    def kernels(self, job: Job) -> list[Kernel]:
        """Build the engine, and give its kernels as the builder's log lists them."""
        log = self.log()
        with scratch_folder() as exported:
            builder.build(log, builder.parse(log, job, exported), job, detailed=True)
        return kernels_in(log.layers)

    def estimate(self, job: Job) -> Survey | None:
        """Torch-TensorRT's ops stand in for TensorRT's."""
        guess = estimate(job)
        return replace(guess, falls_back=False, notes=(*guess.notes, _OTHER_PATH))

    def build(self, job: Job, folder: Path) -> None:
        log = self.log()
        with scratch_folder() as exported:
            plan, notes = builder.build(log, builder.parse(log, job, exported), job)
            (folder / _PLAN).write_bytes(plan)
        (folder / _NOTES).write_text(json.dumps(notes))

    def open(self, job: Job, folder: Path) -> Compiled:
        notes = json.loads((folder / _NOTES).read_text())
        for name, values in notes["shape_inputs"].items():
            if values != builder.shape_values(job, name):
                raise BackendError(f"the engine was built for other values of {name}")
        return self._runnable(job, folder / _PLAN, notes)

    def _runnable(self, job: Job, plan: Path, notes: dict[str, Any]) -> Compiled:
        program, engine = job.program, self.engine(plan.read_bytes(), notes["outputs"])
        dtypes = [info(node).dtypes[0] for node in program.outputs]

        def run(*inputs: Tensor) -> list[Tensor]:
            outputs = engine.run({name: inputs[input_index(job, name)] for name in engine.inputs})
            return [_restored(output, dtype) for output, dtype in zip(outputs, dtypes, strict=True)]

        details = self._library() | _gpu() | {"flags": notes["flags"], "build_with": departures(job)}
        if any("float64" in float_dtypes(node) for node in program.nodes[:-1]):
            details["narrowed"] = "float64 ran as float32, since TensorRT has no float64"
        return Compiled(run, "float32" if program.dtype == "float64" else None, details)

    def engine(self, plan: bytes, outputs: Sequence[str] | None = None) -> Engine:
        return Engine(self.log(), plan, outputs, _device(), self.settings.host_code)


class TensorRTRtx(TensorRT):
    """The `tensorrt-rtx` backend, whose parser and builder need no GPU."""

    name = "tensorrt-rtx"
    facts = BUILT_IN[name]
    module, product = "tensorrt_rtx", "TensorRT for RTX"
    packages: ClassVar = {module: name, "onnx": "onnx", "onnxscript": "onnxscript"}
    extra = "tensorrt-rtx"

    def unavailable(self) -> str | None:
        problem = Backend.unavailable(self)
        return problem and f"{problem}. {_INSTEAD}"

    def target(self) -> dict[str, Any]:
        """Its plans suit every RTX GPU."""
        return self._library()

    def estimate(self, job: Job) -> None:
        """Any machine can ask the library itself."""

    def _runnable(self, job: Job, plan: Path, notes: dict[str, Any]) -> Compiled:
        if not (problem := missing_gpu()):
            return super()._runnable(job, plan, notes)
        settings = f" with {' and '.join(changed)}" if (changed := departures(job)) else ""

        def run(*inputs: Tensor) -> list[Tensor]:
            raise BackendError(
                f"{self.product} built the engine{settings}, and needs a GPU to run it: {problem}. {_INSTEAD}"
            )

        return Compiled(run)


def _device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def _gpu() -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name(_device()),
        "capability": list(torch.cuda.get_device_capability(_device())),
        "cuda": torch.version.cuda,
    }


def _restored(output: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Undo the narrowing of float64, and the pairs that stand for complex. Any other dtype must show."""
    if dtype in (torch.float64, torch.complex128) and output.dtype == torch.float32:
        output = output.double()
    return torch.view_as_complex(output.clone()) if dtype is not None and dtype.is_complex else output
