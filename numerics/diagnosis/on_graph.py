"""A fault that the captured graph shows: scan it, search for a plan, and shrink that."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from numerics._support.errors import OpError, summarize
from numerics._support.formats.floats import HALVES
from numerics._support.formats.rounding import roundoff
from numerics.comparison.check import CheckedCall, check_reference
from numerics.comparison.checker import RunnerResult
from numerics.comparison.reference import Reference
from numerics.diagnosis.deploy.as_deployed import with_deployable_fix
from numerics.diagnosis.deploy.deploying import with_deployment
from numerics.diagnosis.deploy.repro import write_repro
from numerics.diagnosis.locate import boundaries
from numerics.diagnosis.locate.culprits import partly_confirmed, suspected
from numerics.diagnosis.locate.node_names import with_node_names
from numerics.diagnosis.locate.scan import Scan, Scanner
from numerics.diagnosis.records import Culprit, Diagnosis, Fix
from numerics.diagnosis.search.fixes import Verifier, policy_of
from numerics.diagnosis.search.limits import Limits
from numerics.diagnosis.search.mending import SearchResult, find_fix, fix_for_all
from numerics.diagnosis.search.op_knobs import OpKnobs
from numerics.diagnosis.search.other_samples import OtherSamples
from numerics.diagnosis.search.plans import Plan
from numerics.diagnosis.search.search import Search
from numerics.diagnosis.search.warm_up import EarlierCalls
from numerics.reference.expectation import Expectation
from numerics.reference.judge.judge import gate_error
from numerics.reference.judge.records import FAIL
from numerics.runners.runner import Runner
from numerics.runners.sessions.observations import ObservationError

Listener = Callable[[Diagnosis], None]
"""Hears of a diagnosis whenever more of it is known."""
_LOST_WEIGHTS = (
    "the file may hold constants that were folded and then rounded, which the target cannot give back. "
    "For a mended file, leave out --candidate and give --dtype."
)


def diagnose_graph(
    blank: Diagnosis,
    reference: Reference,
    named: Runner,
    checked: CheckedCall,
    verify: Verifier,
    limits: Limits,
    repro: Path | None,
    tell: Listener = lambda _: None,
) -> Diagnosis:
    # Of a device's choices, the one that fails is diagnosed. The fix must then pass under all of them.
    result, runner = checked.result, checked.runner
    unmended = reference.prepared_for(named).expectation
    scan, notes = _scan(reference, unmended, runner, limits, result.relative_l2)
    notes += boundaries.declared_narrowings(result.details)
    diagnosis = replace(blank, culprits=suspected(scan.suspects), steps=tuple(scan.steps))
    program = unmended.program

    def show(so_far: Diagnosis) -> None:
        tell(with_node_names(so_far, program))

    show(diagnosis)
    search = _search(scan, OpKnobs(reference, named, limits.budget(program)), limits, Plan(), runner)

    def join(other: Reference, last: Search, plan: Plan) -> Search | None:
        plain = named.plain()
        scan = _scan(other, other.prepared_for(plain).expectation, runner, limits, 0.0)[0]
        trials = functools.partial(OpKnobs, other, plain, last.trials.budget, last.trials)
        wider = _search(scan, trials(), limits, plan, runner)
        if wider.trials(plan).passed:  # A short cut hides it.
            wider = replace(wider, trials=trials())
        return None if wider.trials(plan).passed else wider

    def confirmed(culprits: Sequence[Culprit]) -> None:
        show(replace(diagnosis, culprits=tuple(culprits)))

    def checked_once(so_far: SearchResult, fix: Fix) -> None:
        show(replace(diagnosis, culprits=so_far.culprits, fix=replace(fix, verified=False)))

    others = OtherSamples(verify)
    found, fix, plan = find_fix(search, others, confirmed), None, Plan()
    if found is None and search.trials.edits_traced_graph:
        search = Search(program, scan, OpKnobs(reference, named, search.trials.budget))
        found = find_fix(search, others, confirmed)
    if found is None:
        culprits = partly_confirmed(search, result.relative_l2)
        notes.append(f"no fix was found: {_why_none(search)}.")
        notes += ([_LOST_WEIGHTS]) if (named.candidate and program.dtype in HALVES) else []
    else:
        settled = fix_for_all(found, search, verify, others, join, checked_once)
        culprits, fix, plan = list(settled.found.culprits), settled.fix, settled.found.plan
        notes += settled.notes
    diagnosis = replace(diagnosis, culprits=tuple(culprits), fix=fix, notes=tuple(notes))
    if not reference.source.target.gradients:  # The fix of a backward is first made one of whole modules.
        diagnosis = with_deployable_fix(diagnosis, reference, named.plain(), verify)
    show(diagnosis)
    kept = diagnosis.fix
    fixed = (
        replace(named.plain(), policy=policy_of(kept.policy, named.policy))
        if kept and kept.verified
        else None
    )
    diagnosis = with_deployment(diagnosis, plan, reference, runner, fixed, limits.memory)
    notes = list(diagnosis.notes)
    if repro and program.file:
        from numerics.diagnosis.onnx.repro import write_graph

        write_graph(repro, culprits, search)
        diagnosis = replace(diagnosis, repro=str(repro))
    elif repro:
        problem = write_repro(repro, culprits, search)
        diagnosis = replace(diagnosis, repro=None if problem else str(repro), no_repro=problem)
    return with_node_names(replace(diagnosis, notes=tuple(notes)), program)


def diagnose_after_earlier_calls(
    blank: Diagnosis,
    judged: RunnerResult,
    reference: Reference,
    verify: Verifier,
    limits: Limits,
    tell: Listener,
) -> Diagnosis:
    """The call passes when the graph is built for it alone."""
    calls, call = verify.calls, judged.call
    program = reference.prepared_for(judged.runner).rewritten.program
    before = [calls.target.sample] if call.index != 0 else []
    before += [calls.samples[call.index - 1]] if calls.samples and call.index and call.index > 1 else []
    before = [sample for sample in before if reference.serves or sample.shapes == call.sample.shapes]
    for earlier in ([], before) if reference.serves else (before,):
        runner = replace(judged.runner, warm_up=EarlierCalls(program, reference.serves, earlier))
        if (checked := check_reference(reference, runner, blank.case)).result.verdict == FAIL:
            found = diagnose_graph(blank, reference, runner, checked, verify, limits, None, tell)
            when = "after earlier calls" if earlier else "with dynamic shapes, in a build for all the sizes"
            note = f"the fault shows only {when}. Built for this call alone, it passes."
            return replace(found, notes=(note, *found.notes))
    return replace(blank, notes=("the fault did not show again, so it comes and goes, or needs a long run.",))


def _why_none(search: Search) -> str:
    if stopped := search.trials.count_without_evidence():
        return f"no trial passed, and {stopped} of them could not be run or judged"
    return f"it still fails with every op in {search.wide}, or in eager PyTorch"


def _search(scan: Scan, trials: OpKnobs, limits: Limits, start: Plan, failing: Runner) -> Search:
    least = roundoff(trials.unmended.program.dtype)  # An op that errs less in all moves no gate.
    is_wrong = any(suspect.wrong and not 0 < suspect.size < least for suspect in scan.suspects)
    trials.enable_shortcuts(limits.memory, is_wrong, failing.backend)
    return Search(trials.unmended.program, scan, trials, start)


def _scan(
    reference: Reference, expectation: Expectation, runner: Runner, limits: Limits, seen: float
) -> tuple[Scan, list[str]]:
    def scanner() -> Scanner:
        return Scanner(expectation.program, reference, runner.policy)

    first = scanner()
    try:
        scan = first.on(runner, expectation.sample, limits.memory)
    except ObservationError as error:
        scan = scanner().without_backend()
        scan.suspects += [suspect for suspect in first.scan.suspects if suspect.wrong]
        return scan, [f"{error}."]
    except OpError as error:
        return first.scan, [f"the graph could not be followed to its end: {summarize(error, 160)}."]
    if scan.outputs is not None and gate_error(expectation, scan.outputs)[0] < seen / 10:
        return scan, ["the fault vanished when intermediate values were exposed, so the graph was bisected."]
    return scan, []
