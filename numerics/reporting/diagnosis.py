"""A diagnosis on one screen of a terminal."""

import linecache
import math
import re
import shlex
from collections import Counter
from collections.abc import Sequence

from rich.text import Text

from numerics._support.errors import counted
from numerics._support.formats.floats import FLOATS
from numerics.diagnosis.records import Culprit, Diagnosis, Fix, FixedOp, Progression
from numerics.reference.judge.records import FAIL, PASS, Result
from numerics.reporting.calls import call_lines, resolution_lines
from numerics.reporting.claims import claim_lines
from numerics.reporting.comparison import result_lines, simulation_lines, warning_lines
from numerics.reporting.findings import (
    INTERRUPTED,
    FaultGroup,
    fix_facts,
    grouped,
    kept_by_module,
    token_text,
)
from numerics.reporting.text import field, number, safe, source, table, verdict

_IN_FULL, _IN_BRIEF, _FIX_ROWS, _SUSPECTS, _STEPS = 3, 5, 3, 3, 12
_LONGEST = 400
_UNDEPLOYED = "it was not seen to pass as it is deployed"


def figures(result: Result) -> Text:
    if not math.isfinite(result.relative_l2):
        is_lost = any(one.measurement and one.measurement.nonfinite_mismatches for one in result.outputs)
        return verdict(result.verdict) + safe(", with NaN or inf where the truth differs" if is_lost else "")
    return verdict(result.verdict) + safe(
        f", cosine {number(result.cosine, 7)}, relative L2 {number(result.relative_l2)}"
    )


def diagnosis_lines(diagnosis: Diagnosis, written: list[str]) -> list[Text]:
    return [*verdict_lines(diagnosis), *finding_lines(diagnosis, written)]


def verdict_lines(diagnosis: Diagnosis) -> list[Text]:
    """What is known before the search starts."""
    (result,) = diagnosis.results
    title = f"  {result.label}, {result.dtype}, {result.basis}, policy {diagnosis.policy}"
    lines = [safe(diagnosis.case, "bold") + safe(title)]
    if result.verdict == PASS:
        parts = any(step.token != step.expected_token for step in result.decoding)
        lines += [
            figures(result)
            + Text(": a token differs, at a tie." if parts else ": there is nothing to diagnose."),
            *claim_lines(result),
            *call_lines(result),
            *resolution_lines(result),
            *simulation_lines(result.details),
        ]
    elif result.verdict != FAIL:
        lines += result_lines(result)
    else:
        lines += [figures(result), *simulation_lines({"choices": result.details.get("choices", {})})]
        has_figures = any(output.verdict == FAIL and output.measurement for output in result.outputs)
        lines += [] if has_figures else [field("reason", result.reason)]
        if has_figures and (result.label != result.backend or result.dtype not in FLOATS):
            blamed = next(output for output in result.outputs if output.blame == result.blame)
            lines.append(field("reason", str(blamed.reason).partition("; ")[0]))
        is_quiet = len(result.samples) < 2 and all(row.verdict == PASS for row in result.made_up)
        lines += (
            []
            if is_quiet and not (result.metrics or result.explored or result.decoding)
            else call_lines(result)
        )
    return lines


def suspect_lines(suspects: Sequence[Culprit]) -> list[Text]:
    groups = grouped(suspects)
    titles = [group.title for group in groups[:_SUSPECTS]]
    return _labelled(
        "suspects", titles + ([f"and {len(groups) - _SUSPECTS} more"] if len(groups) > _SUSPECTS else [])
    )


def finding_lines(diagnosis: Diagnosis, written: list[str]) -> list[Text]:
    (result,), lines = diagnosis.results, list[Text]()
    if result.verdict == FAIL:
        lines += [field("stage", diagnosis.stage), Text()] if diagnosis.stage else [Text()]
        is_unscanned = diagnosis.interrupted or ("recorded" in result.details and not result.candidate)
        lines += [] if is_unscanned and not diagnosis.culprits else _culprit_lines(diagnosis.culprits)
        lines += [Text(), *_fix_lines(diagnosis.fix)] if diagnosis.fix else []
        lines += [Text(), *_progression_lines(diagnosis.progression)] if diagnosis.progression else []
    elif diagnosis.culprits:
        lines += [Text(), *_culprit_lines(diagnosis.culprits)]
    lines += [Text("interrupted: ", "yellow") + Text(INTERRUPTED)] if diagnosis.interrupted else []
    lines += [Text("note: ", "yellow") + safe(note) for note in diagnosis.notes]
    return [
        *lines,
        *warning_lines(diagnosis.warnings),
        *([safe(f"wrote {', '.join(written)}")] if written else []),
    ]


def _labelled(label: str, texts: Sequence[str]) -> list[Text]:
    return [field("" if index else label, text) for index, text in enumerate(texts)]


def _status(group: FaultGroup) -> Text:
    return Text(group.status, "green" if group.status == "confirmed" else "yellow")


