"""The function mode that does at run time what `keep_ops` does to a graph.

The model's code sees each value in the dtype that it would have without the fix. A less rounded twin rides
on the tensor, through views and casts, for the next kept op to read. Dynamo traces all of this file.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from numerics.model.casts.patching.choices import chosen, described

_TWIN = "_numerics_twin"
_NAMES = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float32",
    torch.float64: "float64",
}
_INTEGERS = torch.int16, torch.int32, torch.int64


@dataclass
class Inside:
    """The call of one module."""

    name: str
    dtype: torch.dtype
    """That of its own code."""
    has_rules: bool
    held: list[Tensor]
    """Weights that are stored wide for a kept op, and that other ops must read rounded."""


class _Memory:
    """Shared by a tensor and its views, since narrow arithmetic in place on one outdates the twins of all."""

    def __init__(self, call: object) -> None:
        self.call: object = call


class _Call:
    """Twins hold for one call of the model, since nobody sees the writes between calls."""


def mapped(change: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with each floating tensor changed. A container in which none changes is not rebuilt."""
    if isinstance(value, Tensor):
        return change(value) if value.dtype in _NAMES else value
    if not isinstance(value, (list, tuple, dict)):
        return value
    old = list(value.values() if isinstance(value, dict) else value)
    new = [mapped(change, item) for item in old]
    if all(ours is theirs for ours, theirs in zip(floats_in(new), floats_in(old), strict=True)):
        return value
    if isinstance(value, dict):
        items = dict(zip(value.keys(), new, strict=True))
        return type(value)(**items) if hasattr(value, "__dataclass_fields__") else type(value)(items)
    return type(value)(*new) if hasattr(value, "_fields") else type(value)(new)


def floats_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value] if value.dtype in _NAMES else []
    if isinstance(value, (list, tuple, dict)):
        return [
            tensor
            for part in (value.values() if isinstance(value, dict) else value)
            for tensor in floats_in(part)
        ]
    return []


def forget_twins(value: Any) -> None:
    for tensor in floats_in(value):
        if getattr(tensor, _TWIN, None) is not None:
            setattr(tensor, _TWIN, None)


