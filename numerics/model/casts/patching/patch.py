"""`patch`: a copy of the user's module in a narrower dtype, with a fix in place."""

import copy
import operator
import types
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from numerics._support.errors import NumericsError, PolicyError, nearest
from numerics._support.formats.floats import FLOATS, float_name, name_of
from numerics.model.capture.copier import Copier
from numerics.model.casts.patching.choices import as_policy, as_text
from numerics.model.casts.patching.forward import Patch, PatchPart, install, is_patched
from numerics.model.casts.patching.reading import Mentions, read_module
from numerics.model.program.sample import Sample
from numerics.model.target import Target
from numerics.policy.load import PolicyLike, load_policy
from numerics.policy.lookup import Policy
from numerics.policy.ops import lineage
from numerics.policy.rules import Rule, Site, backend_matches
from numerics.policy.scopes import joined, scoped


def patch(model: Any, policy: PolicyLike, *, dtype: object = None, backend: str | None = None) -> Any:
    """A copy of the uncast `model` in `dtype`, of the same class, in which the policy's `apply` rules hold.

    It takes any shape, and can be compiled and exported. `backend` turns on the rules that select one.
    A rule that matches nothing raises `NumericsError`, at the first call if the source does not show it.

    `model` may also be a pipeline, a dict or another object that holds modules, by the rules' names for them.
    """
    loaded = load_policy(policy)
    if not (held := _held_by(model)):
        return _patched(_checked(model), loaded, dtype, backend)
    modules = {name: _checked(module) for name, module in held.items()}
    paths = {name: list(dict(module.named_modules())) for name, module in modules.items()}
    names = [joined(name, path) for name in paths for path in paths[name]]
    for rule in loaded.rules:
        if rule.role == "apply" and _holds(rule, backend) and not any(map(rule.selects_module, names)):
            raise _no_such_module(rule, names)
    whole = copy.copy(model)
    for name, module in modules.items():
        own = scoped(loaded, name, paths[name])
        patched: Any = _patched(module, own, dtype, backend)
        if own.has("apply") and getattr(getattr(patched, "config", None), "force_upcast", False):
            patched.register_to_config(force_upcast=False)  # Or its pipeline would cast it under the patch.
        (operator.setitem if isinstance(whole, dict) else setattr)(whole, name, patched)
    return whole


def _held_by(holder: Any) -> dict[str, nn.Module]:
    if isinstance(holder, nn.Module | types.FunctionType | types.ModuleType | ExportedProgram):
        return {}
    items = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
    return {name: value for name, value in items.items() if isinstance(value, nn.Module)}


def _no_such_module(rule: Rule, names: Iterable[str]) -> PolicyError:
    close = nearest(rule.selectors["module"][0], names)
    hint = f'Did you mean "{close}"?' if close else "Name it as named_modules() does."
    return PolicyError(
        f"{rule.origin} matches nothing ({rule.describe()}): the model has no such module. {hint}"
    )


def _patched(model: nn.Module, loaded: Policy, dtype: object, backend: str | None) -> nn.Module:
    narrow = Target(model, Sample(())).dtype() if dtype is None else float_name(dtype)
    layout = _Layout(model, [rule for rule in loaded.rules if _holds(rule, backend)], narrow)
    whole = Patch(layout.text, getattr(torch, narrow), layout.doubts())
    if eager := [str(rule.origin) for rule in layout.rules if rule.settings.get("eager")]:
        warnings.warn(
            f"{', '.join(eager)}: a module cannot say to run an op in eager; tell your compiler.",
            stacklevel=3,
        )
    cast: nn.Module = _Caster(narrow, layout.stored).model(model)
    for name, module in cast.named_modules():
        if part := layout.part(name, whole):
            install(module, part)
    return cast


def _checked(model: Any) -> nn.Module:
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise NumericsError(
            f"patch takes an nn.Module with Python code, or a pipeline, not a {type(model).__name__}. "
            "For a function or an exported program, use apply_policy."
        )
    if any(map(is_patched, model.modules())):
        raise NumericsError(
            "the model is patched already. Patch the original, with one policy for all the rules."
        )
    Target.checked(model)
    return model


def _holds(rule: Rule, backend: str | None) -> bool:
    patterns = rule.selectors.get("backend")
    is_ours = patterns is None or any(backend_matches(backend, pattern) for pattern in patterns)
    return "treat_as" in rule.settings or (rule.role == "apply" and is_ours)


class _Caster(Copier):
    """Casts as `Module.to` does, so each weight stays on its device and goes on taking gradients."""

    def __init__(self, dtype: str, stored: Mapping[int, str]) -> None:
        super().__init__(compiled=True)
        self._dtype, self._stored = dtype, stored

    def tensor(self, tensor: Tensor, cast: bool = True) -> Tensor:
        name = self._stored.get(id(tensor), self._dtype)
        dtype = getattr(torch, name) if cast and name_of(tensor.dtype) in FLOATS else tensor.dtype
        values = tensor.detach().to(dtype, copy=True)
        return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


