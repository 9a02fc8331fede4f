"""What `verify_pass` and `lint --fix` give back."""

from dataclasses import dataclass

from numerics.linting.records import Finding
from numerics.reference.judge.records import PASS, OutputResult


@dataclass(frozen=True)
class Verification:
    """What `verify_pass` found."""

    verdict: str
    stage: str
    """Where the check ended: capture, reference, pass, run, compare or lint."""
    reason: str | None = None
    changed: bool = False
    """Whether the pass changed the graph. If not, the example does not exercise it."""
    outputs: tuple[OutputResult, ...] = ()
    """Each output, on each set of input sizes."""
    findings: tuple[Finding, ...] = ()
    """The lint findings that the pass brought in."""
    policy: str = ""
    seed: int = 0

    def __bool__(self) -> bool:
        """So that `assert verify_pass(...)` holds only for a pass."""
        return self.verdict == PASS


@dataclass(frozen=True)
class Edit:
    """One rewrite that a pass proposed."""

    by: str
    """The name of the pass."""
    op: str
    change: str
    module: str
    file: str | None
    line: int | None
    reason: str | None = None
    """Why it was rejected, if it was."""


@dataclass(frozen=True)
class Fixed:
    """What `lint --fix` wrote."""

    path: str
    kept: tuple[Edit, ...]
    rejected: tuple[Edit, ...]
    remaining: tuple[Finding, ...]
    """What the linter still finds in the saved program, before any lowering."""
    notes: tuple[str, ...] = ()
    """Outputs that fail with the rewrites and without, so that only the single rewrites were checked."""