class Casting(TorchFunctionMode):
    """Lives for one call of the outermost patched module."""

    def __init__(self, rules: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.rules, self.dtype = rules, dtype
        self.scope = Inside("", dtype, False, [])
        self.matched: set[int] = set()
        self._call, self._writes = _Call(), 0
        self._counts: dict[str, int] = {}
        self._unsure: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
            if name == "dtype" and self._is_held(args[0]):
                return self.dtype
            if name not in ("T", "mT"):
                return func(*args, **kwargs)
        if name == "unflatten":  # Dynamo cannot follow the method from inside a mode.
            func = torch.unflatten
        floats = floats_in([args, kwargs])
        kind, writes, is_sure, ops = described(getattr(func, "__module__", None) or "", name)
        if kind != "cast" and not self.scope.has_rules and not self.has_twins(floats):
            if writes:
                self._writes += 1
            return func(*args, **kwargs)
        if not kind or (name == "view" and _dtypes_in(args, kwargs)) or kwargs.get("out") is not None:
            for tensor in floats_in(kwargs.get("out")):
                self._outdate(tensor)
                self._writes += 1
            return func(*args, **kwargs)
        if kind == "cast":
            return self._cast(func, name, args, kwargs)
        plain = self._result_dtype(floats, kind, _dtypes_in(args, kwargs))
        compute = self._kept(ops, is_sure, plain) if self.scope.has_rules else None
        if compute is None and plain is not None and self.has_twins(floats):
            twins = [(self._twin(value) or (value,))[0].dtype for value in floats]
            if kind in ("view", "carrier") or plain.itemsize > self.dtype.itemsize:
                compute = _widest([plain, *twins])
        writes = writes or kwargs.get("inplace") is True
        if writes and args and isinstance(args[0], Tensor):
            return self._written(func, args, kwargs, compute)
        if compute is None or plain is None:
            return self._as_usual(func, args, kwargs, plain if kind == "product" else None)
        result = self._in(compute, func, args, kwargs)
        if kind == "view" and floats:
            return self._viewed(self._as_usual(func, args, kwargs, None), result, floats[0])
        return mapped(lambda value: self._narrowed(value, plain), result)

    def has_twins(self, floats: list[Tensor]) -> bool:
        return any(self._is_held(tensor) or self._twin(tensor) is not None for tensor in floats)

    def crossed(self, value: Any, source: torch.dtype, target: torch.dtype) -> Any:
        """The arguments or results of a module whose code has another dtype than its caller's."""
        return mapped(lambda tensor: tensor.to(target) if tensor.dtype == source else tensor, value)

    def disguised(self, weight: Tensor) -> Tensor:
        """A held weight as the model's code would have it, with itself for its twin."""
        return self._narrowed(weight, self.dtype)

    def _is_held(self, tensor: Tensor) -> bool:
        return any(tensor is value for value in self.scope.held)

    def _twin(self, tensor: Tensor) -> Any:
        twin = getattr(tensor, _TWIN, None)
        return twin if twin is not None and twin[1].call is self._call else None

    def _best(self, tensor: Tensor) -> Tensor:
        twin = self._twin(tensor)
        if twin is None or twin[2] == self._writes:
            return tensor if twin is None else twin[0]
        # A write since may have gone through a view. The twin holds wherever it still rounds to the tensor.
        return torch.where(twin[0].to(tensor.dtype) == tensor, twin[0], tensor)

    def _plain_dtype(self, tensor: Tensor) -> torch.dtype:
        return self.dtype if self._is_held(tensor) else tensor.dtype

    def _result_dtype(self, floats: list[Tensor], kind: str, named: list[torch.dtype]) -> torch.dtype | None:
        """What the call would give without the fix."""
        if named or not floats:
            return named[0] if named and named[0] in _NAMES else None
        dtypes = [
            self._plain_dtype(tensor) for tensor in [tensor for tensor in floats if tensor.dim()] or floats
        ]
        if kind == "product":  # These take one dtype. Code that follows a wide weight's may offer two.
            return self.dtype if self.dtype in dtypes else dtypes[0]
        return _widest(dtypes)

    def _kept(self, ops: tuple[str, ...], is_sure: bool, plain: torch.dtype | None) -> torch.dtype | None:
        found, module = None, self.scope.name
        for op in ops:
            key = f"{module} {op}"
            count = self._counts.get(key, 0)
            if is_sure:
                self._counts[key] = count + 1
            else:
                self._unsure.add(key)
            dtype = "int64" if plain is None else _NAMES[plain]
            compute, places = chosen(self.rules, module, op, dtype, count, key not in self._unsure)
            self.matched.update(places)
            found = getattr(torch, compute) if compute and plain is not None else found
        return found

    def _as_usual(self, func: Any, args: Any, kwargs: Any, dtype: torch.dtype | None) -> Any:
        def rounded(tensor: Tensor) -> Tensor:
            wanted = dtype or self._plain_dtype(tensor)
            return tensor if wanted == tensor.dtype else tensor.to(wanted)

        return func(*mapped(rounded, args), **mapped(rounded, kwargs))

    def _in(self, dtype: torch.dtype, func: Any, args: Any, kwargs: Any) -> Any:
        def cast(value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return dtype if value in _NAMES else value
            return mapped(lambda tensor: _as(self._best(tensor), dtype), value)

        return func(
            *[cast(argument) for argument in args],
            **{key: cast(argument) for key, argument in kwargs.items()},
        )

    def _narrowed(self, wide: Tensor, dtype: torch.dtype) -> Tensor:
        narrow = _as(wide, dtype)
        if wide.dtype.itemsize > dtype.itemsize:
            setattr(narrow, _TWIN, (wide, _Memory(self._call), self._writes))
        return narrow

    def _viewed(self, narrow: Any, wide: Any, base: Tensor) -> Any:
        twin = self._twin(base)
        memory = _Memory(self._call) if twin is None else twin[1]
        for ours, theirs in zip(floats_in(narrow), floats_in(wide), strict=True):
            if theirs.dtype.itemsize > ours.dtype.itemsize:
                setattr(ours, _TWIN, (theirs, memory, self._writes))
        return narrow

    def _cast(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        source, result = args[0], func(*args, **kwargs)
        if not isinstance(result, Tensor) or result is source or result.dtype not in _NAMES:
            return result
        if source.dtype not in _NAMES:
            # 16 bits round integers, such as positions.
            if result.itemsize == 2 and source.dtype in _INTEGERS and name not in ("half", "bfloat16"):
                wide = source.to(result.device, torch.float32)
                setattr(result, _TWIN, (wide, _Memory(self._call), self._writes))
            return result
        best = self._best(source)
        if name in ("half", "bfloat16") or (best is source and result.itemsize >= source.itemsize):
            return result  # A rounding that the author meant, or none at all.
        if result.itemsize >= best.itemsize:
            return best.to(result.device, result.dtype, copy=True)
        setattr(result, _TWIN, (best.to(result.device, copy=True), _Memory(self._call), self._writes))
        return result

    def _outdate(self, tensor: Tensor) -> None:
        twin = self._twin(tensor)
        if twin is not None:
            twin[1].call = None

    def _written(self, func: Any, args: Any, kwargs: Any, compute: torch.dtype | None) -> Any:
        target = args[0]
        if compute is None or target.dtype not in _NAMES or self._is_held(target):
            self._outdate(target)
            self._writes += 1
            return (
                self._in(target.dtype, func, args, kwargs) if self._is_held(target) else func(*args, **kwargs)
            )
        wide = self._best(target).to(compute, copy=True)
        result = self._in(compute, func, (wide, *args[1:]), kwargs)
        self._writes += 1
        target.copy_(wide)
        if compute.itemsize > target.itemsize:
            setattr(target, _TWIN, (wide, _Memory(self._call), self._writes))
        return None if result is None else target


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _widest(dtypes: list[torch.dtype]) -> torch.dtype:
    widest = dtypes[0]
    for dtype in dtypes[1:]:
        widest = torch.promote_types(widest, dtype)
    return widest


def _dtypes_in(args: Any, kwargs: Any) -> list[torch.dtype]:
    return [dtype for dtype in (*args, *kwargs.values()) if isinstance(dtype, torch.dtype)]
