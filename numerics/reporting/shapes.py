"""A sweep over shapes on the terminal."""

from rich.text import Text

from numerics.comparison.shapes.records import ShapeResult, Sweep, values_label
from numerics.reference.judge.records import FAIL, PASS
from numerics.reporting.comparison import result_lines, warning_lines
from numerics.reporting.text import number, percent, safe, table, verdict

_SHOWN = 3
_TIMES = {"first_call": "first call", "steady": "steady"}


def sweep_lines(sweep: Sweep) -> list[Text]:
    first = sweep.results[0]
    how = f"{first.backend}{' (dynamic)' * sweep.dynamic}, {first.basis}"
    title = f"  {first.dtype} against float64 on {how}, policy {sweep.policy}, seed {sweep.seed}"
    header = ("shape", "inputs", "verdict", "ran in", "rel L2", "tolerance", "compiled", *_TIMES.values())
    lines = [safe(sweep.case, "bold") + safe(title), Text(), *table(header, map(_row, sweep.results)), Text()]
    cap = "" if sweep.max_recompiles is None else f", of {sweep.max_recompiles} allowed"
    lines.append(Text(f"compiles: {sweep.compiles}, recompiles: {sweep.recompiles}{cap}"))
    lines += [verdict(FAIL) + safe(f" {violation}") for violation in sweep.violations]
    alike: dict[tuple[str, str, str | None], list[ShapeResult]] = {}
    for result in sweep.results:
        if result.verdict != PASS or result.reason:
            alike.setdefault((result.verdict, result.stage, result.reason), []).append(result)
    for results in alike.values():
        heading, *rest = result_lines(results[0])
        where = "every shape" if len(results) == len(sweep.results) > 1 else "; ".join(map(_label, results))
        lines += [Text(), heading + safe(f", for {where}"), *rest]
    if sweep.warnings:
        lines += [Text(), *warning_lines(sweep.warnings)]
    return lines


def _label(result: ShapeResult) -> str:
    return values_label(result.values)


def _row(result: ShapeResult) -> list[object]:
    shapes = ["x".join(map(str, shape)) or "()" for shape in result.shapes]
    inputs = " ".join(shapes[:_SHOWN]) + (" ..." if len(shapes) > _SHOWN else "")
    measured = any(output.measurement for output in result.outputs)
    figures = [number(result.relative_l2), percent(result.tolerance_used)] if measured else ["-", "-"]
    compiled = "yes" if result.compiled else "no"
    if result.cache == "hit" or (result.cache == "rebuilt" and result.compiled):
        compiled += ", cached" if result.cache == "hit" else ", entry damaged"
    times = [_duration(result.seconds.get(key)) for key in _TIMES]
    named = [_label(result), inputs, verdict(result.verdict), result.ran_dtype or "-"]
    return [*named, *figures, compiled, *times]


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{number(seconds * 1e3)} ms"
