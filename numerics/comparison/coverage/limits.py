"""A policy's `[coverage]` table, held against what was found."""

from collections.abc import Iterator, Sequence

from numerics._support.errors import counted
from numerics.comparison.coverage.records import Gap
from numerics.policy.lookup import Policy
from numerics.policy.ops import lineage


def violations(policy: Policy, segments: int, gaps: Sequence[Gap]) -> Iterator[str]:
    cap, forbidden = (policy.tables.get(f"coverage.{key}") for key in ("max_segments", "forbid_fallback"))
    if cap and segments > cap.value:
        yield f"{counted(segments, 'segment')}, and {cap.origin} allows {cap.value}"
    elif cap and gaps and not segments:
        yield f"nothing is compiled, which does not meet max_segments in {cap.origin}"
    if forbidden and forbidden.value:
        for gap in gaps:
            if forbidden.value is True:
                count = gap.count
            else:
                count = sum(s.count for s in gap.sources if _is_listed(forbidden.value, gap.op, s.written_as))
            if count:
                places = counted(count, "place")
                yield f"{gap.op} is not compiled in {places}, which {forbidden.origin} forbids"


def _is_listed(listed: Sequence[str], *ops: str | None) -> bool:
    """A policy may name an op as the model has it, or as it is lowered."""
    return any(name in listed for op in ops if op for name in lineage(op))
