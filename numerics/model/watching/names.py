"""The name that a running program has for a module."""

import itertools
import types
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

_DEPTH, _ITEMS = 2, 256
"""How far objects and containers are searched for modules."""
_PIPELINE, _VARIABLE, _ATTRIBUTE, _CLASS = range(4)
"""Where a name may come from, best first."""


@dataclass(frozen=True)
class Name:
    """A module by the outermost model that it is part of, and its path inside that."""

    root: str
    path: str
    is_attribute: bool
    """Whether an object such as a pipeline holds that model, and not a variable."""

    def __str__(self) -> str:
        return f"{self.root}.{self.path}".removesuffix(".")


def is_pipeline(value: Any) -> bool:
    """Whether it is one of diffusers' pipelines. That package is not imported to tell."""
    return any(kind.__name__ == "DiffusionPipeline" for kind in type(value).__mro__)


def name_of_module(module: nn.Module, frames: Iterable[types.FrameType]) -> Name:
    """From the variables of `frames`, outermost first. The largest model that holds the module names it."""
    scopes = {id(scope): scope for frame in frames for scope in (frame.f_locals, frame.f_globals)}
    held = [
        (place, *found)
        for place, scope in enumerate([*scopes.values(), {"self": module}])
        for name, value in list(scope.items())
        for found in _held(name, value, _VARIABLE, _DEPTH)
    ]
    held.sort(key=lambda entry: (entry[1] != _PIPELINE, entry[1] == _CLASS, entry[:2]))
    roots = {id(root): (rank, name, root) for _, rank, name, root in reversed(held)}
    names = [
        (rank, Name(name, path, rank in (_PIPELINE, _ATTRIBUTE)))
        for rank, name, root in roots.values()
        for path, inner in root.named_modules()
        if inner is module
    ]
    return max(names, key=lambda one: (one[0] == _PIPELINE, one[0] != _CLASS, len(one[1].path)))[1]


def _held(name: str, value: Any, rank: int, depth: int) -> Iterator[tuple[int, str, nn.Module]]:
    """Each model that a variable or an attribute holds, with its name."""
    kind = type(value)
    if issubclass(kind, nn.Module):
        yield (_CLASS, kind.__name__, value) if name == "self" else (rank, name, value)
    elif depth and issubclass(kind, list | tuple | dict):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in itertools.islice(items, _ITEMS):
            if issubclass(type(item), nn.Module):
                yield _ATTRIBUTE, f"{name}.{key}", item
    elif depth and kind.__dictoffset__ and not issubclass(kind, type | types.ModuleType | types.FunctionType):
        for key, item in list(vars(value).items())[:_ITEMS]:
            yield from _held(key, item, _PIPELINE if is_pipeline(value) else _ATTRIBUTE, depth - 1)
