"""From a quantised candidate that fails to its culprits and a verified fix."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from numerics._support.errors import counted
from numerics._support.formats.quantised import QUANTISED
from numerics.comparison.tally import Judged, check_turns
from numerics.diagnosis.quantised.bench import Bench
from numerics.diagnosis.quantised.callables import CallableBench, Rebuilt, TrialError
from numerics.diagnosis.quantised.search import Ranking
from numerics.diagnosis.records import Culprit, Diagnosis, Fix, FixedOp
from numerics.diagnosis.search.fixes import Verifier
from numerics.diagnosis.search.limits import TrialAllowance
from numerics.model.quantised.causes import cause_of, loss_of
from numerics.model.quantised.records import Departure, Operand, QuantisedOp
from numerics.model.runs import Ran
from numerics.reference.judge.records import PASS
from numerics.runners.candidates.base import Candidate, Elsewhere
from numerics.runners.candidates.builder import Builder, Built

IN_FLOAT = "float"
_LISTED = 0.1
"""An op with less than this share of the worst one's effect is no culprit, unless the fix needs it."""
_ATTEMPTS = 6
_CLOSED = (
    "its quantised ops cannot be seen, so they are not ranked. Give the quantised torch module, "
    "or the ONNX file itself, as the candidate."
)


def is_quantised(judged: Judged) -> bool:
    return isinstance(ran := judged.checked.ran, Ran) and ran.audit is not None


def with_reason_unwritten(diagnosis: Diagnosis, judged: Judged, path: Path) -> Diagnosis:
    """A mended file is written as it is verified, so all that is left is to say why there is none."""
    if diagnosis.written or any(each.startswith(f"{path} was not") for each in diagnosis.notes):
        return diagnosis
    if not (diagnosis.fix and diagnosis.fix.verified):
        return _noted(diagnosis, f"{path} was not written, since there is no verified fix.")
    advice = "Name a file that ends in .onnx" if judged.executor.candidate else "Quantise again without them"
    return _noted(diagnosis, f"{path} was not written: no policy leaves ops unquantised. {advice}.")


def diagnose_quantised(
    blank: Diagnosis, judged: Judged, verify: Verifier, allowance: TrialAllowance, path: Path | None
) -> Diagnosis:
    """`path` is where to write a mended ONNX file."""
    ran, executor = judged.checked.ran, judged.executor
    departures = ran.audit.departures if isinstance(ran, Ran) and ran.audit else ()
    found = _with_departures(blank, departures, judged, verify)
    if executor.candidate:
        from numerics.diagnosis.quantised.files import FileBench

        return _ranked(found, FileBench(judged, verify, path), departures, allowance)
    if not isinstance(executor.backend, Candidate):
        return _noted(
            found, "to rank its ops, give the float model as the target and this one as --candidate."
        )
    try:
        rebuilt = None if isinstance(executor.backend, Elsewhere) else Rebuilt(judged)
        if rebuilt and rebuilt.ops(judged.turn):
            return _ranked(found, CallableBench(judged, verify, rebuilt), departures, allowance)
    except TrialError as error:
        return _noted(found, f"its ops are not ranked, since it does not run with some in float: {error}")
    return found if departures else _noted(found, _CLOSED)


def diagnose_undeclared(
    blank: Diagnosis, judged: Judged, verify: Verifier, allowance: TrialAllowance
) -> Diagnosis | None:
    """A candidate that was judged as a float model, if it turns out to quantise."""
    if not isinstance(judged.executor.backend, Builder | Built) or not isinstance(judged.checked.ran, Ran):
        return None
    note = f"it quantises, but was judged as {judged.result.dtype}. Declare its format, as with --dtype int8."
    try:
        rebuilt = Rebuilt(judged)
        audit, has_ops = rebuilt.audit(judged.turn), bool(rebuilt.ops(judged.turn))
        departures = audit.departures if audit else ()
        found = _noted(_with_departures(blank, departures, judged, verify), note)
        if has_ops:
            return _ranked(found, CallableBench(judged, verify, rebuilt), departures, allowance)
    except TrialError:
        return None
    return found if audit and audit.is_checked else None


def _with_departures(
    blank: Diagnosis, departures: Sequence[Departure], judged: Judged, verify: Verifier
) -> Diagnosis:
    culprits = tuple(
        _culprit(each.op, each.cause, bool(each.remedy), each.evidence, None) for each in departures
    )
    found = replace(blank, culprits=culprits)
    if not (entry := next((each.remedy for each in departures if each.remedy), None)):
        return found
    key, _, value = entry.partition("=")
    remedy = f'the session entry {entry}, from options.add_session_config_entry("{key}", "{value}")'
    other = "Or quantise with reduce_range=True, or to uint8 weights."
    if isinstance(judged.executor.backend, Candidate):
        return _noted(found, f"its session was seen to compute its graph rightly with {remedy}. {other}")
    from numerics.comparison.file_audit import with_entry

    executor = replace(judged.executor, backend=with_entry(judged.executor.backend, entry))
    (after,), _ = check_turns(judged.turns, [executor], verify.case, metrics=verify.metrics)
    if after.result.verdict != PASS:
        return _noted(found, f"{remedy} mends the saturation, but then {after.result.reason}. {other}")
    return _noted(
        replace(found, avoided_by=after.result.backend), f"every call passes with {remedy}. {other}"
    )


