"""Capturing a model as a policy's `apply` rules want it."""

import functools
from dataclasses import dataclass

from torch import fx

from numerics._formats import FLOATS
from numerics.policy.lookup import Policy
from numerics.policy.rules import Origin, Site
from numerics.program.capture import Call, capture
from numerics.program.graph import Program, float_dtypes, is_op, site_of
from numerics.rewriting.casts import is_cast, keep_ops
from numerics.rewriting.modules import keep_modules


@dataclass(frozen=True)
class Applied:
    """One `apply` rule, and how many ops it changed."""

    origin: Origin
    selects: str
    action: str
    ops: int

    def __str__(self) -> str:
        return f"{self.origin}: {self.action}, on {self.ops} op{'s' * (self.ops != 1)} ({self.selects})"


@dataclass(frozen=True)
class Rewritten:
    program: Program
    applied: tuple[Applied, ...] = ()


class Captures:
    """The captures of one model, each made once."""

    def __init__(self, call: Call, dtype: str | None, seed: int) -> None:
        self.call, self._seed = call, seed
        self.original = capture(call, seed=seed)
        """The model before any cast."""
        self.dtype = dtype or self.original.dtype
        self._cast = dtype is not None and not _is_all(self.original, dtype)
        self._made: dict[frozenset[tuple[str, str]], Program] = {}

    def cast(self, modules: dict[str, str] | None = None) -> Program:
        """The model in the run's dtype, but for `modules`, whose own code keeps the dtype given."""
        key = frozenset((modules or {}).items())
        if key not in self._made:
            prepare = functools.partial(keep_modules, kept=modules.get, dtype=self.dtype) if modules else None
            self._made[key] = (
                capture(self.call, self.dtype, prepare, self._seed)
                if self._cast or prepare
                else self.original
            )
        return self._made[key]

    def rewritten(self, policy: Policy, backend: str | None) -> Rewritten:
        if not policy.has("apply"):
            return Rewritten(self.cast())
        program = self.cast(self._whole_modules(policy, backend))
        kept: dict[fx.Node, str] = {}
        counts: dict[Origin | None, int] = {}
        for node in filter(is_op, program.nodes):
            site = site_of(node, backend)
            decision = policy.setting("apply", "compute", site)
            if decision.value is None and site.dtype != self.dtype:  # A kept module is already wide here.
                decision = policy.setting("apply", "compute", Site("", self.dtype, backend, site.module))
            if decision.value and site.dtype in FLOATS:
                kept[node] = decision.value
                counts[decision.origin] = counts.get(decision.origin, 0) + (not is_cast(node))
        applied = [
            Applied(
                rule.origin,
                rule.describe(),
                f"compute in {rule.settings['compute']}",
                counts.get(rule.origin, 0),
            )
            for rule in policy.rules
            if rule.role == "apply"
        ]
        return Rewritten(keep_ops(program, kept, self.original), tuple(applied))

    def _whole_modules(self, policy: Policy, backend: str | None) -> dict[str, str]:
        """The modules that a rule with no op or class keeps in another dtype."""
        stacks = (node.meta["nn_module_stack"].values() for node in self.cast().ops())
        names = {path for stack in stacks for path, _ in stack}
        wanted = {
            name: policy.setting("apply", "compute", Site("", self.dtype, backend, name)).value
            for name in names
        }
        return {name: dtype for name, dtype in wanted.items() if dtype not in (None, self.dtype)}


def _is_all(program: Program, dtype: str) -> bool:
    """Whether a cast to `dtype` would change nothing."""
    leaves = [node for node in program.nodes if node.op in ("placeholder", "get_attr")]
    return program.dtype == dtype and all(name == dtype for node in leaves for name in float_dtypes(node))
