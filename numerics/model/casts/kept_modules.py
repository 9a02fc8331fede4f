"""Keeping whole modules in another dtype before capture, so that their code takes that dtype's branches."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from numerics._support.formats.precision import Precision
from numerics._support.torch_internals import tree_flatten, tree_unflatten
from numerics.model.capture.autocast import CURRENT
from numerics.model.capture.copier import Copier


def _caster(source: torch.dtype, target: torch.dtype) -> Callable[[Any], Any]:
    def cast(value: Any) -> Any:
        leaves, layout = tree_flatten(value)
        changed = [
            leaf.to(target) if isinstance(leaf, Tensor) and leaf.dtype == source else leaf for leaf in leaves
        ]
        return tree_unflatten(changed, layout)

    return cast


def keep_modules(
    modules: dict[str, nn.Module], copier: Copier, *, kept: Callable[[str], str | None], precision: Precision
) -> None:
    """Give each module for which `kept` names a dtype its original weights, and cast at its borders."""
    dtype = str(precision.dtype)
    if precision.autocast:
        _lift_modules(modules, kept, precision.autocast)
    dtypes: Mapping[str, torch.dtype] = {name: getattr(torch, kept(name) or dtype) for name in modules}
    outside = getattr(torch, dtype)
    for name, module in modules.items():
        if dtypes[name] != outside:
            _restore_weights(module, copier, dtypes[name])
        caller = outside if (above := _caller(name, modules)) is None else dtypes[above]
        if dtypes[name] != caller:
            _cast_at_border(module, caller, dtypes[name])


def _lift_modules(modules: dict[str, nn.Module], kept: Callable[[str], str | None], lowered: str) -> None:
    """Take autocast off the code of each module for which `kept` names a dtype."""
    for name, module in modules.items():
        own, above = kept(name), _caller(name, modules)
        if bool(own) != bool(above is not None and kept(above)):
            _lift_inside(module, bool(own))
        if own:
            inward = _caster(getattr(torch, lowered), getattr(torch, own))
            module.register_forward_pre_hook(lambda _, *given, cast=inward: cast(given), with_kwargs=True)


def _lift_inside(module: nn.Module, lifted: bool) -> None:
    entered: list[Any] = []

    def enter(*_: Any) -> None:
        entered.append(CURRENT.get().lifting(lifted))
        entered[-1].__enter__()

    def leave(*_: Any) -> None:
        entered.pop().__exit__(None, None, None)

    module.register_forward_pre_hook(enter, prepend=True)
    module.register_forward_hook(leave, always_call=True)


def _caller(name: str, modules: Mapping[str, nn.Module]) -> str | None:
    """The nearest module above that has code of its own, as lists and dicts of modules do not."""
    while name:
        name = name.rpartition(".")[0]
        if name in modules and not isinstance(modules[name], nn.ModuleList | nn.ModuleDict):
            return name
    return None


def _restore_weights(module: nn.Module, copier: Copier, dtype: torch.dtype) -> None:
    for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        setattr(module, name, copier.weight(copier.originals.get(id(tensor), tensor), Precision.of(dtype)))


def _cast_at_border(module: nn.Module, outer: torch.dtype, inner: torch.dtype) -> None:
    inward, outward = _caster(outer, inner), _caster(inner, outer)
    module.register_forward_pre_hook(lambda _, args, kwargs: inward((args, kwargs)), with_kwargs=True)
    module.register_forward_hook(lambda _, args, output: outward(output))
