"""The result of `coverage`."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Usage:
    """A place in the model that uses an unsupported op."""

    module: str
    file: str | None
    line: int | None
    written_as: str | None
    """The op of the captured graph, which lowering may have turned into another."""
    count: int


@dataclass(frozen=True)
class Gap:
    """One op that the backend does not compile."""

    op: str
    count: int
    reason: str
    segments_removed: int
    """By supporting this op alone. Negative where it would only add a segment between other such ops."""
    segments_left: int
    """With this op and all that rank above it supported."""
    decomposition: tuple[str, ...] | None
    """The ops that torch decomposes it into, if the backend takes them all."""
    modules: Mapping[str, int]
    sources: tuple[Usage, ...]


@dataclass(frozen=True)
class Coverage:
    """Where the backend gave no answer, the verdict is inconclusive and the figures are None."""

    case: str
    backend: str
    dtype: str
    policy: str
    seed: int
    verdict: str
    reason: str | None = None
    basis: str | None = None
    method: str | None = None
    falls_back: bool | None = None
    unsupported: Mapping[str, int] | None = None
    segments: int | None = None
    segments_after_decomposing: int | None = None
    compiled_ops: int | None = None
    total_ops: int | None = None
    ranking: tuple[Gap, ...] = ()
    lowered: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The ops that the backend's own decompositions already remove, each with what it becomes."""
    violations: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    backend_versions: Mapping[str, str] = field(default_factory=dict)
    module: str | None = None
    components: tuple["Coverage", ...] = ()
    """For a program, that of each of its graphs, with the component as `module`."""
