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
        return self.device is not None and any(Path(each).stem == "tensorrt" for each in self.device.files)


def destinations(backends: Any, policy: Policy) -> list[Destination]:
    """One for each backend. With none, a policy that has `model` rules is its own device."""
    given = (
        list(backends) if isinstance(backends, list | tuple | set) else [backends] * (backends is not None)
    )
    singles = [one for each in given for one in (split_names(each) if isinstance(each, str) else [each])]
    found = {each.backend: each for each in map(_destination, singles)}.values() or [Destination()]
    own = policy.has("model")
    return [
        _on(each, policy) if own and not each.device and not each.facts.lowering else each for each in found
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
