"""OpenVINO on the CPU, through its PyTorch front end."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from numerics._formats import float_name
from numerics.backends.arrays import from_bits, to_bits
from numerics.backends.base import Backend, Compiled, Options
from numerics.program.graph import Program

REPRO = """\
def run(model, inputs):
    import openvino

    converted = openvino.convert_model(torch.export.export(model, inputs))
    converted.reshape({port: list(each.shape) for port, each in enumerate(inputs)})
    compiled = openvino.Core().compile_model(converted, "CPU", {"EXECUTION_MODE_HINT": "ACCURACY"})
    return compiled([each.contiguous().numpy() for each in inputs]).to_tuple()"""

_PRECISIONS = {"float16": "f16", "bfloat16": "bf16"}


class OpenVino(Backend):
    name = "openvino"
    packages: ClassVar = {"openvino": "openvino"}

    def repro_source(self, options: Options) -> str | None:
        return REPRO

    def compile(self, program: Program, options: Options) -> Compiled:
        import openvino

        model = openvino.convert_model(program.exported())
        # The converter drops inputs that nothing reads.
        read = [bool(node.users) for node in program.nodes if node.op == "placeholder"]
        places = [index for index, used in enumerate(read) if used or len(model.inputs) == len(read)]
        model.reshape({port: list(program.inputs[index].shape) for port, index in enumerate(places)})
        # Left alone, the runtime picks bfloat16 for a float32 model wherever the processor has it.
        settings = {
            "INFERENCE_PRECISION_HINT": _PRECISIONS.get(program.dtype, "f32"),
            "EXECUTION_MODE_HINT": "ACCURACY",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        }
        compiled = openvino.Core().compile_model(model, "CPU", settings)
        precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()

        def run(*inputs: Tensor) -> list[Tensor]:
            request = compiled.create_infer_request()
            request.infer([_to_tensor(inputs[index]) for index in places])
            return [
                from_bits(each.data, each.element_type == openvino.Type.bf16)
                for each in request.output_tensors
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
