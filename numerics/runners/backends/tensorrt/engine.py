"""Running a serialized engine on torch's CUDA memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from numerics._support.formats.floats import name_of
from numerics.runners.backends.base import BackendError
from numerics.runners.backends.tensorrt.formats import Layout
from numerics.runners.backends.tensorrt.log import Log
from numerics.runners.backends.tensorrt.memory import Buffer, output_allocator

DTYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "FP8": torch.float8_e4m3fn,
    "INT8": torch.int8,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "UINT8": torch.uint8,
    "BOOL": torch.bool,
}
"""By name, since NumPy, and so `trt.nptype`, has no bfloat16."""


class PlanError(BackendError):
    """The runtime's refusal to load a plan."""


class Engine:
    """A deserialized engine and its execution context."""

    def __init__(
        self, log: Log, plan: bytes, outputs: Sequence[str] | None, device: torch.device, host_code: bool
    ) -> None:
        """`outputs` are those to give, in order. With None, they are all that the engine has."""
        trt, self._log, self._device = log.trt, log, device
        runtime = log.create(trt.Runtime)
        if host_code:
            runtime.engine_host_code_allowed = True
        if (engine := runtime.deserialize_cuda_engine(plan)) is None:
            raise PlanError(str(log.failure("load the engine")))
        context = log.need(engine.create_execution_context(), "create an execution context")
        self._held = runtime, engine, context  # Each needs those before it, and a tuple lets go from its end.
        self._stream = torch.cuda.Stream(device)
        self._allocator = output_allocator(trt, device)
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self.inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.outputs = [name for name in names if name not in self.inputs] if outputs is None else outputs
        if missing := [name for name in self.outputs if name not in names or name in self.inputs]:
            raise BackendError(f"the TensorRT engine lacks the output {missing[0]} of the ONNX graph")
        self._dtypes = {name: _torch_dtype(engine.get_tensor_dtype(name), name) for name in names}
        self._layouts = {name: Layout.named(engine.get_tensor_format(name).name, name) for name in names}
        self._on_host = {
            name for name in names if engine.get_tensor_location(name) == trt.TensorLocation.HOST
        }

    def ports(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and the dtype of each input. An open size is -1."""
        return {
            name: (tuple(self._held[1].get_tensor_shape(name)), self._dtypes[name]) for name in self.inputs
        }

    def run(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        """The outputs on the CPU, in the engine's own dtypes."""
        log, context, allocator = self._log, self._held[2], self._allocator
        log.clear()
        for state in (allocator.buffers, allocator.shapes, allocator.errors):
            state.clear()
        buffers = {name: self._bind_input(name, inputs[name]) for name in self.inputs}
        shapes: dict[str, tuple[int, ...]] = {}
        # Shape inference itself writes the outputs that are only sizes, so those are bound before it.
        for name in filter(self._on_host.__contains__, self.outputs):
            shapes[name] = tuple(context.get_tensor_shape(name))
            buffers[name] = self._bind(name, shapes[name])
        self._infer_shapes()
        for name in dict.fromkeys(name for name in self.outputs if name not in shapes):
            shape = tuple(context.get_tensor_shape(name))
            if -1 in shape:
                log.need(context.set_output_allocator(name, allocator), f"take an allocator for {name}")
            else:
                shapes[name], buffers[name] = shape, self._bind(name, shape)
        self._execute()
        for name in (name for name in self.outputs if name not in shapes):
            shapes[name] = log.need(allocator.shapes.get(name), f"give the shape of {name}")
            # An output with no elements need not have been given memory.
            given = allocator.buffers.get(name) or ([Buffer(0, self._device)] if 0 in shapes[name] else [])
            log.need(bool(given), f"write {name}")
            buffers[name] = given[-1]
        return [self._read(name, shapes[name], buffers[name]) for name in self.outputs]

    def _read(self, name: str, shape: tuple[int, ...], buffer: Buffer) -> Tensor:
        layout = self._layouts[name]
        return layout.unpacked(buffer.tensor(layout.stored_shape(shape), self._dtypes[name]).cpu(), shape)

    def _bind(self, name: str, shape: tuple[int, ...], values: Tensor | None = None) -> Buffer:
        dtype, shape = self._dtypes[name], self._layouts[name].stored_shape(shape)
        buffer = Buffer.holding(shape, dtype, torch.device("cpu") if name in self._on_host else self._device)
        if values is not None:
            buffer.tensor(shape, dtype).copy_(self._layouts[name].packed(values))
        self._log.need(self._held[2].set_tensor_address(name, buffer.address), f"take the address of {name}")
        return buffer

    def _bind_input(self, name: str, tensor: Tensor) -> Buffer:
        tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        dtype, shape = self._dtypes[name], tuple(tensor.shape)
        if dtype != tensor.dtype and (tensor.dtype, dtype) != (torch.float64, torch.float32):
            raise BackendError(
                f"the TensorRT engine takes {name} as {name_of(dtype)}, and it is {name_of(tensor.dtype)}"
            )
        self._log.need(self._held[2].set_input_shape(name, shape), f"take the shape {list(shape)} for {name}")
        return self._bind(name, shape, tensor)

    def _infer_shapes(self) -> None:
        try:
            incomplete = self._held[2].infer_shapes()
        except RuntimeError as error:
            raise self._log.failure("infer the shapes", str(error)) from None
        if incomplete:
            raise self._log.failure("infer the shapes", f"it lacks {', '.join(incomplete)}")

    def _execute(self) -> None:
        stream = self._stream
        stream.wait_stream(torch.cuda.current_stream(self._device))  # The inputs were written on that one.
        try:
            with torch.cuda.stream(stream):  # So the allocator's work is in order with the engine's.
                started = self._held[2].execute_async_v3(stream.cuda_stream)
        finally:
            stream.synchronize()  # No buffer may be freed while even a part of the engine runs.
        if not started or self._allocator.errors:
            raise self._log.failure("run the engine", *self._allocator.errors)


def _torch_dtype(dtype: Any, name: str) -> torch.dtype:
    if dtype.name not in DTYPES:
        raise BackendError(f"the TensorRT engine has {name} in {dtype.name}, which torch cannot hold")
    return DTYPES[dtype.name]
