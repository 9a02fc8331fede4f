"""Finding and copying the tensors in nested values."""

import dataclasses
import enum
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

_LISTS, _NESTS = (list, tuple), (list, tuple, dict)
_SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def is_inexact(value: object) -> bool:
    """Whether `value` is a floating or complex tensor."""
    return isinstance(value, Tensor) and (value.dtype.is_floating_point or value.dtype.is_complex)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `change` to each tensor in an op's arguments or results."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, list):
        return [map_tensors(change, item) for item in value]
    if isinstance(value, tuple):
        return tuple(map_tensors(change, item) for item in value)
    if isinstance(value, dict):
        return {key: map_tensors(change, item) for key, item in value.items()}
    return value


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in an op's arguments or results."""
    found: list[Tensor] = []
    for item in (
        value if isinstance(value, _LISTS) else value.values() if isinstance(value, dict) else (value,)
    ):
        if isinstance(item, _NESTS):
            found += tensors_in(item) if item else ()
        elif type(item) is not int and isinstance(item, Tensor):
            found.append(item)
    return found


def results_of(value: Any) -> tuple[Any, ...]:
    """An op's results as a tuple, whether it has one or several."""
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def copy_of(tensor: Tensor, dtype: torch.dtype | None = None, device: torch.device | str = "cpu") -> Tensor:
    """A detached copy with the same strides, since kernels choose their algorithm by layout."""
    tensor, dtype = tensor.detach(), dtype or tensor.dtype
    if tensor.layout != torch.strided or tensor.is_contiguous() or 0 in tensor.stride():
        return tensor.to(device, dtype, copy=True)
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=device).copy_(tensor)


def named_leaves(value: Any, path: str = "", _inside: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each leaf of a nested value with its path. Dataclasses and cache objects are opened too."""
    parts = None if id(value) in _inside else _parts(value)
    if parts is None:
        yield path, value
    else:
        for name, part in parts.items():
            yield from named_leaves(part, path + name, (*_inside, id(value)))


def _parts(value: Any) -> dict[str, Any] | None:
    if isinstance(value, (Tensor, type, enum.Enum, *_SCALARS)) or callable(value):
        return None
    if isinstance(value, Mapping):
        return {f"[{key!r}]": part for key, part in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {f".{name}": part for name, part in zip(value._fields, value, strict=True)}
    if isinstance(value, list | tuple | deque):
        return {f"[{index}]": part for index, part in enumerate(value)}
    if dataclasses.is_dataclass(value):
        return {f".{field.name}": getattr(value, field.name) for field in dataclasses.fields(value)}
    names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
    return {f".{name}": getattr(value, name) for name in names if hasattr(value, name)} or None


def identical(first: Any, second: Any) -> bool:
    """Whether two values are the same, NaN for NaN."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        same_kind = first.shape == second.shape and first.dtype == second.dtype
        return same_kind and (
            torch.equal(first, second)
            or bool(((first == second) | ((first != first) & (second != second))).all())
        )
    return type(first) is type(second) and (first == second or (first != first and second != second))
