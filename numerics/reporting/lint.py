"""A lint report in the terminal."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.text import Text

from numerics._support.errors import counted
from numerics.linting.records import DEVICE, ERROR, LOWERING, MODEL, NOTE, WARNING, Finding, LintReport
from numerics.reporting.text import field, safe, source, verdict

_STYLES = {ERROR: "bold red", WARNING: "yellow", NOTE: "cyan"}
_SHOWN = 5
_READERS = {"exported": "the exported graph", "torchscript": "TorchScript", "onnx": "ONNX", "mlir": "MLIR"}


def lint_lines(report: LintReport) -> Iterator[Text]:
    groups: dict[object, list[Finding]] = {}
    for finding in report.findings:
        key = finding.severity, finding.rule, finding.target, finding.message, _author(finding)
        groups.setdefault(key, []).append(finding)
    for group in groups.values():
        yield from _group_lines(group)
        yield Text()
    for gap in report.unchecked:
        yield _line(
            "unchecked", "yellow", f"{gap.target}{f' on {gap.backend}' if gap.backend else ''}: {gap.reason}"
        )
    for unused in report.unused_suppressions:
        yield _line("unused", "yellow", f"{source(unused.file, unused.line)}: {unused.message}")
    for note in report.notes:
        yield _line("note", "dim", note)
    for graph in report.graphs:
        form = _READERS.get(graph.reader, "the decompositions") + (
            f" for {graph.backend}" if graph.backend else ""
        )
        yield _line("linted", "dim", f"{graph.target}: {form}, {counted(graph.nodes, 'op')}")
    yield verdict(report.verdict) + safe(f": {_totals(report)} (policy {report.policy})")


def _line(label: str, style: str, text: str) -> Text:
    return Text.assemble((f"{label:<9} ", style), safe(text))


def _group_lines(group: Sequence[Finding]) -> Iterator[Text]:
    first = group[0]
    yield Text.assemble(
        (first.severity, _STYLES[first.severity]), " ", (first.rule, "bold"), safe(f"  {first.target}")
    )
    yield safe(f"  {first.message}")
    for finding in group[:_SHOWN]:
        yield field("at", _where(finding))
    if len(group) > _SHOWN:
        yield field("", f"and {len(group) - _SHOWN:,} more, which --json lists")
    if author := _author(first):
        yield field("from", author)
    yield field("instead", first.remedy)


def _where(finding: Finding) -> str:
    op = finding.op + (f" (of {finding.source_op})" if finding.source_op not in (None, finding.op) else "")
    module = f" in {finding.module}" if finding.module else ""
    return f"{op}{module}, {source(finding.file, finding.line) or f'node {finding.node}'}"


def _author(finding: Finding) -> str | None:
    return {
        MODEL: "the model's code",
        LOWERING: f"the lowering for {finding.backend}",
        DEVICE: f"how {finding.backend or 'the device'} runs it",
    }.get(finding.introduced_by or "")


def _totals(report: LintReport) -> str:
    counts = Counter(finding.severity for finding in report.findings)
    parts = [counted(number, severity) for severity, number in counts.items()] or ["no findings"]
    others = {
        "suppressed": len(report.suppressed),
        "in the baseline": len(report.baselined),
        "of the baseline no longer found": report.fixed,
    }
    return ", ".join([*parts, *(f"{number:,} {what}" for what, number in others.items() if number)])