class _Layout:
    """Which modules the rules reach, and which weights they need uncast."""

    def __init__(self, model: nn.Module, rules: list[Rule], dtype: str) -> None:
        self.rules, self.text, self._dtype = rules, as_text(rules), dtype
        self._policy: Policy = as_policy(self.text)
        self._modules = dict(model.named_modules())
        self._readings: dict[str, Mentions] = {}
        self._dtypes = {name: self._compute(Site("", dtype, None, name)) or dtype for name in self._modules}
        self._reach = {
            place: [name for name in self._modules if rule.selects_module(name)]
            for place, rule in enumerate(self._policy.rules)
            if rule.role == "apply"
        }
        self.stored: dict[int, str] = {}
        """The dtype of each weight that is not stored in the model's, by its id."""
        self._ruled: set[str] = set()
        for place, names in self._reach.items():
            if _is_for_ops(rule := self._policy.rules[place]):
                self._ruled.update(names)
                for name in names:
                    if self._mentions(rule, name) or not self._reading(name).is_whole:
                        self._store(name, rule.settings.get("compute"))
        for name, module in self._modules.items():
            if self._dtypes[name] != dtype:
                own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
                self.stored |= {id(tensor): self._dtypes[name] for _, tensor in own}
        self._held = {name: self._held_by(name) for name in self._modules}
        changed = {name for name in self._modules if self._held[name] or self._dtypes[name] != dtype}
        # A kept op reads through the casts of any module before it.
        changed |= {name for name in self._modules if "aten.to" in self._reading(name).ops}
        self._busy = {above for name in changed | self._ruled for above in _ancestors(name)}

    def part(self, name: str, whole: Patch) -> PatchPart | None:
        """None for a module that needs nothing: one that is never called, or lies inside a plain one."""
        callers = (ancestor for ancestor in _ancestors(name)[1:] if self._is_called(ancestor))
        if name and (
            not self._is_called(name) or (name not in self._busy and next(callers, "") not in self._busy)
        ):
            return None
        dtype = getattr(torch, self._dtypes[name])
        held, weights = self._held[name], self._weights(name) if self._held[name] else {}
        typed = tuple(
            p for p in held if p in self._reading(name).typed and isinstance(weights[p], nn.Parameter)
        )
        return PatchPart(whole, name, dtype, name in self._ruled, name not in self._busy, held, typed)

    def doubts(self) -> dict[int, tuple[str, bool]]:
        """Raise for a rule that can match nothing. Gives what to say of the others if a call shows so."""
        found = {}
        for place, names in self._reach.items():
            rule = self._policy.rules[place]
            text = f"{self.rules[place].origin} matches nothing ({self.rules[place].describe()})"
            if {"node", "op_type"} & rule.selectors.keys():
                raise PolicyError(
                    f"{text}: it selects ONNX nodes, and the model is a module. Remove the rule."
                )
            if not names:
                raise _no_such_module(self.rules[place], self._modules)
            if not _is_for_ops(rule):
                continue
            likely = [name for name in names if self._mentions(rule, name)]
            if not likely and all(self._reading(name).is_whole for name in names):
                raise PolicyError(f"{text}: no such op is run there. Correct the rule, or remove it.")
            if all(self._reading(name).is_straight and self._is_always_run(name) for name in likely):
                found[place] = f"{text}: no such op was run there. Correct the rule, or remove it.", True
            else:
                found[place] = f"{text} on the path that the first call took.", False
        return found

    def _is_always_run(self, name: str) -> bool:
        above = (
            ancestor
            for ancestor in _ancestors(name)[1:]
            if not isinstance(self._modules[ancestor], nn.Sequential)
        )
        return all(self._reading(text).is_straight for text in above)

    def _is_called(self, name: str) -> bool:
        module = self._modules[name]
        return type(module).forward is not nn.Module.forward or "forward" in vars(module)

    def _compute(self, site: Site) -> str | None:
        compute: str | None = self._policy.setting("apply", "compute", site).value
        return compute

    def _reading(self, name: str) -> Mentions:
        if name not in self._readings:
            self._readings[name] = read_module(self._modules[name])
        return self._readings[name]

    def _mentions(self, rule: Rule, name: str) -> bool:
        ops, classes = rule.selectors.get("op"), rule.selectors.get("class")
        return any(
            (not ops or set(lineage(op)) & set(ops)) and (not classes or self._policy.class_of(op) in classes)
            for op in self._reading(name).ops
        )

    def _weights(self, name: str) -> dict[str, Tensor]:
        """The floating parameters and buffers that a module's own code may read, by their paths."""
        module = self._modules[name]
        own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        paths = self._reading(name).weights | {path for path, _ in own}
        every = (
            *module.named_parameters(remove_duplicate=False),
            *module.named_buffers(remove_duplicate=False),
        )
        return (
            {path: value for path, value in every if path in paths and name_of(value.dtype) in FLOATS}
            if paths
            else {}
        )

    def _store(self, name: str, compute: str | None) -> None:
        size = getattr(torch, self._dtype).itemsize
        for tensor in self._weights(name).values() if compute else ():
            if min(tensor.itemsize, getattr(torch, str(compute)).itemsize) > size:
                self.stored.setdefault(id(tensor), name_of(tensor.dtype))

    def _held_by(self, name: str) -> tuple[str, ...]:
        module = self._modules[name]
        if self._dtypes[name] != self._dtype or not any(
            id(value) in self.stored for value in (*module.parameters(), *module.buffers())
        ):
            return ()
        return tuple(path for path, tensor in self._weights(name).items() if id(tensor) in self.stored)


def _is_for_ops(rule: Rule) -> bool:
    return bool({"op", "class"} & rule.selectors.keys())


def _ancestors(name: str) -> list[str]:
    """The module itself, and then each one around it."""
    parts = name.split(".") if name else []
    return [".".join(parts[:count]) for count in range(len(parts), -1, -1)]
