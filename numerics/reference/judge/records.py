"""The frozen records of a comparison. The terminal, JSON and pytest all show these."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

PASS, FAIL, INCONCLUSIVE = "pass", "fail", "inconclusive"
EXPORT, RUNTIME, PRECISION = "export", "runtime", "precision"
BETWEEN = "(between)"
"""The `module` of the result for a program's arithmetic between components, if that makes a NaN."""


def worst_verdict(verdicts: Iterable[str]) -> str:
    """A failure outranks inconclusive, and nothing checked is not a pass."""
    found = set(verdicts)
    return FAIL if FAIL in found else PASS if found == {PASS} else INCONCLUSIVE


@dataclass(frozen=True)
class Element:
    """One element of an output, beside its truth."""

    index: tuple[int, ...]
    actual: float
    expected: float

    def __str__(self) -> str:
        return f"{list(self.index)}: got {self.actual:.9g}, expected {self.expected:.9g}"


@dataclass(frozen=True)
class Measurement:
    """The distance between two tensors.

    Where their NaN and inf patterns differ, `cosine` is NaN and the three errors are infinite.
    """

    cosine: float
    relative_l2: float
    max_abs_error: float
    max_ulp: float
    """In steps of the actual tensor's dtype, at the size of the expected value."""
    worst: Element | None
    """The first element whose NaN or inf differs, or else the one with the largest error."""
    elements: int
    nonfinite_mismatches: int
    finite_relative_l2: float
    """`relative_l2` over the elements that are finite on both sides."""


@dataclass(frozen=True)
class Unchecked:
    """Something that a call claims to do, and that no comparison has checked."""

    item: str
    """Its name, as `--waive` takes it."""
    reason: str
    waived: bool = False


@dataclass(frozen=True)
class OutputResult:
    """The verdict on one output, one write or one gradient."""

    name: str
    verdict: str
    reason: str | None = None
    measurement: Measurement | None = None
    conformant: bool | None = None
    adequate: bool | None = None
    tolerance_used: float = float("inf")
    """The largest share of any limit; above 1 fails."""
    baseline_relative_l2: float | None = None
    resolution: float | None = None
    """The smallest relative L2 error that would have failed, wherever it lay."""
    blame: str | None = None
    """Where it fails: `export`, `runtime` or `precision`."""
    faithful: bool | None = None
    """Whether the candidate's own graph is the model's function. None if it shows no graph."""

    @property
    def is_empty(self) -> bool:
        return self.measurement is not None and not self.measurement.elements


@dataclass(frozen=True)
class OpResult:
    """One op, judged on the backend's own inputs to it."""

    node: str
    op: str
    op_class: str | None
    dtype: str
    module: str
    file: str | None
    line: int | None
    verdict: str
    tolerance: str
    tolerance_used: float = float("nan")
    reason: str | None = None


@dataclass(frozen=True)
class SampleResult:
    """One call."""

    verdict: str
    relative_l2: float
    name: str
    shapes: tuple[tuple[int, ...], ...] = ()
    seconds: Mapping[str, float] = field(default_factory=dict)
    """`first_call` and `steady`, where a command reported them."""


@dataclass(frozen=True)
class Found:
    """The smallest explored call that shows one fault."""

    inputs: str
    """In words, with their shapes."""
    reason: str
    file: str | None = None


@dataclass(frozen=True)
class StepResult:
    """One step of decoding, fed the truth's tokens."""

    relative_l2: float
    token: int
    expected_token: int
    verdict: str


@dataclass(frozen=True)
class Result:
    """One case on one backend. Its verdict is the worst sample's, and each figure its worst output's."""

    case: str
    backend: str
    dtype: str
    ran_dtype: str | None
    verdict: str
    stage: str
    """Where the run ended: capture, reference, load, compile, run or compare."""
    basis: str
    cosine: float = float("nan")
    relative_l2: float = float("nan")
    max_abs_error: float = float("nan")
    max_ulp: float = float("nan")
    tolerance_used: float = float("nan")
    reason: str | None = None
    outputs: tuple[OutputResult, ...] = ()
    ops: tuple[OpResult, ...] = ()
    applied: tuple[str, ...] = ()
    """The `apply` rules that rewrote the program."""
    details: Mapping[str, Any] = field(default_factory=dict)
    versions: Mapping[str, str] = field(default_factory=dict)
    seconds: Mapping[str, float] = field(default_factory=dict, compare=False)
    resolution: float | None = None
    """The largest over the outputs: a smaller fault may have passed, as may one behind a close decision."""
    candidate: str | None = None
    samples: tuple[SampleResult, ...] = ()
    made_up: tuple[SampleResult, ...] = ()
    """Further calls of our own, which are held to conformance only."""
    pattern: str | None = None
    """What the failing samples have in common."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    """What the metrics found, and other facts that leave the verdict true."""
    blame: str | None = None
    """For a failure: `export`, `runtime` or `precision`."""
    unchecked: tuple[Unchecked, ...] = ()
    explored: int = 0
    """How many calls were explored, with those `skipped` since the model or the build refused them."""
    skipped: int = 0
    found: tuple[Found, ...] = ()
    margin: float | None = None
    """How many times larger the floating inputs can be, where exploration met a limit."""
    module: str | None = None
    """The component, for a program or a pipeline."""
    decoding: tuple[StepResult, ...] = ()

    @property
    def severity(self) -> tuple[int, float]:
        """A key by which worse results sort later."""
        rank = (PASS, INCONCLUSIVE, FAIL).index(self.verdict)
        return rank, math.inf if math.isnan(self.relative_l2) else self.relative_l2

    @property
    def label(self) -> str:
        is_file = self.candidate and not self.backend.startswith(self.candidate)
        return f"{self.candidate} on {self.backend}" if is_file else self.backend


@dataclass(frozen=True)
class Pair:
    """Two backends against each other, on the output where they differ most."""

    first: str
    second: str
    output: str
    cosine: float
    relative_l2: float
    max_abs_error: float


@dataclass(frozen=True)
class Comparison:
    """What `compare` found."""

    case: str
    policy: str
    seed: int
    verdict: str
    results: tuple[Result, ...]
    pairs: tuple[Pair, ...] = ()
    unclassified: tuple[str, ...] = ()
    """Ops that have no class, and so no derived tolerance."""
    warnings: tuple[str, ...] = ()
    interrupted: bool = False
    """Whether it was stopped, and holds only what had been checked. Its verdict is then no pass."""

    def __bool__(self) -> bool:
        """So that `assert compare(...)` holds only for a pass."""
        return self.verdict == PASS
