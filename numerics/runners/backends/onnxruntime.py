"""ONNX Runtime, on the user's file or through torch's exporter."""

import ctypes
import functools
import json
import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from numerics._support.arrays import from_bits, to_bits
from numerics._support.errors import counted
from numerics._support.formats.floats import HALVES
from numerics._support.worker_process import scratch_folder
from numerics.model.program.nodes import info
from numerics.policy.catalog.backends import BUILT_IN
from numerics.runners.backends.base import AheadOfTime, Backend, BackendError, Compiled, Job
from numerics.runners.backends.onnx_export import export_onnx, input_index
from numerics.runners.backends.onnxruntime_settings import CPU, SessionSettings
from numerics.runners.backends.options import RuntimeFlags

REPRO = """\
def run(model, inputs):
    return torch.onnx.export(model, inputs, dynamo=True, verbose=False)(*inputs)"""

_BFLOAT16 = 16
"""onnx.TensorProto.BFLOAT16"""
_OPTIMIZED = "optimized.onnx"
_WIDENING_CAST = "InsertedPrecisionFreeCast"
"""How the runtime names the casts that it puts around an op that has no half-precision kernel."""


class OnnxRuntime(AheadOfTime):
    """The `onnxruntime` backend, under one choice of settings."""

    name = "onnxruntime"
    facts = BUILT_IN[name]
    packages: ClassVar = {"onnxruntime": "onnxruntime", "onnx": "onnx", "onnxscript": "onnxscript"}
    extra = "onnx"

    def __init__(self, settings: SessionSettings | None = None) -> None:
        self.settings = settings or SessionSettings()

    @classmethod
    def named(cls, spec: str) -> Sequence[Backend]:
        return [cls(SessionSettings.parse(spec))]

    @property
    def label(self) -> str:
        return f"{self.name}{self.settings}"

    def for_cuda(self) -> Backend:
        return self.named(f"{self.settings}:CUDA")[0] if self.settings.provider == CPU else self

    def repro_source(self, options: RuntimeFlags) -> str | None:
        return REPRO

    def target(self) -> dict[str, Any]:
        return {**super().target(), **({"settings": self.label} if str(self.settings) else {})}

    def compile(self, job: Job) -> Compiled:
        with scratch_folder() as folder:
            # Only the optimized graph shows whether half precision was widened, which a CPU alone does.
            looks = job.program.dtype in HALVES and self.settings.provider == CPU
            optimized = folder / _OPTIMIZED if looks else None
            return _compiled(job, _session(export_onnx(job, folder), self.settings, optimized), optimized)

    def build(self, job: Job, folder: Path) -> None:
        with scratch_folder() as exported:
            _session(export_onnx(job, exported), self.settings, folder / _OPTIMIZED)

    def open(self, job: Job, folder: Path) -> Compiled:
        settings = replace(self.settings, level="none")
        return _compiled(job, _session(folder / _OPTIMIZED, settings), folder / _OPTIMIZED)


def _session(model: Path, settings: SessionSettings, save: Path | None = None) -> Any:
    import onnxruntime

    installed = {value.lower(): value for value in onnxruntime.get_available_providers()}
    if (provider := installed.get(settings.provider.lower())) is None:
        raise BackendError(
            f"this ONNX Runtime has no {settings.provider}, only {', '.join(installed.values())}. "
            "Install a build that has it, such as onnxruntime-gpu"
        )
    options = settings.options()
    options.intra_op_num_threads = torch.get_num_threads()
    if provider != CPU:
        options.enable_profiling = True
        options.profile_file_prefix = os.path.join(tempfile.gettempdir(), f"numerics-{os.getpid()}")
    if save:
        options.optimized_model_filepath = str(save)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "data")
    session = onnxruntime.InferenceSession(
        model, options, [provider], disabled_optimizers=set(settings.disabled), enable_fallback=False
    )
    if (used := session.get_providers()[0]) != provider:
        raise BackendError(f"{provider} did not start, and the session fell back to {used}")
    return session


def _left_to_others(session: Any) -> str | None:
    """What another provider computed in floats in the first call. Shape arithmetic is the CPU's by design."""
    profile, wanted = Path(session.end_profiling()), session.get_providers()[0]
    events = [load.get("args", {}) for load in json.loads(profile.read_bytes())]
    profile.unlink()
    others = [
        event
        for event in events
        if event.get("provider", wanted) != wanted
        and any(re.search("float|double", kind) for result in event["output_type_shape"] for kind in result)
    ]
    if not others:
        return None
    ops = ", ".join(dict.fromkeys(other["op_name"] for other in others))
    return f"{counted(len(others), 'node')} fell back from {wanted} to {others[0]['provider']}: {ops}"


def _has_widening_casts(optimized: Path) -> bool:
    import onnx

    nodes = onnx.load(optimized, load_external_data=False).graph.node
    return any(_WIDENING_CAST in name for node in nodes for name in (node.name, *node.input, *node.output))


def _compiled(job: Job, session: Any, optimized: Path | None) -> Compiled:
    program, provider = job.program, session.get_providers()[0]
    widened = program.dtype in HALVES and optimized is not None and _has_widening_casts(optimized)
    places = {value.name: input_index(job, value.name) for value in session.get_inputs()}
    wanted = job.file.outputs if job.file else [output.name for output in session.get_outputs()]
    asked, fallback = list(dict.fromkeys(wanted)), functools.cache(lambda: _left_to_others(session))

    def run(*inputs: Tensor) -> list[Tensor]:
        feed = {name: _to_value(inputs[place]) for name, place in places.items()}
        values = dict(zip(asked, session.run_with_ort_values(asked, feed), strict=True))
        if provider != CPU and (problem := fallback()):
            raise BackendError(problem)
        if others := [name for name, value in values.items() if not value.is_tensor()]:
            raise BackendError(f"the output {others[0]} is no tensor. Give the model tensors as its outputs")
        pairs = zip(wanted, program.outputs, strict=True)
        return [_from_value(values[name], info(node).dtypes[0]) for name, node in pairs]

    return Compiled(run, "float32" if widened else None, {"provider": provider})


def _to_value(tensor: Tensor) -> Any:
    from onnxruntime import OrtValue

    array = to_bits(torch.view_as_real(tensor) if tensor.is_complex() else tensor)
    if tensor.dtype == torch.bfloat16:
        return OrtValue.ortvalue_from_numpy_with_onnx_type(array, _BFLOAT16)
    return OrtValue.ortvalue_from_numpy(array)


def _from_value(value: Any, dtype: torch.dtype | None) -> Tensor:
    if value.element_type() == _BFLOAT16:
        data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
        return from_bits(np.frombuffer(data, np.uint16).reshape(value.shape()), bfloat16=True)
    tensor = from_bits(value.numpy())
    return torch.view_as_complex(tensor) if dtype is not None and dtype.is_complex else tensor
