"""The frozen records of `numerics shapes`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from numerics.reference.judge.records import Result


def values_label(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{keyword}={value}" for keyword, value in values.items())


@dataclass(frozen=True)
class ShapeResult(Result):
    """The result at one shape. Its `seconds` also hold `first_call`, compile included, and `steady`."""

    values: Mapping[str, Any] = field(default_factory=dict)
    """What the factory was given."""
    shapes: tuple[tuple[int, ...], ...] = ()
    compiled: bool = False
    """Whether the backend had to compile to serve this shape."""
    cache: str | None = None
    """hit, miss or rebuilt, where a cache was asked."""


@dataclass(frozen=True)
class Sweep:
    """What `shapes` found."""

    case: str
    policy: str
    seed: int
    verdict: str
    dynamic: bool
    results: tuple[ShapeResult, ...]
    compiles: int
    recompiles: int
    """The compiles after the first."""
    max_recompiles: int | None = None
    violations: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
