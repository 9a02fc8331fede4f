"""What stands in for the `forward` of a patched module."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from numerics._support.errors import PolicyError
from numerics._support.torch_internals.function_modes import (
    function_modes,
    put_parameter,
    without_innermost_mode,
)
from numerics.model.casts.patching.casting import Casting, Inside, floats_in, forget_twins, mapped


@dataclass
class Patch:
    """What the modules of one patched model share."""

    rules: str
    dtype: torch.dtype
    """The model's."""
    unmatched: dict[int, tuple[str, bool]] = field(default_factory=dict)
    """The rules that no op has matched yet, each with its complaint and whether that is certain."""

    def note(self, matched: set[int], is_whole_call: bool) -> None:
        self.unmatched = {place: entry for place, entry in self.unmatched.items() if place not in matched}
        if not is_whole_call:
            return
        if certain := [text for text, is_certain in self.unmatched.values() if is_certain]:
            raise PolicyError(certain[0])
        for text, _ in self.unmatched.values():
            warnings.warn(text, stacklevel=2)
        self.unmatched = {}


@dataclass
class PatchPart:
    """One module's share of a patch."""

    patch: Patch
    name: str
    dtype: torch.dtype
    """That of its own code."""
    has_rules: bool
    """Whether a rule may select one of its own ops."""
    is_plain: bool
    """Whether the patch changes nothing in it or below it."""
    held: tuple[str, ...]
    """The paths of the weights that it reads, and that are stored wider than its dtype."""
    typed: tuple[str, ...]
    """Those of them that are parameters, and whose dtype its code reads."""
    own_forward: Callable[..., Any] | None = None
    """One that was set on the instance."""


def install(module: nn.Module, part: PatchPart) -> None:
    """The class stays as it is, and the signature stays visible to `generate` and to exporters."""
    part.own_forward = vars(module).get("forward")
    module.forward = functools.update_wrapper(functools.partial(_forward, module, part), module.forward)


def is_patched(module: nn.Module) -> bool:
    return getattr(vars(module).get("forward"), "func", None) is _forward


def _forward(module: nn.Module, part: PatchPart, /, *args: Any, **kwargs: Any) -> Any:
    patch = part.patch
    for mode in function_modes():
        if isinstance(mode, Casting) and mode.rules == patch.rules:
            return _inside(mode, module, part, args, kwargs)
    if not part.name:
        args, kwargs = _narrowed([args, kwargs], patch.dtype)
    if part.is_plain:
        return _own(module, part, args, kwargs)
    mode = Casting(patch.rules, patch.dtype)
    with mode:
        result = _inside(mode, module, part, args, kwargs)
    forget_twins([result, args, kwargs])
    if not torch.compiler.is_compiling() and patch.unmatched:
        patch.note(mode.matched, not part.name)
    return result


def _narrowed(arguments: Any, dtype: torch.dtype) -> Any:
    """A caller who has cast the data, and not a timestep or the like, gets what a cast model would."""
    is_cast = any(tensor.dtype == dtype and tensor.dim() > 1 for tensor in floats_in(arguments))
    return mapped(
        lambda tensor: (
            tensor if tensor.dtype == dtype or (is_cast and tensor.dim() < 2) else tensor.to(dtype)
        ),
        arguments,
    )


def _inside(mode: Casting, module: nn.Module, part: PatchPart, args: Any, kwargs: Any) -> Any:
    is_idle = part.is_plain and mode.scope.dtype == part.dtype
    if is_idle and not torch.compiler.is_compiling() and function_modes()[-1] is mode:
        with without_innermost_mode():
            if not mode.has_twins(floats_in([args, kwargs])):
                return _own(module, part, args, kwargs)
    outer = mode.scope
    if part.dtype != outer.dtype:
        args, kwargs = mode.crossed([args, kwargs], outer.dtype, part.dtype)
    # Dynamo does not ask a mode for a tensor's dtype, so there the narrow weight has to be in place.
    swapped = {path: _at(module, path) for path in part.typed if torch.compiler.is_dynamo_compiling()}
    for path, weight in swapped.items():
        put_parameter(module, path, mode.disguised(weight))
    held = [_at(module, path) for path in part.held]
    held = [value for value in held if value.itemsize > mode.dtype.itemsize]
    mode.scope = Inside(
        part.name, part.dtype, part.has_rules, [*outer.held, *held] if part.dtype == mode.dtype else []
    )
    result = _own(module, part, args, kwargs)
    mode.scope = outer
    for path, weight in swapped.items():
        put_parameter(module, path, weight)
    return result if part.dtype == outer.dtype else mode.crossed(result, part.dtype, outer.dtype)


def _own(module: nn.Module, part: PatchPart, args: Any, kwargs: Any) -> Any:
    if part.own_forward is not None:
        return part.own_forward(*args, **kwargs)
    return type(module).forward(module, *args, **kwargs)


def _at(owner: Any, path: str) -> Any:
    for name in path.split("."):
        owner = getattr(owner, name)
    return owner
