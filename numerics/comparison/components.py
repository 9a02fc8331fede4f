"""A program's components, each compared on the calls that were recorded of it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from numerics._support.errors import NumericsError, TargetError
from numerics._support.formats.precision import AS_IS, Precision
from numerics.comparison.caveats import unused_waivers
from numerics.comparison.check import blank_result
from numerics.comparison.decoding.programs import for_a_file, own_decoding
from numerics.comparison.request import Request
from numerics.model.decoding.prompts import generates
from numerics.model.runs import Stopped
from numerics.model.target import Target
from numerics.model.watching.between import Birth
from numerics.model.watching.components import Component, WatchedProgram
from numerics.policy.lookup import Policy
from numerics.policy.scopes import scoped
from numerics.reference.judge.claims import concluded, failing
from numerics.reference.judge.decoding import Decoded, with_decoding
from numerics.reference.judge.judge import stopped
from numerics.reference.judge.records import (
    BETWEEN,
    INCONCLUSIVE,
    PRECISION,
    Comparison,
    Result,
    Unchecked,
    worst_verdict,
)

Compare = Callable[[Target, Request, str], Comparison]


def compare_components(program: WatchedProgram, request: Request, case: str, compare: Compare) -> Comparison:
    """One result for each component and backend."""
    parts = [
        compare_component(
            component,
            request,
            case,
            compare,
            claims_of(program, component, request),
            own_decoding(component, request),
        )
        for component in chosen_components(program, request)
    ]
    results = (
        *(result for part in parts for result in part.results),
        *(result_between(birth, case) for birth in births_of(program, request)[:1]),
    )
    return Comparison(
        case,
        request.policy.name,
        request.seed,
        worst_verdict(result.verdict for result in results),
        results,
        tuple(pair for part in parts for pair in part.pairs),
        tuple(sorted({op for part in parts for op in part.unclassified})),
        warnings_of([(part.results[0], part.warnings) for part in parts], results, request),
    )


def chosen_components(program: WatchedProgram, request: Request) -> list[Component]:
    if request.samples is not None:
        raise NumericsError("a program is judged on the calls that it makes, so it takes no samples.")
    components = program.chosen(request.modules)
    if candidate := next(filter(None, (runner.candidate_name for runner in request.runners)), None):
        require_one(components, candidate)
    if request.ranges:
        require_one(components, "a range")
    return components


def require_one(components: Sequence[Component], what: object) -> None:
    if len(components) > 1:
        names = ", ".join(component.name for component in components)
        raise NumericsError(f"{what} is for one component. Choose among {names} with --module.")


def claims_of(program: WatchedProgram, component: Component, request: Request) -> list[Unchecked]:
    """What the record lacks, of the component and of the whole program."""
    gaps = {f"{item}:{component.name}": reason for item, reason in component.gaps.items()}
    return [Unchecked(*gap) for gap in (gaps | program.gaps_for(request.modules)).items()]


def compare_component(
    component: Component,
    request: Request,
    case: str,
    compare: Compare,
    unchecked: Sequence[Unchecked] = (),
    decoded: Decoded | None = None,
) -> Comparison:
    """A component that cannot be called again is inconclusive, and the others are judged all the same.

    `decoded` is the verdict on the program's own decoding.
    """
    waivers = {runner.backend.label: runner.waivers for runner in request.runners}

    def whole(result: Result) -> Result:
        claims = list(unchecked)
        if decoded and not result.candidate and result.stage == "compare":
            if decoded.reason:  # Steps that pass say nothing of this backend or dtype.
                result = replace(with_decoding(result, decoded), notes=(*decoded.notes, *result.notes))
            claims += decoded.unchecked
        return concluded(named(result, component), claims, waivers.get(result.backend, request.waive))

    component, steps = for_a_file(component, request)
    own = _request_for(component, request, steps)
    own = replace(own, tell=lambda result, ended: request.tell(whole(result), ended))
    try:
        with request.working():
            target = component.target(own.precision.dtype, own.seed)
        comparison = compare(target, own, case)
    except TargetError as error:
        if any(runner.candidate_name for runner in request.runners):
            raise
        dtype = own.precision.autocast or own.precision.dtype or "unknown"
        blanks = (blank_result(case, runner, dtype) for runner in request.runners)
        results = tuple(stopped(blank, Stopped("capture", str(error))) for blank in blanks)
        comparison = Comparison(case, request.policy.name, request.seed, INCONCLUSIVE, results)
    results = tuple(map(whole, comparison.results))
    pairs = (replace(pair, first=f"{component.name}: {pair.first}") for pair in comparison.pairs)
    verdict = worst_verdict(result.verdict for result in results)
    return replace(comparison, verdict=verdict, results=results, pairs=tuple(pairs))


def named(result: Result, component: Component) -> Result:
    """The result as the component's, with how many calls the program made, and what a policy calls it."""
    details = {**result.details, "calls": component.count, "scope": component.scope}
    return replace(result, module=component.name, details=details)


def _request_for(component: Component, request: Request, steps: int) -> Request:
    paths = [path for path, _ in component.uncompiled.named_modules()]

    def narrowed(policy: Policy) -> Policy:
        return scoped(policy, component.scope, paths)

    def progress(text: str) -> None:
        request.progress(f"{component.name}: {text}")

    calls = component.calls
    decodes_inside = not component.transcriber and any(map(generates, component.model.modules()))
    if request.tokens is not None and hasattr(component.model, "generate") and not steps:
        calls = calls[:1] + [call for call in calls[1:] if call.step <= request.tokens]
    return replace(
        request,
        runners=tuple(
            replace(one, policy=narrowed(one.policy), progress=progress) for one in request.runners
        ),
        policy=narrowed(request.policy),
        precision=Precision(None, component.autocast) if request.precision == AS_IS else request.precision,
        progress=progress,
        samples=[call.sample for call in calls],
        modules=(),
        tokens=request.tokens if decodes_inside else steps,
        waive=(),  # The runners have the waivers. Whether one is unused is told for the whole.
    )


def births_of(program: WatchedProgram, request: Request) -> list[Birth]:
    """Those that count for this request, with what was seen before what was simulated."""
    is_half = request.precision.dtype == "float16"
    births = [] if request.modules else [one for one in program.births if is_half or not one.is_simulated]
    return sorted(births, key=lambda birth: birth.is_simulated)


def evidence_of(birth: Birth) -> str:
    when = f"after {birth.after}" if birth.after else "before any component is called"
    gives = "would give" if birth.is_simulated else "gives"
    end = f"it spoils {birth.reached}" if birth.reached else "nothing takes it out again"
    return f"{when}, it {gives} {birth.what} in {birth.dtype} from finite data, and {end}"


def result_between(birth: Birth, case: str) -> Result:
    basis = "simulated" if birth.is_simulated else "measured"
    blank = Result(
        case, birth.device, birth.dtype, birth.dtype, INCONCLUSIVE, "compare", basis, module=BETWEEN
    )
    return failing(blank, f"{birth.op} at {birth.file}:{birth.line}: {evidence_of(birth)}", PRECISION)


def warnings_of(
    parts: Sequence[tuple[Result, Sequence[str]]], results: Sequence[Result], request: Request
) -> tuple[str, ...]:
    """Each warning once, after the names of the components that have it."""
    owners: dict[str, list[str]] = {}
    for result, warnings in parts:
        for warning in warnings:
            owners.setdefault(warning, []).append(str(result.module))
    return *(f"{', '.join(names)}: {text}" for text, names in owners.items()), *unused_waivers(
        results, request
    )
