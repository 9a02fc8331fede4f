"""A rule, what it selects, and where it came from."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Generic, TypeVar

from numerics.policy.catalog.backends import ON_CUDA
from numerics.policy.ops import lineage

T = TypeVar("T")
FROM_TENSORRT = "@tensorrt"
"""For policies, it ends the name of a candidate or a simulation that computes as TensorRT does."""


@dataclass(frozen=True)
class Origin:
    """The place in a policy file that decided something."""

    file: str
    line: int
    rule: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} {self.rule}"


@dataclass(frozen=True)
class Decision(Generic[T]):
    """A setting's value, and its origin. Both are None where no rule sets it."""

    value: T
    origin: Origin | None = None

    def __str__(self) -> str:
        return f"{self.value} (from {self.origin})" if self.origin else "not set"


@dataclass(frozen=True)
class Site:
    """One use of an op: everything that a rule can select by."""

    op: str
    dtype: str
    backend: str | None = None
    module: str | None = None
    occurrence: int | None = None
    """How many times the module has already used this op."""
    conditions: frozenset[str] = frozenset()
    """The flags, traits of the call and hardware choices that hold."""
    node: str | None = None
    op_type: str | None = None
    """The name and the type of the ONNX node that it is part of."""


@dataclass(frozen=True)
class Rule:
    """One `[[rule]]` of a policy, checked."""

    role: str
    selectors: Mapping[str, tuple[Any, ...]]
    settings: Mapping[str, Any]
    origin: Origin
    layer: int
    """The file's place in the `extends` chain; the file that was loaded has the highest."""

    def rank(self, site: Site, op_class: str | None) -> tuple[int, ...] | None:
        """How strongly the rule claims `site`, or None where it does not select it."""
        chosen = self.selectors
        if "class" in chosen and op_class not in chosen["class"]:
            return None
        if "dtype" in chosen and site.dtype not in chosen["dtype"]:
            return None
        if not self.selects_backend(site.backend):
            return None
        if not (self.selects_name("node", site.node) and self.selects_name("op_type", site.op_type)):
            return None
        conditions = self.conditions()
        if not site.conditions.issuperset(conditions):
            return None
        if "occurrence" in chosen and not (
            site.occurrence in chosen["occurrence"] and site.module in chosen["module"]
        ):
            return None
        op_rank = self._op_rank(site.op) if "op" in chosen else int("class" in chosen)
        module_rank = self._module_rank(site.module) if "module" in chosen else 0
        if op_rank is None or module_rank is None:
            return None
        return (
            self.layer,
            "choice" in chosen,
            len(conditions),
            "node" in chosen,
            site.node in chosen.get("node", ()),
            module_rank,
            "occurrence" in chosen,
            "op_type" in chosen,
            op_rank,
            "backend" in chosen,
            "dtype" in chosen,
        )

    def conditions(self) -> tuple[str, ...]:
        return *self.selectors.get("when", ()), *self.selectors.get("choice", ())

    def selects_backend(self, backend: str | None) -> bool:
        patterns = self.selectors.get("backend")
        return patterns is None or any(backend_matches(backend, pattern) for pattern in patterns)

    def selects_name(self, selector: str, name: str | None) -> bool:
        """For `node` and `op_type`, which only the ops of an ONNX file have."""
        patterns = self.selectors.get(selector)
        return patterns is None or (name is not None and any(_names(name, pattern) for pattern in patterns))

    def selects_module(self, module: str | None) -> bool:
        if "occurrence" in self.selectors:
            return module in self.selectors["module"]
        return "module" not in self.selectors or self._module_rank(module) is not None

    def _op_rank(self, op: str) -> int | None:
        return next(
            (10 - index for index, name in enumerate(lineage(op)) if name in self.selectors["op"]), None
        )

    def _module_rank(self, module: str | None) -> int | None:
        matches = within if self.selectors.get("children", (True,))[0] else _names
        patterns = [p for p in self.selectors["module"] if module is not None and matches(module, p)]
        return max(
            (1 + len([part for part in p.split(".") if part.strip("*")]) for p in patterns), default=None
        )

    def describe(self) -> str:
        """What the rule selects, in a few words."""
        parts = [f"{key} {', '.join(map(str, values)) or '(root)'}" for key, values in self.selectors.items()]
        return "; ".join(parts) or "every op"


def _names(module: str, pattern: str) -> bool:
    return module == pattern or fnmatchcase(module, pattern)


def within(module: str, pattern: str) -> bool:
    """Whether `module` is one that `pattern` names, or lies inside one."""
    inside = module.startswith(pattern + ".") or fnmatchcase(module, pattern + ".*")
    return pattern == "" or inside or _names(module, pattern)


def backend_matches(backend: str | None, pattern: str) -> bool:
    """A pattern for a backend holds on either device, unless it names CUDA."""
    names = {backend, backend.removesuffix(ON_CUDA), backend.removesuffix(FROM_TENSORRT)} if backend else ()
    return any(fnmatchcase(name, pattern) or name.endswith("/" + pattern) for name in names)
