"""OpenVINO on the CPU, through its PyTorch front end, or its ONNX one for a file."""

import io
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, fx

from numerics._support.arrays import from_bits, to_bits
from numerics._support.formats.floats import float_name
from numerics.model.program.nodes import info
from numerics.model.program.program import Program
from numerics.policy.catalog.backends import BUILT_IN
from numerics.runners.backends.base import AheadOfTime, Compiled, Job
from numerics.runners.backends.options import RuntimeFlags

REPRO = """\
def run(model, inputs):
    import openvino

    converted = openvino.convert_model(torch.export.export(model, inputs))
    converted.reshape({port: list(each.shape) for port, each in enumerate(inputs)})
    compiled = openvino.Core().compile_model(converted, "CPU", {"EXECUTION_MODE_HINT": "ACCURACY"})
    return compiled([tensor.contiguous().numpy() for tensor in inputs]).to_tuple()"""

_HALVES = {"float16": ("f16", "FP16"), "bfloat16": ("bf16", "BF16")}
"""The names of each as a precision and as a processor's capability."""
_BLOB = "model.blob"


class OpenVino(AheadOfTime):
    """The `openvino` backend."""

    name = "openvino"
    facts = BUILT_IN[name]
    packages: ClassVar = {"openvino": "openvino"}

    def repro_source(self, options: RuntimeFlags) -> str | None:
        return REPRO

    def compile(self, job: Job) -> Compiled:
        return _runnable(job, _compile(job))

    def build(self, job: Job, folder: Path) -> None:
        blob = io.BytesIO()
        _compile(job).export_model(blob)
        (folder / _BLOB).write_bytes(blob.getbuffer())

    def open(self, job: Job, folder: Path) -> Compiled:
        import openvino

        blob = io.BytesIO((folder / _BLOB).read_bytes())
        core = openvino.Core()
        return _runnable(job, core.import_model(blob, "CPU", settings(_widest(job.program), core)))


def settings(dtype: str, core: Any) -> dict[str, Any]:
    """Where the processor has bfloat16, the runtime would use it for float32, and for a float16 it lacks."""
    hint, capability = _HALVES.get(dtype, ("f32", "FP32"))
    is_native = capability in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return {
        "INFERENCE_PRECISION_HINT": hint if is_native else "f32",
        "EXECUTION_MODE_HINT": "ACCURACY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }


def _widest(program: Program) -> str:
    """A 16-bit hint narrows every op, and so would undo the float32 parts of a mixed graph."""

    def is_wide(node: fx.Node) -> bool:
        return info(node).dtypes[:1] in ((torch.float32,), (torch.float64,))

    is_mixed = any(is_wide(node) and any(map(is_wide, node.all_input_nodes)) for node in program.ops())
    return "float32" if is_mixed else program.dtype


def _places(program: Program, model: Any) -> list[int]:
    """The input behind each of the model's. The converter drops those that nothing reads."""
    read = [bool(node.users) for node in program.placeholders]
    return [index for index, used in enumerate(read) if used or len(model.inputs) == len(read)]


def _compile(job: Job) -> Any:
    import openvino

    core = openvino.Core()
    if job.file:
        return core.compile_model(core.read_model(job.file.path), "CPU", settings(_widest(job.program), core))
    model = openvino.convert_model(job.exported())
    shapes = [openvino.PartialShape(list(map(openvino.Dimension, *entry))) for entry in job.ranges()]
    model.reshape({port: shapes[index] for port, index in enumerate(_places(job.program, model))})
    return core.compile_model(model, "CPU", settings(_widest(job.program), core))


def _runnable(job: Job, compiled: Any) -> Compiled:
    if (file := job.file) is None:
        return runnable(compiled, _places(job.program, compiled))
    whole = runnable(
        compiled, [file.inputs[min(port.names & file.inputs.keys())] for port in compiled.inputs]
    )
    places = [
        next(at for at, port in enumerate(compiled.outputs) if name in port.names) for name in file.outputs
    ]

    def run(*inputs: Tensor) -> list[Tensor]:
        outputs = whole.run(*inputs)
        return [outputs[place] for place in places]

    return replace(whole, run=run)


def runnable(compiled: Any, places: Sequence[int], keeps_state: bool = False) -> Compiled:
    """A compiled model whose ports take the inputs at `places`. Its variables start anew in each call, unless
    it `keeps_state`."""
    import openvino

    request = compiled.create_infer_request()
    precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()

    def run(*inputs: Tensor) -> list[Tensor]:
        if not keeps_state:
            request.reset_state()
        request.infer([_to_tensor(inputs[index]) for index in places])
        return [
            from_bits(tensor.data, tensor.element_type == openvino.Type.bf16)
            for tensor in request.output_tensors
        ]

    return Compiled(run, float_name(precision), {"inference_precision": precision})


def _to_tensor(tensor: Tensor) -> Any:
    import openvino

    array = to_bits(tensor)
    if tensor.dtype != torch.bfloat16:
        return openvino.Tensor(array)
    result = openvino.Tensor(openvino.Type.bf16, list(tensor.shape))
    result.data.view(array.dtype)[...] = array
    return result
