"""What `lint` gives back. Importing this does not import torch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

ERROR, WARNING, NOTE = "error", "warning", "note"
MODEL, LOWERING, DEVICE = "model", "lowering", "device"


@dataclass(frozen=True)
class Finding:
    """One place at which a graph breaks a rule."""

    rule: str
    op: str
    """As the graph spells it: `aten.mean.dim`, `onnx.ReduceMean` or `arith.extf`."""
    message: str
    severity: str = ERROR
    remedy: str = ""
    target: str = ""
    backend: str | None = None
    introduced_by: str | None = None
    """`model`, `lowering` or `device`. None where that is not known, as in a saved ONNX or MLIR graph."""
    source_op: str | None = None
    """The model's op that this one was lowered from, where the graph says."""
    dtype: str | None = None
    module: str | None = None
    node: str = ""
    file: str | None = None
    line: int | None = None
    fingerprint: str = ""
    """Unique within a report, and the same after edits that move the line or rename nodes."""
    reason: str | None = None
    """Why the policy suppresses it, if it does."""


@dataclass(frozen=True)
class Unchecked:
    """Something that the rules could not look into."""

    target: str
    backend: str | None
    op: str | None
    """None where a whole graph is missing."""
    reason: str
    count: int = 1


@dataclass(frozen=True)
class Linted:
    """One graph that was read."""

    target: str
    reader: str
    backend: str | None
    nodes: int


@dataclass(frozen=True)
class UnusedSuppression:
    """A suppression that matched no finding."""

    rule: str
    message: str
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class LintReport:
    """What `lint` found."""

    verdict: str
    """`fail` with an error among `findings`, else `inconclusive` if a graph or op was not understood."""
    policy: str
    findings: tuple[Finding, ...]
    """Worst first, without those that are suppressed or in the baseline."""
    suppressed: tuple[Finding, ...] = ()
    baselined: tuple[Finding, ...] = ()
    unused_suppressions: tuple[UnusedSuppression, ...] = ()
    unchecked: tuple[Unchecked, ...] = ()
    graphs: tuple[Linted, ...] = ()
    fixed: int = 0
    """How many entries of the baseline, for these targets, are no longer found."""
    seed: int | None = None
    notes: tuple[str, ...] = ()
    """What had to be assumed or left out."""

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    def __bool__(self) -> bool:
        return self.passed


@dataclass(frozen=True)
class LintRule:
    """A rule. Its check's docstring is its documentation."""

    name: str
    severity: str
    """Unless the policy sets another."""
    summary: str
    """One sentence."""
    description: str
    """Markdown: why it matters, what to do instead, and when it is safe to allow."""
    check: Callable[..., Iterator[Any]]
