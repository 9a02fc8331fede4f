"""From a quantised candidate that fails to its culprits and a verified fix."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from numerics._support.errors import counted
from numerics._support.formats.quantised import QUANTISED
from numerics.comparison.checker import RunnerResult
from numerics.comparison.quantised_callables import LocalBuild, TrialError
from numerics.diagnosis.quantised.callables import CallableKnobs
from numerics.diagnosis.quantised.knobs import QuantiserKnobs
from numerics.diagnosis.quantised.search import Ranking
from numerics.diagnosis.records import BY_HAND, FILE, Culprit, Diagnosis, Fix, FixedOp
from numerics.diagnosis.search.fixes import Verifier
from numerics.diagnosis.search.limits import Budget
from numerics.model.quantised.causes import cause_of, loss_of
from numerics.model.quantised.records import KernelFault, Operand, QuantisedOp
from numerics.model.runs import Run
from numerics.reference.judge.records import PASS
from numerics.runners.candidates.base import Candidate, OfflineCandidate
from numerics.runners.candidates.builder import Builder, GivenCallable

IN_FLOAT = "float"
_LISTED = 0.1
"""An op with less than this share of the worst one's effect is no culprit, unless the fix needs it."""
_ATTEMPTS = 6
_CLOSED = (
    "its quantised ops cannot be seen, so they are not ranked. Give the quantised torch module, "
    "or the ONNX file itself, as the candidate."
)


def is_quantised(judged: RunnerResult) -> bool:
    return isinstance(run := judged.checked.run, Run) and run.audit is not None


def diagnose_quantised(
    blank: Diagnosis, judged: RunnerResult, verify: Verifier, budget: Budget, path: Path | None
) -> Diagnosis:
    """`path` is where to write a mended ONNX file."""
    run, runner = judged.checked.run, judged.runner
    kernel_faults = run.audit.kernel_faults if isinstance(run, Run) and run.audit else ()
    found = _with_kernel_faults(blank, kernel_faults, judged, verify)
    if runner.candidate:
        from numerics.diagnosis.quantised.files import FileKnobs

        return _ranked(found, FileKnobs(judged, verify, budget, path), kernel_faults)
    if not isinstance(runner.backend, Candidate):
        return found.noting(
            "to rank its ops, give the float model as the target and this one as --candidate."
        )
    try:
        local = (
            None
            if isinstance(runner.backend, OfflineCandidate)
            else LocalBuild(judged.runner, judged.calls, judged.result.dtype)
        )
        if local and local.ops(judged.call):
            return _ranked(found, CallableKnobs(judged, verify, budget, local), kernel_faults)
    except TrialError as error:
        return found.noting(f"its ops are not ranked, since it does not run with some in float: {error}")
    return found if kernel_faults else found.noting(_CLOSED)


def diagnose_undeclared(
    blank: Diagnosis, judged: RunnerResult, verify: Verifier, budget: Budget
) -> Diagnosis | None:
    """A candidate that was judged as a float model, if it turns out to quantise."""
    if not isinstance(judged.runner.backend, Builder | GivenCallable) or not isinstance(
        judged.checked.run, Run
    ):
        return None
    note = f"it quantises, but was judged as {judged.result.dtype}. Declare its format, as with --dtype int8."
    try:
        local = LocalBuild(judged.runner, judged.calls, judged.result.dtype)
        audit, has_ops = local.audit(judged.call), bool(local.ops(judged.call))
        kernel_faults = audit.kernel_faults if audit else ()
        found = _with_kernel_faults(blank, kernel_faults, judged, verify).noting(note)
        if has_ops:
            return _ranked(found, CallableKnobs(judged, verify, budget, local), kernel_faults)
    except TrialError:
        return None
    return found if audit and audit.is_checked else None


def _with_kernel_faults(
    blank: Diagnosis, kernel_faults: Sequence[KernelFault], judged: RunnerResult, verify: Verifier
) -> Diagnosis:
    culprits = tuple(
        _culprit(fault.op, fault.cause, bool(fault.remedy), fault.evidence, None) for fault in kernel_faults
    )
    found = replace(blank, culprits=culprits)
    if not (entry := next((fault.remedy for fault in kernel_faults if fault.remedy), None)):
        return found
    key, _, value = entry.partition("=")
    remedy = f'the session entry {entry}, from options.add_session_config_entry("{key}", "{value}")'
    other = "Or quantise with reduce_range=True, or to uint8 weights."
    if isinstance(judged.runner.backend, Candidate):
        return found.noting(f"its session was seen to compute its graph rightly with {remedy}. {other}")
    from numerics.runners.sessions.quantised_files import with_entry

    runner = replace(judged.runner, backend=with_entry(judged.runner.backend, entry))
    after = verify.check(runner)
    if after.result.verdict != PASS:
        return found.noting(f"{remedy} mends the saturation, but then {after.result.reason}. {other}")
    return replace(found, avoided_by=after.result.backend).noting(f"every call passes with {remedy}. {other}")


