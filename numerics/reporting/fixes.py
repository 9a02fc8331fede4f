"""What `lint --fix` did, on the terminal."""

from collections import Counter
from collections.abc import Sequence

from rich.text import Text

from numerics._support.errors import counted
from numerics.linting.passes.records import Edit, Fixed
from numerics.reporting.text import field, safe, source, table


def fix_lines(fixed: Fixed) -> list[Text]:
    kept = counted(len(fixed.kept), "rewrite")
    checked = f"{kept}, checked against the float64 truth" if fixed.kept else "no rewrite"
    lines = [Text(), safe(f"Wrote {fixed.path} with {checked}.", "bold")]
    lines += table(("count", "op", "change", "at"), _rows(fixed.kept), indent=2) if fixed.kept else []
    for edit in fixed.rejected:
        lines.append(field("rejected", f"{edit.op} at {_place(edit)}, {edit.change}: {edit.reason}"))
    lines += [field("note", note) for note in fixed.notes]
    counts = Counter(finding.rule for finding in fixed.remaining)
    left = ", ".join(f"{count} {rule}" for rule, count in counts.items()) or "no finding"
    return [*lines, field("left", f"{left}, before any lowering")]


def _place(edit: Edit) -> str:
    return source(edit.file, edit.line) or (f"module {edit.module}" if edit.module else "the top level")


def _rows(edits: Sequence[Edit]) -> list[tuple[object, ...]]:
    counts = Counter((edit.op, edit.change, _place(edit)) for edit in edits)
    return [(count, *row) for row, count in counts.items()]
