"""An opened model, which gives its programs: as it is, narrowed, and with a policy's `apply` rules."""

import contextlib
import copy
import functools
import io
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from numerics._support.errors import counted, is_out_of_memory, summarize
from numerics._support.formats.floats import FLOATS
from numerics._support.formats.precision import AS_IS, Precision
from numerics._support.logs import Progress, is_verbose, quietly
from numerics._support.memory import require_memory
from numerics._support.tensors import named_leaves
from numerics.model.capture.autocast import OwnRegion, device_of, lowest
from numerics.model.capture.capture import CaptureError, capture
from numerics.model.capture.eager import EagerRun, run_eagerly
from numerics.model.capture.flat import Preparation
from numerics.model.capture.following import Outcomes, following, placed_outcomes
from numerics.model.capture.joint import with_backwards
from numerics.model.casts.kept_modules import keep_modules
from numerics.model.casts.kept_ops import is_cast, keep_ops
from numerics.model.program.nodes import NodeInfo, float_dtypes, is_op, site_of
from numerics.model.program.program import Program
from numerics.model.saved_graph import SavedGraph
from numerics.model.target import Target
from numerics.policy.lookup import Policy
from numerics.policy.rules import Origin, Rule, Site

_Kept = frozenset[tuple[str, str]]


@dataclass(frozen=True)
class Applied:
    """One `apply` rule, and how many ops it changed."""

    origin: Origin
    selects: str
    action: str
    ops: int

    def __str__(self) -> str:
        return f"{self.origin}: {self.action}, on {counted(self.ops, 'op')} ({self.selects})"


@dataclass(frozen=True)
class Rewritten:
    """A program after a policy's `apply` rules."""

    program: Program
    applied: tuple[Applied, ...] = ()
    changed: Mapping[fx.Node, str] = field(default_factory=dict)
    """The ops that the rules select, each with its dtype or `eager`."""
    nodes: Mapping[NodeInfo, str] = field(default_factory=dict)
    """The same for the nodes of an ONNX file, with those that only move values between kept ones."""


class Source:
    """The programs of one model, each captured once. `open_source` makes it."""

    is_saved_graph = False
    """Whether the model is a graph already. It then has no code to run and no state, and takes any call."""

    def __init__(
        self,
        target: Target,
        precision: Precision,
        seed: int,
        eager: EagerRun | None,
        rejection: str | None = None,
    ) -> None:
        self.target, self._precision, self.seed, self.eager = target.ordered(), precision, seed, eager
        self._captured, self.rejection = self.target, rejection
        """Why torch.export refused the model, whose programs are then traced from one run."""
        self.regions: list[OwnRegion] = []
        """The autocast regions in the model's own code."""
        self._rewritten: dict[tuple[int, str | None], tuple[Policy, Rewritten]] = {}
        self._outcomes: Outcomes = {}
        self._open(precision)

    def _open(self, precision: Precision) -> None:
        self.original = self._capture(AS_IS)
        """The model before any cast, and with autocast lifted."""
        self._cast = None if _is_all(self.original, precision.dtype) else precision.dtype
        self._programs: dict[tuple[Precision, _Kept], Program] = {(AS_IS, frozenset()): self.original}
        self.narrowed = self._keeping({}, None)
        """The model at the precision that was asked for."""
        self.dtype = self.narrowed.dtype

    def is_quantised_as_given(self, program: Program) -> bool:
        """Whether the program is a quantised graph that runs unchanged, and so can be audited."""
        return False

    def _capture(self, precision: Precision, prepare: Preparation | None = None) -> Program:
        share = self.eager is None or self.eager.only_reads
        regions = self.regions if precision == AS_IS and not prepare else None
        try:
            # torch.export prints the graph so far when it gives up.
            with contextlib.redirect_stderr(sys.stderr if is_verbose() else io.StringIO()):
                traced = bool(self.rejection)
                return capture(
                    self._captured, precision, self.seed, prepare, traced=traced, share=share, regions=regions
                )
        except CaptureError as error:
            if precision.autocast or precision.dtype:
                where = (
                    f"under {precision.autocast} autocast" if precision.autocast else f"in {precision.dtype}"
                )
                error.args = (f"{where}, {error}",)
            raise

    def precision_on(self, backend: str | None) -> Precision:
        """What is lowered for a backend of this name. A cast that would change nothing is left out."""
        device = device_of(backend) or self._precision.device
        autocast = self._captured.autocast or lowest(self.regions, device)
        return Precision(self._cast, autocast, device) if autocast else Precision(self._cast)

    @property
    def has_autocast(self) -> bool:
        """Whether backends may get different programs, as the lists of their devices differ."""
        return bool(self._captured.autocast or self.regions)

    def _keeping(self, modules: dict[str, str], backend: str | None) -> Program:
        """The narrowed model, but for `modules`, whose own code keeps the dtype given."""
        precision, stored = self.precision_on(backend), self._cast or self.original.dtype
        if (key := (precision, frozenset(modules.items()))) not in self._programs:
            precision = replace(precision, dtype=stored) if modules else precision
            prepare = functools.partial(keep_modules, kept=modules.get, precision=precision)
            keep = prepare if modules else None
            program = self._capture(precision, following(self._outcomes, keep) if self._outcomes else keep)
            for other in (self.narrowed, self.original) if len(self._programs) > 1 or modules else ():
                program.weights.share_with(other.weights)
            self._programs[key] = program
        return self._programs[key]

    def with_open_sizes(self, varying: tuple[tuple[int, ...], ...]) -> "Source":
        """The model exported again, with these dimensions of its inputs left open."""
        return Source(replace(self.target, varying=varying), self._precision, self.seed, self.eager)

    def following(self, outcomes: Sequence[Tensor]) -> "Source":
        """The same with the sizes that these outcomes of its sizing decisions give."""
        if self.narrowed is self.original or not (self.rejection or self.original.draws):
            return self  # An export holds no size that follows from data.
        other = copy.copy(self)
        other._outcomes, other._rewritten = placed_outcomes(self.original, outcomes), {}
        other._programs = {(AS_IS, frozenset()): self.original}
        other.narrowed = other._keeping({}, None)
        return other

    def at(self, target: Target, eager: EagerRun | None) -> "Source":
        """The same programs for another call, for which they may or may not hold."""
        other = copy.copy(self)
        other.target, other.eager = target.ordered(), eager
        return other

    def modules(self) -> set[str]:
        """The path of each module that runs an op. Either program may have ops where the other has none."""
        nodes = (*self.narrowed.ops(), *self.original.ops())
        return {"", *(path for node in nodes for path, _ in node.meta["nn_module_stack"].values())}

    def prepared(self, policy: Policy, backend: str | None) -> Rewritten:
        """`rewritten`, made once for each policy."""
        if (id(policy), backend) not in self._rewritten:
            self._rewritten[id(policy), backend] = policy, self.rewritten(policy, backend)
        return self._rewritten[id(policy), backend][1]

    def rewritten(self, policy: Policy, backend: str | None) -> Rewritten:
        if not policy.has("apply"):
            return Rewritten(self._keeping({}, backend))
        dtype = self._keeping({}, backend).dtype
        program = self._keeping(self._whole_modules(policy, backend, dtype), backend)
        kept: dict[fx.Node, str] = {}
        eager: set[fx.Node] = set()
        counts: Counter[Origin | None] = Counter()
        for node in filter(is_op, program.nodes):
            site = site_of(node, backend)
            decision = policy.setting("apply", "compute", site)
            if decision.value is None and site.dtype != dtype:  # A kept module is already wide here.
                decision = policy.setting("apply", "compute", Site("", dtype, backend, site.module))
            if decision.value and site.dtype in FLOATS:
                kept[node] = decision.value
                counts[decision.origin] += not is_cast(node)
            if (decision := policy.setting("apply", "eager", site)).value:
                eager.add(node)
                counts[decision.origin] += 1
        kept = with_backwards(program, kept)
        changed = {node: kept.get(node, "eager") for node in program.nodes if node in kept or node in eager}
        if eager:
            marked = program.with_eager(eager)
            kept = {
                new: kept[old] for old, new in zip(program.nodes, marked.nodes, strict=True) if old in kept
            }
            program = marked
        return Rewritten(keep_ops(program, kept, self.original), applied_rules(policy, counts), changed)

    def _whole_modules(self, policy: Policy, backend: str | None, own: str) -> dict[str, str]:
        """The modules that a rule with no op or class keeps in another dtype."""
        wanted = {
            name: policy.setting("apply", "compute", Site("", own, backend, name)).value
            for name in self.modules()
        }
        return {name: dtype for name, dtype in wanted.items() if dtype not in (None, own)}