def _ranked(found: Diagnosis, knobs: QuantiserKnobs, kernel_faults: Sequence[KernelFault]) -> Diagnosis:
    if not knobs.ops:
        return found.noting(*([*knobs.notes()] or [_CLOSED]))
    result, runner = knobs.judged.result, knobs.judged.runner
    ranking = Ranking(knobs, runner.progress)
    limit = runner.policy.tables[f"gate.{result.dtype}.relative_l2"].value
    wrong = [op for op in knobs.ops if any(fault.op.node == op.node for fault in kernel_faults)]
    most = len(knobs.ops) - (not any(knobs.left_quantised()))  # A fix leaves something quantised.
    kept, floor = ranking.fewest(wrong, limit), knobs(knobs.ops).error
    found = found.noting(*knobs.notes())
    if kept is None:
        note = (
            f"with every quantised op in float it still fails, with a relative L2 of {floor:.3g}. "
            "So it differs from the float model in more than quantisation."
        )
        found = found.noting(note)
    elif not kept and knobs.passes_on_the_runtime(()):
        found = found.noting(
            "its quantised arithmetic meets the gate, so the fault is in how it is compiled or run."
        )
        return found
    elif len(kept) > most:
        found = found.noting("no fix was found: it passes only with every quantised op in float.")
    else:
        if room := ranking.for_room(kept, limit)[: most - len(kept)]:
            need = f"these samples need only {counted(len(kept), 'op')} in float"
            found = found.noting(f"{need}. The fix has {len(room)} more, to leave room for other inputs.")
        found, kept = _mended(found, knobs, ranking, kept + room, ranking.in_time and not room, most)
    is_sure = found.fix.verified if found.fix else bool(kept)
    least = max(_LISTED * ranking.alone[ranking.ranked[0]].error, 1.1 * floor * (kept is None))
    listed = [
        op
        for op in ranking.ranked
        if op not in wrong and (op in (kept or ()) or ranking.alone[op].error > least)
    ]
    if knobs(()).passed:
        listed = [op for op in listed if op in (kept or ())]
    operands = knobs.operands(ranking.calls[0]) if listed else {}
    culprits = [replace(culprit, confirmed=culprit.confirmed or is_sure) for culprit in found.culprits]
    for op in listed:
        runner.progress(f"looking into {op.node}")
        effect, operand = ranking.alone[op].error, _blamed(op, operands.get(op, []), knobs, ranking)
        if operand is not None:
            cause, evidence = cause_of(operand, QUANTISED.get(result.dtype, 256))
            evidence += f". Quantised alone, it puts the output off by {effect:.3g}"
            culprits.append(_culprit(op, cause, is_sure and op in (kept or ()), evidence, effect))
    return replace(found, culprits=tuple(culprits))


def _mended(
    found: Diagnosis,
    knobs: QuantiserKnobs,
    ranking: Ranking,
    kept: list[QuantisedOp],
    is_least: bool,
    most: int,
) -> tuple[Diagnosis, list[QuantisedOp]]:
    """Other kernels round other values the other way, so a fix at the very gate may need one more op."""

    def more(count: int) -> list[QuantisedOp]:
        return [op for op in ranking.ranked if op not in kept][: min(count, most - len(kept))]

    for attempt in range(_ATTEMPTS):
        for _ in range(_ATTEMPTS):
            if not more(1) or knobs.passes_on_the_runtime(kept):
                break
            kept = kept + more(1)
        ops = tuple(_fixed_op(op) for op in knobs.ops if op in kept)
        mended, wrong = knobs.verified(found, Fix(ops, (), False, is_least, knobs.judged.result, ""), kept)
        if (mended.fix and mended.fix.verified) or not more(1) or attempt == _ATTEMPTS - 1:
            break
        added = [op for op in knobs.ops if op not in kept and any(other.node == op.node for other in wrong)]
        added = added[: most - len(kept)]
        is_least, kept = is_least and bool(added or not attempt), kept + (added or more(2**attempt))
    if mended.fix and mended.fix.verified:
        mended = replace(
            mended, fix=replace(mended.fix, deployed_by=FILE if knobs.judged.runner.candidate else BY_HAND)
        )
    return mended, kept


def _blamed(
    op: QuantisedOp, operands: Sequence[Operand], knobs: QuantiserKnobs, ranking: Ranking
) -> Operand | None:
    """Its weights, if they alone give half of its squared error, and otherwise what it reads or gives."""
    operands = [operand for operand in operands if operand.exact.numel()]
    weights, others = (
        [operand for operand in operands if operand.is_weight is kind] for kind in (True, False)
    )
    if weights and others:
        own = knobs.score(knobs.ops, [op], ranking.calls[:1]).error
        operands = weights if own >= ranking.alone[op].errors[0] / math.sqrt(2) else others
    matrices = [operand for operand in operands if operand.exact.ndim > 1 or not operand.is_weight]
    return max(matrices or operands, key=loss_of, default=None)


def _culprit(op: QuantisedOp, cause: str, confirmed: bool, evidence: str, effect: float | None) -> Culprit:
    return Culprit(
        op.op, op.module, op.file, op.line, cause, confirmed, evidence, op.node, effect, op.op_type
    )


def _fixed_op(op: QuantisedOp) -> FixedOp:
    return FixedOp(op.op_type or op.op, op.module, op.file, op.line, IN_FLOAT, op.op_type and op.node)