def _culprit_lines(culprits: Sequence[Culprit]) -> list[Text]:
    if not (groups := grouped(culprits)):
        return [Text("No op was found to blame.")]
    lines = []
    full = groups[: _IN_FULL if len(groups) <= _IN_FULL else 1]
    shown = set()
    for rank, group in enumerate(full, start=1):
        lines.append(safe(f"{rank}. {group.title}  ", "bold") + _status(group))
        if (culprit := group.first).file:
            lines.append(field("at", source(culprit.file, culprit.line)))
            code = linecache.getline(culprit.file, culprit.line or 0).strip()[:100]
            lines += [field("", code)] if code and (culprit.file, culprit.line) not in shown else []
            shown.add((culprit.file, culprit.line))
        lines += (
            [field("backward", f"{culprit.backward}, which comes from that line")] if culprit.backward else []
        )
        lines += [field("against", against(culprit))] if culprit.counterpart is not None else []
        lines.append(field("evidence", culprit.evidence))
        if culprit.kernel:
            others = f", with {', '.join(culprit.fused_with)}" if culprit.fused_with else ""
            lines.append(field("kernel", f"{culprit.kernel} in TensorRT for RTX{others}"))
    brief = groups[len(full) : len(full) + _IN_BRIEF]
    rows = [(f"{n}.", g.first.cause, g.op, g.modules, _status(g)) for n, g in enumerate(brief, len(full) + 1)]
    lines += table([""] * 5, rows)[1:]
    if more := len(groups) - len(full) - len(brief):
        lines.append(Text(f"and {more} more, listed by --json and --html"))
    return lines


def against(culprit: Culprit) -> str:
    """The counterpart, and the call if an earlier one was right."""
    later = f"; it first goes wrong in call {culprit.call}, counting from 0" if culprit.call else ""
    return f"the target's {culprit.counterpart or 'root module'}{later}"


def _progression_lines(progression: Progression) -> list[Text]:
    count = len(progression.before.errors)
    steps = sorted({round(number * (count - 1) / (_STEPS - 1)) for number in range(_STEPS)})
    drifts = {"as it is": progression.before} | ({"fixed": progression.after} if progression.after else {})
    rows = [(name, *(number(drift.errors[at], 2) for at in steps)) for name, drift in drifts.items()]
    lines = [safe(f"relative L2 at each {progression.of}", "bold")]
    lines += table(["", *map(str, steps)], rows, indent=2)
    texts = {name: token_text(drift) for name, drift in drifts.items()}
    return lines + [field(name, text) for name, text in texts.items() if text]


def _fix_lines(fix: Fix) -> list[Text]:
    counts = Counter(op.action for op in fix.ops)
    noun = "node" if any(op.node for op in fix.ops) else "op"
    steps = [
        f"{'run' if action == 'eager' else 'keep'} {counted(count, noun)} in {action}"
        for action, count in counts.items()
    ]
    steps += [f"capture {counted(len(fix.modules), 'module')} uncast"] if fix.modules else []
    state = Text("verified", "green") if fix.verified else Text("not verified", "yellow")
    lines = [
        safe(f"fix: {', '.join(steps)}  ", "bold")
        + state
        + ("" if fix.minimal else ", perhaps not the smallest")
    ]
    rows = [f"{name}: {_op_names(ops)}"[:100] for name, ops in kept_by_module(fix)]
    lines += _labelled(
        "in", rows[:_FIX_ROWS] + ([f"and {len(rows) - _FIX_ROWS} more"] if len(rows) > _FIX_ROWS else [])
    )
    lines.append(field("after", "") + figures(fix.after))
    if fix.verified and fix.skip:
        lines.append(field("skip", ", ".join(fix.skip)))
    lines += [field(*fact) for fact in fix_facts(fix)]
    lines += _labelled("or edit", edited_lines(fix.source_change)) if fix.source_change else []
    if fix.verified and fix.nodes_to_exclude:
        words = shlex.join(fix.nodes_to_exclude)
        many = f"with the {len(fix.nodes_to_exclude):,} patterns that --json has as fix.nodes_to_exclude"
        lines.append(field("AutoCast", f"--nodes_to_exclude {words if len(words) <= _LONGEST else many}"))
    return lines if fix.verified else [*lines, field("reason", fix.after.reason or _UNDEPLOYED)]


def _op_names(ops: Sequence[FixedOp]) -> str:
    counts = Counter(op.node or op.op.split(".")[1] for op in ops)
    return ", ".join(name if count == 1 else f"{name} ({count} times)" for name, count in counts.items())


def edited_lines(diff: str) -> list[str]:
    """Each new line of a diff under its place, with no indent."""
    texts, file, at = [], "", 0
    for line in diff.splitlines():
        if line.startswith("+++ "):
            file = line[4:]
        elif hunk := re.match(r"@@ \S+ \+(\d+)", line):
            at = int(hunk[1])
        elif not line.startswith("-"):
            texts += ([source(file, at), line[1:].strip()]) if (line.startswith("+")) else []
            at += 1
    return texts
