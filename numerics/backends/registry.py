"""From a backend's name to the backend."""

import functools
from collections.abc import Callable, Iterable
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from numerics._errors import NumericsError, unknown
from numerics._settings import split_names
from numerics.backends.base import Backend, is_importable
from numerics.backends.cpu import Cpu
from numerics.backends.cuda import Cuda
from numerics.backends.dynamo import Dynamo
from numerics.backends.function import Compiler, Function, Imported, Registered
from numerics.backends.inductor import Inductor
from numerics.backends.mlir import Mlir
from numerics.backends.onnxruntime import OnnxRuntime
from numerics.backends.openvino import OpenVino
from numerics.backends.recordings.reading import spelled_out
from numerics.backends.replay import Replay
from numerics.backends.simulated import Sim
from numerics.backends.tensorrt import TensorRT
from numerics.backends.torch_tensorrt import TorchTensorRT
from numerics.policy.schema import ENTRY_POINTS

BackendLike = str | Compiler | Backend

_BUILT_IN: dict[str, Callable[[], Backend]] = {
    "cpu": Cpu,
    "cuda": Cuda,
    "inductor": Inductor,
    "onnxruntime": OnnxRuntime,
    "openvino": OpenVino,
    "mlir": Mlir,
    "tensorrt": TensorRT,
    "torch-tensorrt": TorchTensorRT,
}
_PREFIXED: dict[str, Callable[[str], Backend]] = {"dynamo": Dynamo, "replay": Replay, "sim": Sim.parse}
OTHER_FORMS = ("sim:POLICY", "replay:DIR", "dynamo:NAME", "file.py:fn")


@functools.cache
def _registered() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=ENTRY_POINTS)}


def backend_names() -> list[str]:
    return list(dict.fromkeys([*_BUILT_IN, *sorted(_registered())]))


def find_backend(backend: BackendLike) -> Backend:
    if isinstance(backend, Backend):
        return backend
    if callable(backend):
        return Function(backend)
    if not isinstance(backend, str):
        raise NumericsError(f"a backend is a name or a function, not a {type(backend).__name__}.")
    name = backend.strip()
    prefix, colon, rest = name.partition(":")
    if name.lower() in _BUILT_IN:
        return _BUILT_IN[name.lower()]()
    if name in _registered():
        return Registered(_registered()[name])
    if colon and prefix.lower() in _PREFIXED:
        return _PREFIXED[prefix.lower()](rest)
    location = name.rpartition(":")[0]
    if location.lower().endswith(".py") and not Path(location).is_file():
        raise NumericsError(f"backend {name}: there is no file {location}. Check the path.")
    if location.lower().endswith(".py") or (location and is_importable(location.partition(".")[0])):
        return Imported(name)
    raise NumericsError(unknown("backend", name, [*backend_names(), *OTHER_FORMS]))


def find_backends(backends: BackendLike | Iterable[BackendLike]) -> list[Backend]:
    """Each backend once, in the order given. A name may list several, with commas."""
    given = [backends] if isinstance(backends, str | Backend) or callable(backends) else backends
    singles = [
        one for each in given for one in (spelled_out(split_names(each)) if isinstance(each, str) else [each])
    ]
    found: dict[str, Backend] = {}
    for backend in map(find_backend, dict.fromkeys(singles)):
        while backend.name in found and type(backend) is Function:
            backend.name += "'"  # Two functions may share a name.
        found.setdefault(backend.label, backend)
    if not found:
        raise NumericsError("no backend was given. Name one, such as cpu.")
    return list(found.values())
