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
    best: dict[int, tuple[int, int, str, nn.Module]] = {}
    scopes = (scope for frame in frames for scope in (frame.f_locals, frame.f_globals))
    variables = (
        item for scope in {id(scope): scope for scope in scopes}.values() for item in list(scope.items())
    )
    held = (found for name, value in variables for found in _held(name, value, _VARIABLE, _DEPTH))
    for order, (rank, name, root) in enumerate(itertools.chain(held, _held("self", module, _CLASS, 0))):
        best[id(root)] = min(best.get(id(root), (_CLASS + 1, 0, name, root)), (rank, order, name, root))
    names = []
    for rank, order, name, root in best.values():
        path = next((path for path, inner in root.named_modules() if inner is module), None)
        if path is not None:
            found = Name(name, path, rank in (_PIPELINE, _ATTRIBUTE))
            names.append(
                ((rank != _PIPELINE, rank == _CLASS, -len(path and path.split(".")), rank, order), found)
            )
    return min(names, key=lambda entry: entry[0])[1]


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
