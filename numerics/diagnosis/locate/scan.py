"""One pass along the graph, separating the error that each op makes, inherits and amplifies."""

import contextlib
import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.errors import OpError
from numerics._support.formats.rounding import roundoff
from numerics._support.tensors import is_inexact, results_of
from numerics._support.torch_internals import OpOverload
from numerics.comparison.reference import Reference
from numerics.diagnosis.deploy.costs import multiplications
from numerics.diagnosis.locate import boundaries, hazards
from numerics.diagnosis.locate.causes import compiled_alone, explain, skipped_producer
from numerics.diagnosis.locate.shadow import Shadow
from numerics.diagnosis.locate.suspects import Suspect, computes
from numerics.diagnosis.records import Step
from numerics.model.program.nodes import float_dtypes, info, is_op, op_of, site_of
from numerics.model.program.observations import Observation
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.policy.lookup import Policy
from numerics.policy.ops import PRODUCTS, SUMMING, op_class
from numerics.reference.exact_op import ExactOp
from numerics.reference.judge.elements import Excess, excess
from numerics.reference.judge.measure import measure
from numerics.reference.judge.ops import check_op, has_defined_values, hides_overflow
from numerics.reference.spreads.spread import rms, size_of
from numerics.runners.runner import Runner
from numerics.runners.sessions.observations import observe

_CLEAN = 16
"""An input within this many roundoffs of float64 carries rounding error, and no fault."""
_COMPILES_PER_OP = 3


@dataclass
class Scan:
    """What one pass along the graph found."""

    suspects: list[Suspect] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    too_large: set[fx.Node] = field(default_factory=set)
    """Nodes whose true values the run's dtype cannot hold."""
    multiplications: dict[fx.Node, int] = field(default_factory=dict)
    """Those of each matrix product, convolution and attention."""
    outputs: tuple[Any, ...] | None = None
    """The program's outputs while every value was exposed."""