def _ranked(
    found: Diagnosis, bench: Bench, departures: Sequence[Departure], allowance: TrialAllowance
) -> Diagnosis:
    if not bench.ops:
        return _noted(found, *(bench.notes() or [_CLOSED]))
    result, executor = bench.judged.result, bench.judged.executor
    ranking = Ranking(bench, allowance, executor.progress)
    limit = executor.policy.tables[f"gate.{result.dtype}.relative_l2"].value
    wrong = [op for op in bench.ops if any(each.op.node == op.node for each in departures)]
    kept, floor = ranking.fewest(wrong, limit), ranking.score(bench.ops).worst
    found = _noted(found, *bench.notes())
    if kept is None:
        note = (
            f"with every quantised op in float it still fails, with a relative L2 of {floor:.3g}. "
            "So it differs from the float model in more than quantisation."
        )
        found = _noted(found, note)
    elif not kept and bench.passes_as_shipped(()):
        found = _noted(
            found, "its quantised arithmetic meets the gate, so the fault is in how it is compiled or run."
        )
        return found
    else:
        if room := ranking.for_room(kept, limit):
            need = f"these samples need only {counted(len(kept), 'op')} in float"
            found = _noted(found, f"{need}. The fix has {len(room)} more, to leave room for other inputs.")
        found, kept = _mended(found, bench, ranking, kept + room, ranking.in_time and not room)
    is_sure = bool(found.fix and found.fix.verified)
    least = max(_LISTED * ranking.alone[ranking.ranked[0]].worst, 1.1 * floor * (kept is None))
    listed = [
        op
        for op in ranking.ranked
        if op not in wrong and (op in (kept or ()) or ranking.alone[op].worst > least)
    ]
    if ranking.score(()).passed:
        listed = [op for op in listed if op in (kept or ())]
    operands = bench.operands(ranking.calls[0]) if listed else {}
    culprits = [replace(each, confirmed=each.confirmed or is_sure) for each in found.culprits]
    for op in listed:
        executor.progress(f"looking into {op.node}")
        effect, operand = ranking.alone[op].worst, _blamed(op, operands.get(op, []), bench, ranking)
        if operand is not None:
            cause, evidence = cause_of(operand, QUANTISED.get(result.dtype, 256))
            evidence += f". Quantised alone, it puts the output off by {effect:.3g}"
            culprits.append(_culprit(op, cause, is_sure and op in (kept or ()), evidence, effect))
    return replace(found, culprits=tuple(culprits))


def _mended(
    found: Diagnosis, bench: Bench, ranking: Ranking, kept: list[QuantisedOp], is_least: bool
) -> tuple[Diagnosis, list[QuantisedOp]]:
    """Other kernels round other values the other way, so a fix at the very gate may need one more op."""

    def more(count: int) -> list[QuantisedOp]:
        return [op for op in ranking.ranked if op not in kept][:count]

    for attempt in range(_ATTEMPTS):
        for _ in range(_ATTEMPTS):
            if not more(1) or bench.passes_as_shipped(kept):
                break
            kept = kept + more(1)
        ops = tuple(_fixed_op(op) for op in bench.ops if op in kept)
        mended, wrong = bench.verified(found, Fix(ops, (), False, is_least, bench.judged.result, ""), kept)
        if (mended.fix and mended.fix.verified) or not more(1) or attempt == _ATTEMPTS - 1:
            break
        added = [op for op in bench.ops if op not in kept and any(each.node == op.node for each in wrong)]
        is_least, kept = is_least and bool(added or not attempt), kept + (added or more(2**attempt))
    return mended, kept


def _blamed(op: QuantisedOp, operands: Sequence[Operand], bench: Bench, ranking: Ranking) -> Operand | None:
    """Its weights, if they alone give half of its squared error, and otherwise what it reads or gives."""
    operands = [each for each in operands if each.exact.numel()]
    weights, others = ([each for each in operands if each.is_weight is kind] for kind in (True, False))
    if weights and others:
        own = bench.score(bench.ops, [op], ranking.calls[:1]).worst
        operands = weights if own >= ranking.alone[op].errors[0] / math.sqrt(2) else others
    matrices = [each for each in operands if each.exact.ndim > 1 or not each.is_weight]
    return max(matrices or operands, key=loss_of, default=None)


def _culprit(op: QuantisedOp, cause: str, confirmed: bool, evidence: str, effect: float | None) -> Culprit:
    kind = op.op.removeprefix("onnx.") if op.op.startswith("onnx.") else None
    return Culprit(op.op, op.module, op.file, op.line, cause, confirmed, evidence, op.node, effect, kind)


def _fixed_op(op: QuantisedOp) -> FixedOp:
    if op.op.startswith("onnx."):
        return FixedOp(op.op.removeprefix("onnx."), op.module, op.file, op.line, IN_FLOAT, op.node)
    return FixedOp(op.op, op.module, op.file, op.line, IN_FLOAT)


def _noted(diagnosis: Diagnosis, *notes: str) -> Diagnosis:
    return replace(diagnosis, notes=(*diagnosis.notes, *notes))
