"""The parameters behind a callable, by name, whether it is a module or a function that refers to some."""

import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

from torch import nn

from numerics._support.torch_internals.dynamo import unwrapped, wrapping_of
from numerics.model.capture.copier import global_names

_DEPTH = 6


def parameters_of(model: Any) -> dict[str, nn.Parameter]:
    """Each floating parameter once. A function's go by the names that it has for their modules."""
    found: dict[int, tuple[str, nn.Parameter]] = {}
    for name, parameter in _walk(model, "", _DEPTH):
        if parameter.is_floating_point() or parameter.is_complex():
            found.setdefault(id(parameter), (name, parameter))
    named: dict[str, nn.Parameter] = {}
    for name, parameter in found.values():
        while name in named:
            name += "'"
        named[name] = parameter
    return named


def _walk(value: Any, name: str, depth: int) -> Iterator[tuple[str, nn.Parameter]]:
    if isinstance(value, nn.Parameter):
        yield name, value
    elif wrapping_of(value) and unwrapped(value) is not value:
        yield from _walk(unwrapped(value), name, depth)
    elif isinstance(value, nn.Module):
        for path, parameter in value.named_parameters(prefix=name):
            yield path.replace("_orig_mod.", ""), parameter
    elif depth:
        for key, part in _parts(value, name):
            yield from _walk(part, key, depth - 1)


def _parts(value: Any, name: str) -> list[tuple[str, Any]]:
    if isinstance(value, types.MethodType):
        return [(name, value.__self__)]
    if isinstance(value, functools.partial):
        return [(name, value.func), (name or "args", value.args), *value.keywords.items()]
    if type(value) in (list, tuple, dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [
            (f"{name}_{key}", module) for key, module in items if isinstance(module, nn.Module | nn.Parameter)
        ]
    if isinstance(value, types.FunctionType):
        return _referred(value)
    is_instance = callable(value) and not isinstance(value, type)
    return list(getattr(value, "__dict__", {}).items()) if is_instance else []


def _referred(function: types.FunctionType) -> list[tuple[str, Any]]:
    code, scope = function.__code__, function.__globals__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    parts = [(key, cell.cell_contents) for key, cell in cells if cell != types.CellType()]
    parts += [(key, parameter.default) for key, parameter in inspect.signature(function).parameters.items()]
    named = ((key, scope[key]) for key in global_names(code) if key in scope)
    return parts + [(key, value) for key, value in named if getattr(value, "__globals__", scope) is scope]