def open_source(
    target: Target,
    precision: Precision,
    seed: int,
    progress: Progress = quietly,
    *,
    eager: EagerRun | None = None,
    run: bool = True,
    may_trace: bool = True,
) -> Source:
    """Run the model, and export it or else trace it. Raises `CaptureError` where it has no graph.

    Without `run`, it is run only to tell wrong inputs from a refusal of the exporter's. `eager` is a run
    that has been made already.
    """
    if isinstance(target.model, SavedGraph):
        progress("reading the graph")
        return target.model.source(target, precision, seed)
    require_memory(_bytes_to_copy(target, precision))
    target = replace(target, autocast=precision.autocast) if precision.autocast else target
    progress("running the model")
    eager = eager or (run_eagerly(target, seed) if run else None)
    progress("capturing the graph")
    try:
        return Source(target, precision, seed, eager)
    except CaptureError as error:
        eager = eager or run_eagerly(target, seed)
        if not may_trace or is_out_of_memory(error) or isinstance(target.model, ExportedProgram):
            raise
        rejection = summarize(error.__cause__ or error, 160)
    return Source(target, precision, seed, eager, rejection)


def _bytes_to_copy(target: Target, precision: Precision) -> int:
    """The least that is needed: a copy of the inputs, and a cast of them to half the size."""
    leaves = (leaf for _, leaf in named_leaves(target.sample))
    inputs = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor) and leaf.layout == torch.strided)
    return inputs + (inputs // 2 if precision.dtype else 0)


def applied_rules(policy: Policy, counts: Counter[Origin | None]) -> tuple[Applied, ...]:
    rules = (rule for rule in policy.rules if rule.role == "apply")
    return tuple(Applied(rule.origin, rule.describe(), _action(rule), counts[rule.origin]) for rule in rules)


def _action(rule: Rule) -> str:
    compute = rule.settings.get("compute")
    return f"compute in {compute}" if compute else "run in eager" if rule.settings["eager"] else "compile"


def _is_all(program: Program, dtype: str | None) -> bool:
    """Whether a cast to `dtype` would change nothing."""
    leaves = [node for node in program.nodes if node.op in ("placeholder", "get_attr")]
    return program.dtype == dtype and all(name == dtype for node in leaves for name in float_dtypes(node))
