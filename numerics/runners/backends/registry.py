"""From a backend's name to the backend."""

import functools
import importlib
from collections.abc import Iterable, Sequence
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from numerics._support.errors import NumericsError, unknown
from numerics._support.settings import split_names
from numerics.policy.catalog.backends import BUILT_IN, ENTRY_POINTS, ON_CUDA, PREFIXED, Facts
from numerics.runners.backends.base import Backend, is_importable
from numerics.runners.backends.function import Compiler, Function, Imported, Registered

BackendLike = str | Compiler | Backend

OTHER_FORMS = (
    "sim:POLICY",
    "replay:DIR",
    "dynamo:NAME",
    "onnxruntime:PROVIDER",
    "tensorrt:plugin=F",
    "file.py:fn",
)


@functools.cache
def _registered() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=ENTRY_POINTS)}


def backend_names() -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *sorted(_registered())]))


def _adapter(facts: Facts) -> Any:
    module, _, name = facts.adapter.partition(":")
    return getattr(importlib.import_module(f"numerics.{module}"), name)


def find_backend(backend: BackendLike) -> Backend:
    found = _backends_of(backend)
    if len(found) > 1:
        names = " or ".join(other.label for other in found)
        raise NumericsError(f"{backend} holds several backends. Name one: {names}.")
    return found[0]


def _backends_of(backend: BackendLike) -> Sequence[Backend]:
    if isinstance(backend, Backend):
        return [backend]
    if callable(backend):
        return [Function(backend)]
    if not isinstance(backend, str):
        raise NumericsError(f"a backend is a name or a function, not a {type(backend).__name__}.")
    name = backend.strip()
    prefix, colon, rest = name.partition(":")
    if name.lower().endswith(ON_CUDA) and prefix.lower() != "replay":
        return [_moved(other) for other in _backends_of(name[: -len(ON_CUDA)])]
    if name.lower() in BUILT_IN:
        return [_adapter(BUILT_IN[name.lower()])()]
    if name in _registered():
        return [Registered(_registered()[name])]
    if colon and prefix.lower() in PREFIXED:
        return _adapter(PREFIXED[prefix.lower()]).named(rest)
    location = name.rpartition(":")[0]
    if location.lower().endswith(".py") and not Path(location).is_file():
        raise NumericsError(f"backend {name}: there is no file {location}. Check the path.")
    if location.lower().endswith(".py") or (location and is_importable(location.partition(".")[0])):
        return [Imported(name)]
    raise NumericsError(unknown("backend", name, [*backend_names(), *OTHER_FORMS]))


def _moved(backend: Backend) -> Backend:
    if not backend.can_move:
        raise NumericsError(
            f"{backend.label} cannot be moved to CUDA. {ON_CUDA} goes after inductor, dynamo:NAME or a "
            "backend of your own."
        )
    return backend.for_cuda()


def find_backends(backends: BackendLike | Iterable[BackendLike]) -> list[Backend]:
    """Each backend once, in the order given. A name may list several, with commas."""
    given = [backends] if isinstance(backends, str | Backend) or callable(backends) else backends
    singles = [one for name in given for one in (split_names(name) if isinstance(name, str) else [name])]
    found: dict[str, Backend] = {}
    for backend in (other for one in dict.fromkeys(singles) for other in _backends_of(one)):
        while backend.name in found and type(backend) is Function:
            backend.name += "'"  # Two functions may share a name.
        found.setdefault(backend.label, backend)
    if not found:
        raise NumericsError("no backend was given. Name one, such as cpu.")
    return list(found.values())
