"""The calls behind a result: the samples, the calls that we made up, the metrics and the graph breaks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from rich.text import Text

from numerics._support.errors import counted
from numerics._support.formats.floats import FORMATS, is_wider
from numerics.reference.judge.records import FAIL, INCONCLUSIVE, PASS, Result, SampleResult
from numerics.reporting.text import field, number


def call_lines(result: Result) -> list[Text]:
    lines = _sample_lines(result.samples, result.verdict) if len(result.samples) > 1 else []
    lines += [field("in common", result.pattern)] if result.pattern else []
    lines += _time_lines(result.samples)
    if result.made_up:
        calls = "; ".join(f"{row.name}: {row.verdict}" for row in result.made_up)
        lines.append(field("made up", f"{calls} (held to conformance only)"))
    lines += _explored_lines(result)
    if result.metrics:
        lines.append(
            field("metrics", ", ".join(f"{name} {number(v, 4)}" for name, v in result.metrics.items()))
        )
    return [*lines, *_break_lines(result.details), *(field("note", note) for note in result.notes)]


def step_cells(result: Result) -> list[str]:
    """For a component's row: how many of its calls were judged, and the worst of them."""
    if not result.samples:
        return ["-", "-"]
    return [f"{len(result.samples)} of {result.details['calls']}", _worst(result.samples).name]


def _worst(samples: Sequence[SampleResult]) -> SampleResult:
    def severity(row: SampleResult) -> tuple[int, float]:
        error = math.inf if math.isnan(row.relative_l2) else row.relative_l2
        return (PASS, INCONCLUSIVE, FAIL).index(row.verdict), error

    return max(samples, key=severity)


def _explored_lines(result: Result) -> list[Text]:
    if not result.explored:
        return []
    skipped = f", of which the model or the build refused {result.skipped:,}" if result.skipped else ""
    lines = [field("explored", counted(result.explored, "call") + skipped)]
    for found in result.found:
        lines += [
            field("found", f"it fails when {found.inputs}"),
            *([field("", found.file)] if found.file else []),
        ]
    return lines


def _sample_lines(samples: Sequence[SampleResult], whole: str) -> list[Text]:
    verdicts = [sample.verdict for sample in samples]
    words = {FAIL: "fail", INCONCLUSIVE: "are inconclusive"}
    counts = [f"{verdicts.count(v)} of {len(samples)} {word}" for v, word in words.items() if v in verdicts]
    worst = _worst(samples)
    shapes = " ".join(str(list(shape)) for shape in worst.shapes)
    fine = f"all {len(samples)} {'are within tolerance' if whole == FAIL else 'pass'}"
    return [field("samples", f"{', '.join(counts) or fine}; the worst is {worst.name}, of {shapes}")]


def _time_lines(samples: Sequence[SampleResult]) -> list[Text]:
    parts = []
    for kind in ("first_call", "steady"):
        if times := sorted(sample.seconds[kind] for sample in samples if kind in sample.seconds):
            span = " to ".join(dict.fromkeys(map(number, (times[0], times[-1]))))
            parts.append(f"{kind.replace('_', ' ')} {span} s")
    return [field("times", ", ".join(parts))] if parts else []


def _break_lines(details: Mapping[str, Any]) -> list[Text]:
    if not details.get("graph_breaks"):
        return []
    text = f"{counted(details['graphs'], 'graph')}, with {counted(details['graph_breaks'], 'graph break')}"
    return [field("compiled", text), *(field("", value) for value in details["break_reasons"])]


def resolution_lines(result: Result) -> list[Text]:
    """What a pass would have seen, and how to look closer. Any other verdict has no such lines."""
    if result.verdict != PASS:
        return []
    seen = f"an error from about {number(result.resolution or 0, 2)} in relative L2; a smaller fault may pass"
    ways = [] if result.ops else ["--per-op judges each op on its own inputs"]
    ways += [] if result.explored else ["--explore 200 tries other values, sizes and layouts"]
    if not result.candidate and (result.dtype not in FORMATS or is_wider("float32", result.dtype)):
        ways.insert(0, "--dtype float32 shows a fault in the graph with far less noise")
    return [
        *([field("sees", seen)] if result.resolution else []),
        *([field("closer", "; ".join(ways))] if ways else []),
    ]
