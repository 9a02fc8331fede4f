"""What the linter knows of a backend. For the built-in names this does not import torch."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numerics._settings import split_names
from numerics.policy.loading import load_policy
from numerics.policy.lookup import Policy


@dataclass(frozen=True)
class Destination:
    """Where a graph is meant to run."""

    backend: str | None = None
    lowering: str | None = None
    """The form that the backend lowers a model to, where there is a reader for it."""
    device: Policy | None = None
    """A policy whose `model` rules say how the backend computes."""
    choices: frozenset[str] = frozenset()
    """What the device is free to do."""
    compiles: bool = False
    is_tensorrt: bool = False
    narrows_float64: bool = False
    narrows_int64: bool = False
    exact_division: int | None = None
    """The largest integer that the backend divides exactly."""


_DEVICES = {
    "cpu": "pytorch-cpu",
    "cuda": "pytorch-cuda",
    "tensorrt": "tensorrt",
    "torch-tensorrt": "tensorrt",
}
_BUILT_IN = {
    each.backend: each
    for each in (
        Destination("cpu"),
        Destination("cuda"),
        Destination("inductor", "inductor", compiles=True),
        Destination("dynamo:inductor", "inductor", compiles=True),
        Destination("onnxruntime", "onnx", compiles=True),
        Destination("mlir", "mlir", compiles=True),
        Destination("tensorrt", "onnx", compiles=True, is_tensorrt=True),
        Destination("torch-tensorrt", compiles=True, is_tensorrt=True),
        Destination(
            "openvino", compiles=True, narrows_float64=True, narrows_int64=True, exact_division=2**24
        ),
    )
}


def destinations(backends: Any, policy: Policy) -> list[Destination]:
    """One for each backend. With none, a policy that has `model` rules is its own device."""
    given = (
        list(backends) if isinstance(backends, list | tuple | set) else [backends] * (backends is not None)
    )
    singles = [one for each in given for one in (split_names(each) if isinstance(each, str) else [each])]
    found = {each.backend: each for each in map(_destination, singles)}.values() or [Destination()]
    own = policy.has("model")
    return [_on(each, policy) if own and not each.device and not each.lowering else each for each in found]


def _on(destination: Destination, device: Policy) -> Destination:
    is_tensorrt = destination.is_tensorrt or any(Path(each).stem == "tensorrt" for each in device.files)
    return replace(destination, device=device, choices=frozenset(device.choices()), is_tensorrt=is_tensorrt)


def _destination(backend: Any) -> Destination:
    if isinstance(backend, str) and (known := _BUILT_IN.get(name := backend.lower())):
        return _on(known, load_policy(_DEVICES[name])) if name in _DEVICES else known

    from numerics.backends.registry import find_backend
    from numerics.backends.simulated import Sim

    found = find_backend(backend)
    if not isinstance(found, Sim):
        found.load()
        return _destination(found.name) if found.name in _BUILT_IN else Destination(found.name, compiles=True)
    simulated = _on(Destination(found.name), found.device.policy)
    return (
        replace(simulated, choices=found.device.choices) if re.search(r"\+[\w-]*$", found.name) else simulated
    )
