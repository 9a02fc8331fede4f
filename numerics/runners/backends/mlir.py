"""Torch-MLIR's lowering to linalg, compiled and run by IREE on the CPU."""

import io
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from numerics._support.arrays import from_bits, to_bits
from numerics.model.program.nodes import info
from numerics.policy.catalog.backends import BUILT_IN
from numerics.runners.backends.base import AheadOfTime, BackendError, Compiled, Job
from numerics.runners.backends.mlir_lowering import first_error, lower
from numerics.runners.backends.options import RuntimeFlags

REPRO = """\
def run(model, inputs):
    import io

    from iree import compiler, runtime
    from torch_mlir import fx

    source = io.BytesIO()
    fx.export_and_import(model, *inputs, output_type="linalg-on-tensors").operation.write_bytecode(source)
    options = dict(target_backends=["llvm-cpu"], input_type="tm_tensor", extra_args={!r})
    binary = compiler.compile_str(source.getvalue(), **options)
    module = runtime.load_vm_flatbuffer(binary, driver="local-sync")
    outputs = module.main(*(tensor.contiguous().numpy() for tensor in inputs))
    return [tensor.to_host().copy() for tensor in (outputs if isinstance(outputs, tuple) else [outputs])]"""

_FLAGS = ["--iree-input-demote-f64-to-f32=false", "--iree-llvmcpu-target-cpu=host"]
_MODULE = "model.vmfb"
_SIGNED = {getattr(torch, f"uint{bits}"): getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)}


class Mlir(AheadOfTime):
    """The `mlir` backend."""

    name = "mlir"
    facts = BUILT_IN[name]
    packages: ClassVar = {
        "torch_mlir": "torch-mlir",
        "iree.compiler": "iree-base-compiler",
        "iree.runtime": "iree-base-runtime",
    }
    trial = "by lowering the graph and its parts to linalg"

    def check(self, job: Job) -> None:
        """Lower the graph. What IREE then makes of it is not asked."""
        lower(job)

    def repro_source(self, options: RuntimeFlags) -> str | None:
        return REPRO.format(_FLAGS)

    def target(self) -> dict[str, Any]:
        return {**super().target(), "flags": _FLAGS}

    def build(self, job: Job, folder: Path) -> None:
        from iree import compiler

        source = io.BytesIO()
        lower(job).operation.write_bytecode(source)
        # The compiler starts a thread for each core.
        flags = [*_FLAGS, *(["--mlir-disable-threading"] if torch.get_num_threads() == 1 else [])]
        try:
            binary = compiler.compile_str(
                source.getvalue(), target_backends=["llvm-cpu"], input_type="tm_tensor", extra_args=flags
            )
        except compiler.CompilerToolError as error:
            # The rest of its text is a command line and a dump, with the names of temporary files.
            if said := first_error(str(error)):
                raise BackendError(f"IREE cannot compile it: {said}") from error
            raise
        (folder / _MODULE).write_bytes(binary)

    def open(self, job: Job, folder: Path) -> Compiled:
        from iree import runtime

        binary = (folder / _MODULE).read_bytes()
        config = runtime.Config("local-sync")
        module = runtime.load_vm_module(runtime.VmModule.copy_buffer(config.vm_instance, binary), config)
        dtypes = {index: info(node).dtypes[0] for index, node in enumerate(job.program.outputs)}

        def run(*inputs: Tensor) -> list[Tensor]:
            inputs = tuple(inputs[place] for place in job.file.inputs.values()) if job.file else inputs
            outputs = module.main(*(_to_buffer(tensor, config.device) for tensor in inputs))
            tensors = map(_from_buffer, outputs if isinstance(outputs, tuple | list) else [outputs])
            return [_with_sign(tensor, dtypes.get(index)) for index, tensor in enumerate(tensors)]

        return Compiled(run, details={"flags": _FLAGS})


def _with_sign(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Integers in linalg have no sign, and the runtime reads them all as signed."""
    return tensor.view(dtype) if dtype and _SIGNED.get(dtype) == tensor.dtype else tensor


def _to_buffer(tensor: Tensor, device: Any) -> Any:
    from iree import runtime

    if tensor.dtype != torch.bfloat16:
        return runtime.asdevicearray(device, to_bits(tensor))
    view = device.allocator.allocate_buffer_copy(
        memory_type=runtime.MemoryType.DEVICE_LOCAL,
        allowed_usage=runtime.BufferUsage.DEFAULT,
        device=device,
        buffer=to_bits(tensor),
        element_type=runtime.HalElementType.BFLOAT_16,
    )
    return runtime.DeviceArray(device, view)


def _from_buffer(array: Any) -> Tensor:
    from iree import runtime

    view = array._buffer_view
    if view.element_type == runtime.HalElementType.BFLOAT_16:
        mapped = view.map()
        return from_bits(mapped.asarray(view.shape, np.dtype(np.uint16)), bfloat16=True)
    return from_bits(array.to_host())
