"""A comparison on the terminal."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from rich.text import Text

from numerics._support.errors import counted
from numerics._support.formats.floats import FLOATS
from numerics.reference.judge.records import (
    FAIL,
    INCONCLUSIVE,
    PASS,
    RUNTIME,
    Comparison,
    OpResult,
    OutputResult,
    Result,
)
from numerics.reporting.calls import call_lines, resolution_lines, step_cells
from numerics.reporting.claims import claim_lines, open_items
from numerics.reporting.text import field, left_out, number, percent, safe, source, table, verdict

_SHOWN = 5


def comparison_lines(comparison: Comparison) -> list[Text]:
    results = comparison.results
    title = f"  {results[0].dtype} against float64, policy {comparison.policy}, seed {comparison.seed}"
    lines = [safe(comparison.case, "bold") + safe(title), Text()]
    lines += _table(results)
    if comparison.pairs:
        rows = [
            (f"{p.first} / {p.second}", number(p.cosine, 7), number(p.relative_l2), number(p.max_abs_error))
            for p in comparison.pairs
        ]
        lines += [Text(), *table(("against each other", "cosine", "rel L2", "max abs"), rows)]
    for result in results:
        if result.module and _is_plain_pass(result):
            continue
        has_more = (
            result.reason or result.unchecked or result.ops or result.applied or "total_ops" in result.details
        )
        if (
            result.verdict != PASS
            or result.basis != "measured"
            or has_more
            or result.resolution
            or call_lines(result)
        ):
            lines += [Text(), *result_lines(result)]
    if comparison.interrupted:
        lines += [
            Text(),
            verdict(comparison.verdict) + safe(": it was stopped, and this is what it had checked."),
        ]
    if comparison.warnings:
        lines += [Text(), *warning_lines(comparison.warnings)]
    return lines


def component_lines(results: Sequence[Result]) -> list[Text]:
    """A row for each component of a program, and why any is inconclusive."""
    lines = [Text(), *_table(results)]
    for result in results:
        if result.verdict == INCONCLUSIVE or (result.verdict == PASS and result.unchecked):
            lines += [Text(), *result_lines(result)]
    return lines


def _table(results: Sequence[Result]) -> list[Text]:
    header = ("backend", "verdict", "basis", "ran in", "cosine", "rel L2", "max abs", "max ulp", "tolerance")
    if not results[0].module:
        return table(header, map(_row, results))
    rows = ([result.module, *_row(result), *step_cells(result)] for result in results)
    scope = "Between the components, no more than NaN and overflow is looked for."
    return [*table(("component", *header, "calls judged", "worst"), rows), Text(scope, "dim")]


def _is_plain_pass(result: Result) -> bool:
    """Whether its row says all that is needed."""
    has_more = result.unchecked or result.ops or result.applied or result.notes or result.metrics
    return result.verdict == PASS and result.basis == "measured" and not has_more


def early_line(result: Result) -> Text:
    """One backend's verdict, while others are still at work."""
    return safe(f"{' on '.join(filter(None, (result.module, result.label)))}: ") + verdict(result.verdict)


def warning_lines(warnings: tuple[str, ...]) -> list[Text]:
    return [Text("warning: ", "yellow") + safe(warning) for warning in warnings]


def _row(result: Result) -> list[object]:
    measured = bool(result.outputs) and all(output.measurement for output in result.outputs)
    errors = (result.relative_l2, result.max_abs_error, result.max_ulp)
    figures = [number(result.cosine, 7), *map(number, errors), percent(result.tolerance_used)]
    named = [result.label, verdict(result.verdict), result.basis, result.ran_dtype or "-"]
    return [*named, *(figures if measured else ["-"] * len(figures))]


