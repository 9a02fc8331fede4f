"""One diagnosis, and one fix, for all the components of a program."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomlkit

from numerics._support.output_kinds import POLICY_FIX
from numerics._support.outputs import write_output
from numerics.comparison.compare import run_comparison
from numerics.comparison.components import (
    births_of,
    chosen_components,
    claims_of,
    compare_component,
    evidence_of,
    named,
    require_one,
    result_between,
    warnings_of,
)
from numerics.comparison.decoding.programs import own_decoding
from numerics.comparison.request import Request
from numerics.comparison.targets import is_onnx
from numerics.diagnosis.on_graph import Listener
from numerics.diagnosis.records import Culprit, Diagnosis, Fix
from numerics.diagnosis.search.fixes import policy_of
from numerics.model.target import Target
from numerics.model.watching.between import Birth
from numerics.model.watching.components import Component, WatchedProgram
from numerics.policy.scopes import joined
from numerics.reference.judge.records import (
    BETWEEN,
    FAIL,
    INCONCLUSIVE,
    PASS,
    RUNTIME,
    Comparison,
    worst_verdict,
)

Diagnose = Callable[[Target, Request, Path | None, Path | None, Listener], Diagnosis]
"""Diagnoses one model, given the files to write for its fix and its repro."""
Part = tuple[Component, Diagnosis]
_OWN_DECODING = (
    "no policy mends that. Give the model itself as the target: if that passes, the fault is in the "
    "program's loop or in the cache that it makes."
)


def diagnose_components(
    program: WatchedProgram,
    request: Request,
    case: str,
    diagnose: Diagnose,
    fix: Path | None,
    repro: Path | None,
    tell: Listener,
) -> Diagnosis:
    """The repro is of the first component that fails."""
    components, runner = chosen_components(program, request), request.single("diagnose")
    if file := next(filter(is_onnx, (fix, repro)), None):
        require_one(components, file)
    is_for_file = bool(file or runner.candidate_name)  # Its fix is the file's own, and names no component.
    parts: list[Part] = []
    for component in components:
        has_failed = any(part.verdict == FAIL for _, part in parts)
        files = fix if is_for_file else None, None if has_failed else repro
        parts.append((component, _diagnosed(program, component, request, case, diagnose, files, tell)))
    births = births_of(program, request)
    results = (*(part.results[0] for _, part in parts), *(result_between(one, case) for one in births[:1]))
    failed = [(component, part) for component, part in parts if part.verdict == FAIL]
    whole = replace(
        (failed or parts)[0][1],
        verdict=worst_verdict(result.verdict for result in results),
        results=results,
        culprits=(
            *(culprit for _, part in failed for culprit in part.culprits),
            *map(_culprit, births),
            *(culprit for _, part in parts if part.verdict != FAIL for culprit in part.culprits),
        ),
        notes=tuple(f"{one.name}: {note}" for one, part in failed or parts[:1] for note in part.notes),
        warnings=warnings_of([(part.results[0], part.warnings) for _, part in parts], results, request),
    )
    if is_for_file:
        return whole
    if births:
        whole = whole.noting("no policy reaches the arithmetic between components. Mend that in its source.")
    whole = replace(whole, fix=_one_fix(failed, request, case, is_whole=not births))
    if whole.fix and whole.fix.verified:
        whole = whole.noting(*_about_the_fix(whole, [component for component, _ in failed]))
    if fix and whole.fix and whole.fix.verified:
        write_output(fix, POLICY_FIX, whole.fix.policy)
        return replace(whole, written=(str(fix),))
    if fix and whole.verdict != PASS:
        advice = " For the components that have one, choose them with --module." * bool(whole.fix)
        return whole.noting(f"{fix} was not written, since there is no verified fix.{advice}")
    return whole


def _about_the_fix(whole: Diagnosis, mended: Sequence[Component]) -> Iterator[str]:
    if any(result.unchecked or result.verdict == INCONCLUSIVE for result in whole.results):
        yield "the fix holds on the calls that were judged. Put it into the program, and judge that again."
    if roots := [one.scope.partition(".")[0] for one in mended if one.scope == one.name.partition("#")[0]]:
        held = ", ".join(f'"{root}": {root}' for root in dict.fromkeys(roots))
        yield f"the fix names modules as the program does, so give patch the pipeline, or {{{held}}}."


def _diagnosed(
    program: WatchedProgram,
    component: Component,
    request: Request,
    case: str,
    diagnose: Diagnose,
    files: tuple[Path | None, Path | None],
    tell: Listener,
) -> Diagnosis:
    found = Diagnosis(case, request.policy.name, request.seed, "", ())

    def so_far(diagnosis: Diagnosis) -> None:  # Its fix is not yet the program's.
        results = (named(diagnosis.results[0], component),)
        tell(replace(_in_scope(diagnosis, component.scope), results=results, fix=None))

    def compare(target: Target, own: Request, case: str) -> Comparison:
        nonlocal found
        found = _in_scope(diagnose(target, own, *files, so_far), component.scope)
        return Comparison(case, found.policy, found.seed, found.verdict, found.results)

    claims, decoded = claims_of(program, component, request), own_decoding(component, request)
    comparison = compare_component(component, request, case, compare, claims, decoded)
    if decoded.reason:
        found = found.noting(f"{decoded.reason}.")
    if decoded.blame == RUNTIME:
        found = replace(found, fix=found.fix and replace(found.fix, verified=False)).noting(_OWN_DECODING)
    failed = {row.name for row in comparison.results[0].samples if row.verdict == FAIL}
    step = next((call.step for call in component.calls if call.sample.name in failed), None)
    # One that has a call already is of a module that is called several times within a step.
    culprits = tuple(culprit if culprit.call else replace(culprit, call=step) for culprit in found.culprits)
    return replace(found, verdict=comparison.verdict, results=comparison.results, culprits=culprits)


def _in_scope(diagnosis: Diagnosis, scope: str) -> Diagnosis:
    """With each module named as the program names it, but in the text of the fix."""

    def moved(records: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(replace(record, module=joined(scope, record.module)) for record in records)

    if fix := diagnosis.fix:
        modules = tuple(joined(scope, name) for name in fix.modules)
        fix = replace(fix, ops=moved(fix.ops), near_limit=moved(fix.near_limit), modules=modules)
    return replace(diagnosis, culprits=moved(diagnosis.culprits), steps=moved(diagnosis.steps), fix=fix)


def _culprit(birth: Birth) -> Culprit:
    cause = "overflow" if birth.overflows else "nan_between_components"
    return Culprit(birth.op, BETWEEN, birth.file, birth.line, cause, False, evidence_of(birth), "")


def _one_fix(failed: Sequence[Part], request: Request, case: str, is_whole: bool) -> Fix | None:
    """The fixes as one policy. It is verified if every failing component passes with that very text."""
    fixes = {component: part.fix for component, part in failed if part.fix}
    if not fixes:
        return None
    every = list(fixes.values())
    document = tomlkit.parse(every[0].policy).unwrap()
    document["rule"] = [rule for one, fix in fixes.items() for rule in _rules(fix.policy, one.scope)]
    text = tomlkit.dumps(document)
    policy = policy_of(text, request.policy)
    fixed = replace(request.with_runners(policy=policy), policy=policy)
    after = [
        compare_component(one, fixed, case, run_comparison).results[0] if part.fix else part.results[0]
        for one, part in failed
    ]
    worst = max(after, key=lambda result: result.severity)
    first = every[0] if len(every) == 1 else replace(every[0], cost=None, held_out=None, patched=None)
    return replace(
        first,
        ops=tuple(op for fix in every for op in fix.ops),
        modules=tuple(name for fix in every for name in fix.modules),
        verified=is_whole and worst.verdict == PASS and all(fix.verified for fix in every),
        minimal=all(fix.minimal for fix in every),
        after=replace(worst, applied=()),
        policy=text,
        near_limit=tuple(near for fix in every for near in fix.near_limit),
        samples=sum(fix.samples for fix in every),
        source_change=first.source_change if len(every) == 1 else None,
        deployed_by=next((fix.deployed_by for fix in every if fix.deployed_by != "patch"), "patch"),
    )


def _rules(text: str, scope: str) -> list[dict[str, Any]]:
    """The tables of a component's fix, naming its modules as the program does."""
    rules: list[dict[str, Any]] = tomlkit.parse(text).unwrap().get("rule", [])
    for rule in rules:
        own = rule.get("module", "")
        rule["module"] = joined(scope, own) if isinstance(own, str) else [joined(scope, name) for name in own]
    return rules