class Scanner:
    """Follows a program op by op, beside its float64 values, and notes the suspects."""

    def __init__(self, program: Program, reference: Reference, policy: Policy) -> None:
        self._program, self._policy = program, policy
        self._shadow = Shadow(program, reference)
        self._least = max(
            policy.tables[f"gate.{program.dtype}.relative_l2"].value / 8, 4 * roundoff(program.dtype)
        )
        self._recent: dict[fx.Node, Observation] = {}
        self._right_alone: dict[str, list[bool]] = {}
        self._errors: dict[fx.Node, float] = {}
        self._narrowed: set[fx.Node] = set()
        self.scan = Scan(list(hazards.damaged_leaves(self._shadow.leaves)))
        self.scan.too_large.update(
            node for node, value in self._shadow.leaves.items() if self._is_too_large(node, value)
        )

    def without_backend(self) -> Scan:
        """Only the hazards of the dtype, which no backend is needed to find."""
        for node in filter(is_op, self._program.nodes):
            self._step(node, None, None)
        return self._finished()

    def on(self, runner: Runner, sample: Sample, budget: int) -> Scan:
        total = sum(map(is_op, self._program.nodes))
        observations = observe(self._program, sample, runner, budget, finished=self._keep_outputs)
        for index, seen in enumerate(observations):
            runner.progress(f"{runner.backend.name}: op {index + 1} of {total}")
            self._step(seen.node, seen, runner)
            if runner.backend.facts.fuses:  # Keep what each op read, until its own readers have been checked.
                self._recent = {
                    n: observation for n, observation in self._recent.items() if max(n.users) > seen.node
                }
                self._recent.update({seen.node: seen} if seen.node.users else {})
        return self._finished()

    def _keep_outputs(self, outputs: tuple[Any, ...]) -> None:
        self.scan.outputs = outputs

    def _finished(self) -> Scan:
        """One suspect for each op. A wrong result says more than a hazard does."""
        merged: dict[fx.Node, Suspect] = {}
        suspects = boundaries.at_edges(self.scan.suspects, self._narrowed)
        for suspect in sorted(suspects, key=lambda other: not other.wrong):
            first = merged.setdefault(suspect.node, suspect)
            if not first.wrong:
                merged[suspect.node] = replace(
                    first, others=tuple(dict.fromkeys((*first.others, *suspect.others)))
                )
        self.scan.suspects = sorted(merged.values(), key=lambda other: other.node)
        return self.scan

    def _is_too_large(self, node: fx.Node, value: Any) -> bool:
        first, dtypes = hazards.first_float(value), {self._program.dtype, *float_dtypes(node)[:1]}
        return first is not None and any(
            hazards.overflowing(first, getattr(torch, name)) is not None for name in dtypes
        )

    def _step(self, node: fx.Node, seen: Observation | None, runner: Runner | None) -> None:
        value = self._shadow.advance(node)
        if not isinstance(node.target, OpOverload) or not has_defined_values(node):
            return
        if op_class(op_of(node)) in PRODUCTS:
            self.scan.multiplications[node] = multiplications(node, self._shadow.values)
        exact_op = None
        if seen and runner:
            self._narrowed.update([node] if any(map(boundaries.held_in, seen.results)) else [])
            # Sums that the policy allows are suspects all the same, once an output has failed.
            tolerance = self._policy.presumed_at(site_of(node, runner.backend.name)).with_wide_sums()
            exact_op = ExactOp(node, seen.args, seen.kwargs, tolerance)
            try:
                self._check(seen, exact_op, runner)
            except OpError:  # An earlier suspect gave it a wrong index or shape.
                exact_op = None
        index = next((i for i, result in enumerate(seen.results) if result is not None), 0) if seen else 0
        exact = results_of(value)[index]
        if self._is_too_large(node, value):
            self.scan.too_large.add(node)
        if isinstance(exact, Tensor) and exact.numel():
            with contextlib.suppress(OpError):
                self._hazards(node, exact, index, seen, exact_op)
            if seen:
                self._record(seen, index, exact, exact_op)

    def _check(self, seen: Observation, exact_op: ExactOp, runner: Runner) -> None:
        if exact_op.only_moved_to(seen.results):
            return
        pairs = [
            (a, e)
            for a, e in zip(seen.results, exact_op.results, strict=False)
            if a is not None and isinstance(e, Tensor)
        ]
        if (
            not pairs
            or seen.inferred
            or (exact_op.tolerance.op_class in PRODUCTS and all(_is_plainly_right(*pair) for pair in pairs))
        ):
            return
        fused = runner.backend.facts.fuses
        found = self._fault(seen, exact_op, fused)
        if found is None or (fused and isinstance(found, Excess) and hides_overflow(seen)):
            return
        actual, exact = max(pairs, key=lambda pair: _error(*pair))
        if isinstance(found, Excess) and (narrowed := boundaries.narrowing(seen, exact_op, actual, exact)):
            self.scan.suspects.append(narrowed)
            return
        suspect = explain(seen, actual, exact, found)
        if fused and suspect.cause != "graph_rewrite":
            suspect = self._as_rewrite(suspect, seen, exact_op, runner) or suspect
        self.scan.suspects.append(suspect)

    def _fault(self, seen: Observation, exact_op: ExactOp, fused: bool) -> Excess | str | None:
        found = check_op(seen, exact_op, fused, reading=self._program.dtype)
        if isinstance(found, str) or found.over:
            return found
        return self._normwise(seen, exact_op) if exact_op.tolerance.op_class in SUMMING else None

    def _normwise(self, seen: Observation, exact_op: ExactOp) -> Excess | None:
        """A long sum can stay inside its bound at each element, and still err far more than sound ones do."""
        actual, exact, tolerance = seen.results[0], exact_op.results[0], exact_op.tolerance
        if not is_inexact(actual) or tolerance.kind != "derived" or tolerance.tf32:
            return None
        typical = exact_op.deviation(0, actual.dtype) + roundoff(actual.dtype) * size_of(exact)
        allowed = self._policy.tables["conformance.factor"].value * typical + seen.slack_of(0)
        return (
            excess(actual, exact, allowed, may_overflow=True) if rms(actual - exact) > rms(allowed) else None
        )

    def _as_rewrite(
        self, suspect: Suspect, seen: Observation, exact_op: ExactOp, runner: Runner
    ) -> Suspect | None:
        if skipped := skipped_producer(seen, exact_op, self._recent):
            return replace(skipped, size=suspect.size)
        answers = self._right_alone.setdefault(op_of(seen.node), [])
        if len(answers) < _COMPILES_PER_OP:  # After a few of its kind, an op is taken to be like the last.
            alone = compiled_alone(seen, self._program, runner)
            answers.append(alone is not None and self._fault(alone, exact_op, fused=False) is None)
        if not answers[-1]:
            return None
        evidence = f"it is right when compiled alone; here {suspect.evidence}"
        return replace(suspect, cause="graph_rewrite", evidence=evidence)

    def _hazards(
        self, node: fx.Node, exact: Tensor, index: int, seen: Observation | None, exact_op: ExactOp | None
    ) -> None:
        sources = [
            source for source in node.all_input_nodes if float_dtypes(source) and not info(source).several
        ]
        if suspect := hazards.overflow(node, exact):
            inherited = (
                hazards.overflowing(self._shadow.values[source], info(source).dtypes[0]) for source in sources
            )
            if all(lost is None for lost in inherited):
                self.scan.suspects.append(suspect)
        if suspect := hazards.round_trip(node, exact):
            self.scan.suspects.append(suspect)
        if not (computes(node) or (sources and not float_dtypes(node))) or not sources:
            return
        wide = {source: self._shadow.values[source] for source in sources}
        clean = all(
            self._errors.get(source, 0) <= _CLEAN * roundoff(info(source).dtypes[0])
            for source in node.all_input_nodes
        )
        if seen and exact_op and clean and not self.scan.too_large.intersection(sources):
            stored, shaken = seen.inputs(), exact_op.results[index]
        else:  # A fault upstream would hide what this op does to mere rounding, so round the true inputs.
            stored = {other: hazards.as_stored(value, info(other).dtypes[0]) for other, value in wide.items()}
            args, kwargs = fx.node.map_arg(
                (node.args, node.kwargs), lambda n: stored.get(n, self._shadow.values[n])
            )
            shaken = ExactOp(node, args, kwargs, self._policy.tolerance_at(site_of(node))).results[index]
        inputs = {
            source: (wide[source], stored[source]) for source in sources if wide[source].is_floating_point()
        }
        if suspect := hazards.amplification(node, exact, shaken, inputs, self._least):
            self.scan.suspects.append(suspect)

    def _record(self, seen: Observation, index: int, exact: Tensor, exact_op: ExactOp | None) -> None:
        node, actual = seen.node, seen.results[index]
        error = _error(actual, exact)
        self._errors.update(dict.fromkeys([node, *(node.users if info(node).several else ())], error))
        if (computes(node) and float_dtypes(node)) or (
            self.scan.suspects and self.scan.suspects[-1].node is node
        ):
            sizes = size_of(exact)
            smallest = float(sizes.masked_fill(sizes == 0, math.inf).min())
            local = _error(actual, exact_op.results[index]) if exact_op else math.nan
            site = site_of(node)
            step = Step(
                node.name, site.op, info(node).module, site.dtype, error, local, float(sizes.max()), smallest
            )
            self.scan.steps.append(step)


def _error(actual: Any, exact: Tensor) -> float:
    is_alike = isinstance(actual, Tensor) and actual.shape == exact.shape
    return measure(actual, exact).relative_l2 if is_alike else math.inf


def _is_plainly_right(actual: Tensor, exact: Tensor) -> bool:
    """Spares working out a product's bound, which costs a second product."""
    if actual.shape != exact.shape or not actual.is_floating_point() or not exact.numel():
        return False
    found = measure(actual, exact)
    unit = max(roundoff(actual.dtype), 8 * 2.0**-24 * (actual.dtype.itemsize == 4))
    return found.relative_l2 <= unit and found.max_abs_error <= 2 * unit * float(size_of(exact).max())