def result_lines(result: Result) -> list[Text]:
    """Why one backend got its verdict."""
    stage = "" if result.stage == "compare" else f" at stage {result.stage}"
    component = f" {result.module}," if result.module else ""
    lines = [verdict(result.verdict) + safe(f"{component} {result.label}, {result.dtype}{stage}")]
    failed = sorted((o for o in result.outputs if o.verdict == FAIL), key=lambda o: -o.tolerance_used)
    lines += meaning_lines(result)
    if result.reason and not failed and not open_items(result):
        lines.append(field("reason", result.reason))
    for output in failed[:_SHOWN]:
        lines += [field("output", output.name), *(field("", part) for part in str(output.reason).split("; "))]
        if output.measurement and output.measurement.worst:
            lines.append(field("worst", output.measurement.worst))
    if len(failed) > _SHOWN:
        lines.append(field("", f"and {len(failed) - _SHOWN} more outputs"))
    lines += claim_lines(result) + call_lines(result) + resolution_lines(result)
    lines += [field("recorded", origin["summary"])] if (origin := result.details.get("recorded")) else []
    lines += _segment_lines(result.details) + simulation_lines(result.details)
    lines += [field("applied", name) for name in result.applied[:_SHOWN]]
    lines += left_out(len(result.applied) - _SHOWN, "rules")
    return lines + (_op_lines(result.ops) if result.ops else [])


def meaning_lines(result: Result) -> list[Text]:
    """Whose fault a failure is, in plain words. That of a file has its own."""
    failed = [output for output in result.outputs if output.verdict == FAIL and output.measurement]
    if not failed or result.label != result.backend or result.dtype not in FLOATS:
        return []
    if result.blame == RUNTIME:
        text = f"{result.label} is further off than {result.dtype}'s rounding explains: it computes something"
        return [field("in short", f"{text} wrongly, or in fewer bits")]
    if any(_overflows_anyway(output) for output in failed):
        text = (
            f"{result.dtype} lacks the range: even with each op computed exactly, the model gives NaN or inf"
        )
        return [field("in short", text)]
    if all(output.conformant for output in failed):
        return [field("in short", f"the arithmetic is right, but {result.dtype} lacks the range or digits")]
    return []


def _overflows_anyway(output: OutputResult) -> bool:
    """Whether it has a stray NaN or inf that is no fault of the backend's, since the baseline has one too."""
    strays = output.measurement and output.measurement.nonfinite_mismatches
    return bool(strays) and not math.isfinite(output.baseline_relative_l2 or 0)


def _segment_lines(details: Mapping[str, Any]) -> list[Text]:
    """How much of the graph a backend took, where it may leave some to PyTorch."""
    if "total_ops" not in details:
        return []
    segments = counted(details["segments"], "segment")
    lines = [field("compiled", f"{details['compiled_ops']:,} of {details['total_ops']:,} ops, in {segments}")]
    left = [f"{op} ({count})" for op, count in details.get("fallback", {}).items()]
    return [*lines, field("in eager", ", ".join(left))] if left else lines


def simulation_lines(details: Mapping[str, Any]) -> list[Text]:
    """Which of the hardware's choices break, and how well the simulated rules are known."""
    lines = []
    for word in (FAIL, PASS):
        if names := [name for name, value in details.get("choices", {}).items() if value == word]:
            shown = ", ".join("all together" if "+" in name else name for name in names)
            lines.append(field("choices", f"{word} with {shown}"))
    for kind, label in (("measured", "measured"), ("source", "read in source"), ("assumed", "assumed")):
        if rules := [value["rule"] for value in details.get("evidence", ()) if value["evidence"] == kind]:
            names = [rule.partition(" ")[2].removeprefix("rule ").strip('"') for rule in rules]
            lines.append(field("rests on", f"{label}: {', '.join(names)}"))
    return lines


def _op_lines(ops: tuple[OpResult, ...]) -> list[Text]:
    flagged = [op for op in ops if op.verdict != PASS]
    lines = [field("ops", f"{len(ops) - len(flagged):,} of {len(ops):,} within their tolerance")]
    for op in flagged[:_SHOWN]:
        where = "  ".join(filter(None, (op.op, op.module, source(op.file, op.line))))
        lines += [
            field("failed" if op.verdict == FAIL else "unjudged", where),
            field("", op.reason),
            field("", f"allowed: {op.tolerance}"),
        ]
    lines += left_out(len(flagged) - _SHOWN, "ops")
    if not flagged:
        closest = sorted(
            ops, key=lambda op: (not op.tolerance.startswith("none"), op.tolerance_used), reverse=True
        )
        rows = [(op.op, op.module or "(root)", percent(op.tolerance_used)) for op in closest[:_SHOWN]]
        lines += table(("closest to the limit", "module", "tolerance"), rows, indent=12)
    return lines
