"""Memory that TensorRT may be given a pointer to."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

ALIGNMENT = 256


class Buffer:
    """Aligned and never null, even when empty.

    It starts as NaNs, or else an output that the engine never wrote could hold the last run's answer.
    """

    def __init__(self, size: int, device: torch.device, alignment: int = ALIGNMENT) -> None:
        alignment = max(alignment, ALIGNMENT)
        whole = torch.empty(max(size, 1) + alignment, dtype=torch.uint8, device=device).fill_(255)
        self._bytes = whole[-whole.data_ptr() % alignment :]
        self.address = self._bytes.data_ptr()

    @classmethod
    def holding(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> "Buffer":
        return cls(math.prod(shape) * dtype.itemsize, device)

    def tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A dense view, since TensorRT is told no strides."""
        return self._bytes[: math.prod(shape) * dtype.itemsize].view(dtype).view(tuple(shape))


def output_allocator(trt: Any, device: torch.device) -> Any:
    """For outputs whose size depends on the data. TensorRT asks it for memory as the engine runs."""

    class Allocator(trt.IOutputAllocator):
        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)
            self.buffers: dict[str, list[Buffer]] = {}
            """The last for each output is the one in use. The engine may still be reading the others."""
            self.shapes: dict[str, tuple[int, ...]] = {}
            self.errors: list[str] = []

        def reallocate_output_async(
            self, tensor_name: str, memory: Any, size: int, alignment: int, stream: Any
        ) -> int:
            try:
                buffer = Buffer(size, device, alignment)
            except Exception as error:  # The bindings would print it and go on.
                self.errors.append(f"no memory for {tensor_name}: {error}")
                return 0
            self.buffers.setdefault(tensor_name, []).append(buffer)
            return buffer.address

        def notify_shape(self, tensor_name: str, shape: Any) -> None:
            self.shapes[tensor_name] = tuple(shape)

    return Allocator()
