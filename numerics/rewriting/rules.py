"""Capturing a model as a policy's `apply` rules want it."""

import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, fx

from numerics._formats import FLOATS
from numerics.policy.lookup import Policy
from numerics.policy.rules import Origin, Rule, Site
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
    changed: Mapping[fx.Node, str] = field(default_factory=dict)
    """The ops that the rules select, each with its dtype or `eager`."""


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
            program = (
                capture(self.call, self.dtype, prepare, self._seed)
                if self._cast or prepare
                else self.original
            )
            self._made[key] = _sharing(program, [self.original, self.cast()]) if prepare else program
        return self._made[key]

    def rewritten(self, policy: Policy, backend: str | None) -> Rewritten:
        if not policy.has("apply"):
            return Rewritten(self.cast())
        program = self.cast(self._whole_modules(policy, backend))
        kept: dict[fx.Node, str] = {}
        eager: set[fx.Node] = set()
        counts: Counter[Origin | None] = Counter()
        for node in filter(is_op, program.nodes):
            site = site_of(node, backend)
            decision = policy.setting("apply", "compute", site)
            if decision.value is None and site.dtype != self.dtype:  # A kept module is already wide here.
                decision = policy.setting("apply", "compute", Site("", self.dtype, backend, site.module))
            if decision.value and site.dtype in FLOATS:
                kept[node] = decision.value
                counts[decision.origin] += not is_cast(node)
            if (decision := policy.setting("apply", "eager", site)).value:
                eager.add(node)
                counts[decision.origin] += 1
        applied = [
            Applied(rule.origin, rule.describe(), _action(rule), counts[rule.origin])
            for rule in policy.rules
            if rule.role == "apply"
        ]
        changed = {node: kept.get(node, "eager") for node in program.nodes if node in kept or node in eager}
        if eager:
            marked = program.with_eager(eager)
            kept = {
                new: kept[old] for old, new in zip(program.nodes, marked.nodes, strict=True) if old in kept
            }
            program = marked
        return Rewritten(keep_ops(program, kept, self.original), tuple(applied), changed)

    def _whole_modules(self, policy: Policy, backend: str | None) -> dict[str, str]:
        """The modules that a rule with no op or class keeps in another dtype."""
        # Either capture may have ops in a module where the other has none.
        nodes = (*self.cast().ops(), *self.original.ops())
        stacks = (node.meta["nn_module_stack"].values() for node in nodes)
        names = {"", *(path for stack in stacks for path, _ in stack)}
        wanted = {
            name: policy.setting("apply", "compute", Site("", self.dtype, backend, name)).value
            for name in names
        }
        return {name: dtype for name, dtype in wanted.items() if dtype not in (None, self.dtype)}


def _sharing(program: Program, others: list[Program]) -> Program:
    """`program` with the weights that other captures already hold, in place of its own copies."""

    def shared(name: str, own: object) -> object:
        for held in (other.attributes.get(name) for other in others):
            if (
                isinstance(own, Tensor)
                and isinstance(held, Tensor)
                and held.dtype == own.dtype
                and torch.equal(held, own)
            ):
                return held
        return own

    return replace(program, attributes={name: shared(name, own) for name, own in program.attributes.items()})


def _action(rule: Rule) -> str:
    compute = rule.settings.get("compute")
    return f"compute in {compute}" if compute else "run in eager" if rule.settings["eager"] else "compile"


def _is_all(program: Program, dtype: str) -> bool:
    """Whether a cast to `dtype` would change nothing."""
    leaves = [node for node in program.nodes if node.op in ("placeholder", "get_attr")]
    return program.dtype == dtype and all(name == dtype for node in leaves for name in float_dtypes(node))
