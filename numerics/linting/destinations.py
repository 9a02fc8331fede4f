"""Where a graph is meant to run. For the built-in names this does not import torch."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numerics._support.settings import split_names
from numerics.policy.catalog.backends import BUILT_IN, Facts
from numerics.policy.load import load_policy
from numerics.policy.lookup import Policy

_NOWHERE = Facts(compiles=False)


@dataclass(frozen=True)
class Destination:
    """A backend, as the lint rules see it."""

    backend: str | None = None
    facts: Facts = _NOWHERE
    device: Policy | None = None
    """A policy whose `model` rules say how the backend computes."""
    choices: frozenset[str] = frozenset()
    """What the device is free to do."""

    @property
    def is_tensorrt(self) -> bool:
        return self.device is not None and any(Path(file).stem == "tensorrt" for file in self.device.files)


def destinations(backends: Any, policy: Policy) -> list[Destination]:
    """One for each backend. With none, a policy that has `model` rules is its own device."""
    given = (
        list(backends)
        if isinstance(backends, list | tuple | set)
        else ([backends] if backends is not None else [])
    )
    singles = [one for name in given for one in (split_names(name) if isinstance(name, str) else [name])]
    found = {destination.backend: destination for destination in map(_destination, singles)}.values() or [
        Destination()
    ]
    own = policy.has("model")
    return [
        _on(destination, policy)
        if own and not destination.device and not destination.facts.lowering
        else destination
        for destination in found
    ]


def _on(destination: Destination, device: Policy) -> Destination:
    return replace(destination, device=device, choices=frozenset(device.tried_choices()))


def _destination(backend: Any) -> Destination:
    if isinstance(backend, str) and (facts := BUILT_IN.get(backend.lower())):
        known = Destination(backend.lower(), facts)
        return _on(known, load_policy(facts.device)) if facts.device else known

    from numerics.runners.backends.registry import find_backend
    from numerics.runners.backends.simulated import Sim

    found = find_backend(backend)
    if not isinstance(found, Sim):
        found.load()
        return _destination(found.name) if found.name in BUILT_IN else Destination(found.name, found.facts)
    simulated = _on(Destination(found.name, found.facts), found.device.policy)
    return replace(simulated, choices=found.device.choices) if found.settled else simulated
