"""Device memory and streams, kept on the CPU with the books that show their misuse."""

import contextlib
import ctypes
import itertools

import torch
from torch.multiprocessing.reductions import StorageWeakRef


class MisuseError(BaseException):
    """Undefined behaviour on a real GPU. It is no Exception, so that nothing takes it for a failed stage."""


def rule(holds, text):
    if not holds:
        raise MisuseError(text)


class Stream:
    def __init__(self, gpu, handle):
        self.gpu, self.cuda_stream, self.queue, self.seen = gpu, handle, [], 0

    def wait_stream(self, other):
        rule(other.cuda_stream == 0, "the caller's work is on the default stream")
        self.seen = self.gpu.allocations

    def synchronize(self):
        """Nothing that was enqueued happens until now."""
        while self.queue:
            self.queue.pop(0)()


class Gpu:
    def __init__(self, patch):
        self.name, self.allocations = "Strict GPU", 0
        self.blocks, self.streams = [], {0: Stream(self, 0)}
        handles, empty = itertools.count(1), torch.empty

        def allocate(*args, device=None, **kwargs):
            on_gpu = device is not None and torch.device(device).type == "cuda"
            if not on_gpu:
                tensor = empty(*args, device=device, **kwargs)
            elif kwargs.get("dtype") == torch.uint8:
                tensor = empty(*args, **kwargs)  # Aligned to 64 bytes only, as a slice might be.
            else:
                size = args[0] * kwargs["dtype"].itemsize
                whole = empty(size + 512, dtype=torch.uint8)
                tensor = whole[-whole.data_ptr() % 512 :][:size].view(kwargs["dtype"])
            if on_gpu or (device == torch.device("cpu") and kwargs.get("dtype") == torch.uint8):
                storage = tensor.untyped_storage()
                self.blocks.append((StorageWeakRef(storage), storage.data_ptr(), storage.nbytes(), on_gpu))
                self.allocations += on_gpu
            return tensor

        def new_stream(device=None):
            handle = next(handles)
            return self.streams.setdefault(handle, Stream(self, handle))

        patch.setattr(torch, "empty", allocate)
        for name, value in {
            "Stream": new_stream,
            "stream": lambda stream: contextlib.nullcontext(),
            "current_stream": lambda device=None: self.streams[0],
            "current_device": lambda: 0,
            "get_device_name": lambda device=None: self.name,
            "get_device_capability": lambda device=None: (9, 0),
        }.items():
            patch.setattr(torch.cuda, name, value)

    def check(self, address, size, on_gpu, name):
        self.blocks = [block for block in self.blocks if not block[0].expired()]
        places = [gpu for _, start, length, gpu in self.blocks if start <= address <= start + length - size]
        rule(places, f"{name} is not {size} bytes of live memory")
        rule(places == [on_gpu], f"{name} must be on the {'device' if on_gpu else 'host'}")

    def read(self, address, size, on_gpu, name):
        self.check(address, size, on_gpu, name)
        return ctypes.string_at(address, size)

    def write(self, address, data, on_gpu, name):
        self.check(address, len(data), on_gpu, name)
        ctypes.memmove(address, data, len(data))
