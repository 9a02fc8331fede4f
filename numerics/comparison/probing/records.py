"""What a probe found."""

from dataclasses import dataclass

UNKNOWN = "unknown"


@dataclass(frozen=True)
class Reading:
    """The format and the order in which a sum was found to be kept."""

    accumulate: str = UNKNOWN
    order: str = UNKNOWN
    indistinguishable: tuple[str, ...] = ()
    """Formats that these inputs cannot tell from `accumulate`."""
    block: int | None = None
    tf32: str | None = None
    """How a product's float32 factors are cut to TF32, where they are."""
    divide: str | None = None
    note: str | None = None


@dataclass(frozen=True)
class Probe(Reading):
    """The reading of one op in one dtype, beside what the policy requires."""

    op: str = ""
    dtype: str = ""
    terms: int = 0
    """The length of the sums. A backend may choose another kernel for another shape."""
    required: str | None = None
    verdict: str | None = None
    """Against the policy, where one was given."""


@dataclass(frozen=True)
class Probing:
    """What `probe` found on one backend."""

    backend: str
    basis: str
    policy: str | None
    verdict: str
    probes: tuple[Probe, ...]
