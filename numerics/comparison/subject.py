"""The model under test, with its truth and baselines."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, fx

from numerics._errors import summarize
from numerics._formats import is_wider
from numerics.backends.execution import Progress
from numerics.comparison.measuring import measure
from numerics.policy.lookup import Policy
from numerics.program.capture import Call, CaptureError, run_eagerly
from numerics.program.graph import Program, float_dtypes, info, op_of, site_of
from numerics.program.randomness import random_ops
from numerics.program.running import Runner
from numerics.program.state import seeded
from numerics.reference.expectation import Sound, Truths
from numerics.rewriting.rules import Applied, Captures

_FAITHFUL = 1e-5


class NoReferenceError(Exception):
    """There is nothing to hold a backend against."""

    def __init__(self, stage: str, reason: str) -> None:
        super().__init__(reason)
        self.stage = stage


@dataclass(frozen=True)
class Prepared:
    """What one backend runs, and what sound arithmetic makes of it."""

    program: Program
    sound: Sound
    applied: tuple[Applied, ...]
    changed: Mapping[fx.Node, str]


class Subject:
    def __init__(
        self, call: Call, dtype: str | None, seed: int, progress: Progress, captures: Captures | None = None
    ) -> None:
        self.seed, self.progress = seed, progress
        progress("running the model")
        with seeded(seed):
            eager = run_eagerly(call)
        progress("capturing the graph")
        try:
            self.captures = captures or Captures(call, dtype, seed)
        except CaptureError as error:
            raise NoReferenceError("capture", str(error)) from error
        self.dtype = self.captures.dtype
        original = self.captures.original
        if drawn := random_ops(original):
            raise NoReferenceError(
                "capture",
                f"the graph draws random numbers ({', '.join(drawn)}), so no two runs agree. "
                "Call model.eval(), or pass the noise in as an input",
            )
        progress("computing the float64 truth")
        try:
            self.truths = Truths.of(original)
            self._check_capture(eager)
        except (RuntimeError, IndexError, TypeError, ValueError, AssertionError) as error:
            raise NoReferenceError("reference", f"the float64 truth failed: {summarize(error)}") from error
        self._prepared: dict[tuple[int, str | None], Prepared] = {}

    def _check_capture(self, eager: dict[str, Tensor]) -> None:
        """The truth is that of the graph, so the graph must be that of the model."""
        original = self.captures.original

        def differing(values: dict[str, Tensor], limit: float) -> list[str]:
            return [
                name
                for name, value in eager.items()
                if name not in values
                or values[name].shape != value.shape
                or not measure(values[name], value).relative_l2 <= limit
            ]

        if differing({name: each.value for name, each in self.truths.outputs.items()}, _FAITHFUL):
            # Eager may take a fused path that the graph spells out, so they need not be equal.
            limit = max(100 * _FAITHFUL, 8 * torch.finfo(getattr(torch, original.dtype)).eps)
            if names := differing(
                dict(zip(original.output_names, Runner().run(original), strict=True)), limit
            ):
                raise NoReferenceError(
                    "capture",
                    f"the exported graph does not give the model's own {names[0]}. "
                    "Look for code that behaves differently while it is traced",
                )

    def prepared(self, policy: Policy, backend: str) -> Prepared:
        selective = any("backend" in rule.selectors and rule.role != "model" for rule in policy.rules)
        key = id(policy), backend if selective else None
        if key not in self._prepared:
            self._prepared[key] = self._prepare(policy, key[1])
        return self._prepared[key]

    def _prepare(self, policy: Policy, backend: str | None) -> Prepared:
        self.progress(f"capturing the graph in {self.dtype}")
        try:
            rewritten = self.captures.rewritten(policy, backend)
        except CaptureError as error:
            raise NoReferenceError("capture", f"in {self.dtype}, {error}") from error
        program = rewritten.program
        if set(program.output_names) != set(self.truths.outputs):
            raise NoReferenceError(
                "capture", f"the model has other outputs in {self.dtype} than before the cast"
            )
        sound = Sound(program, policy, backend, self.seed)
        return Prepared(program, sound, rewritten.applied, rewritten.changed)

    def unclassified(self, policy: Policy) -> tuple[str, ...]:
        ops = {op_of(node) for node in self.captures.original.ops()}
        return tuple(
            sorted(op for op in ops if policy.class_of(op) is None and not op.startswith("higher_order."))
        )

    def upcasts(self, policy: Policy) -> list[str]:
        """Each place at which the graph widens data further than the policy allows."""
        found = []
        for node in (node for each in self._prepared.values() for node in each.program.ops()):
            results = float_dtypes(node)
            for source in {name for each in node.all_input_nodes for name in float_dtypes(each)} - {*results}:
                limit = policy.setting("require", "widest", replace(site_of(node), dtype=source))
                if limit.value and results and is_wider(results[0], limit.value):
                    where = f"{op_of(node)} in {info(node).module or 'the model'}"
                    found.append(f"{where} widens {source} to {results[0]}, which {limit.origin} forbids.")
        return list(dict.fromkeys(found))
