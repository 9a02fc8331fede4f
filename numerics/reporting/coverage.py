"""Op coverage on the terminal."""

from rich.text import Text

from numerics.comparison.coverage.records import Coverage, Gap
from numerics.policy.ops import op_class
from numerics.reporting.text import field, left_out, safe, source, table, verdict

_SHOWN, _REASON = 4, 400


def coverage_lines(coverage: Coverage) -> list[Text]:
    if coverage.components:
        return [line for part in coverage.components for line in (Text(), *coverage_lines(part))][1:]
    title = f"{coverage.case}  {coverage.module}" if coverage.module else coverage.case
    lines = [safe(title, "bold") + safe(f"  {coverage.backend}, {coverage.dtype}")]
    if coverage.segments is None:
        return [*lines, verdict(coverage.verdict) + safe(f" {coverage.reason}")]
    lines += [
        field("basis", f"{coverage.basis}: {coverage.method}"),
        field("ops", f"{coverage.compiled_ops:,} of {coverage.total_ops:,} supported"),
        field("segments", _segments(coverage)),
        *(field("note", note) for note in coverage.notes),
    ]
    if coverage.ranking:
        header = ["unsupported op", "count", "segments removed", "then left", "decomposes"]
        rows = [
            [gap.op, gap.count, gap.segments_removed, gap.segments_left, _yes(gap.decomposition is not None)]
            for gap in coverage.ranking
        ]
        lines += [Text(), *table(header, rows)]
    for gap in coverage.ranking:
        lines += [Text(), *_gap_lines(gap)]
    if coverage.violations:
        lines += [
            Text(),
            *(verdict(coverage.verdict) + safe(f" {violation}") for violation in coverage.violations),
        ]
    return lines


def _yes(holds: bool) -> str:
    return "yes" if holds else "no"


def _segments(coverage: Coverage) -> str:
    text = str(coverage.segments)
    if coverage.segments_after_decomposing != coverage.segments:
        text += f", or {coverage.segments_after_decomposing} after decomposing"
    if coverage.ranking and not coverage.falls_back:
        text += f", if the graph is split at these ops. {coverage.backend} itself has no fallback"
    return text


def _gap_lines(gap: Gap) -> list[Text]:
    lines = [
        safe(gap.op, "bold"),
        field("why", gap.reason[:_REASON] + ("..." if len(gap.reason) > _REASON else "")),
    ]
    for usage in gap.sources[:_SHOWN]:
        written = f"from {usage.written_as}" if usage.written_as not in (None, gap.op) else ""
        times = f"{usage.count} times" if usage.count > 1 else ""
        parts = (usage.module or "the model", source(usage.file, usage.line), written, times)
        lines.append(field("in", "  ".join(filter(None, parts))))
    lines += left_out(len(gap.sources) - _SHOWN, "places")
    if gap.decomposition is not None:
        computing = [op for op in gap.decomposition if op_class(op) != "movement"] or gap.decomposition
        names = dict.fromkeys(op.split(".")[1] for op in computing)
        lines.append(field("remedy", f"decompose it into {', '.join(names) or 'nothing'}"))
    return lines
