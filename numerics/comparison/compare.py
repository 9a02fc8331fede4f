"""`compare`: a model on several backends, each against the float64 truth."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

from torch import Tensor

from numerics.comparison.calls import MAX_CACHED_CALLS, Call, Calls
from numerics.comparison.caveats import unclassified, unused_waivers, warnings_for
from numerics.comparison.check import blank_result
from numerics.comparison.checker import Checker, RunnerResult
from numerics.comparison.components import compare_components
from numerics.comparison.exploring.explorer import explored
from numerics.comparison.reference import NoReferenceError, Reference
from numerics.comparison.request import Options, Request
from numerics.comparison.samples import Samples, given_samples
from numerics.comparison.targets import given_target, refuse_modules
from numerics.model.saved_graph import SavedGraph
from numerics.model.target import Target, case_name
from numerics.model.watching.components import WatchedProgram
from numerics.reference.judge.gradients import vanishing
from numerics.reference.judge.judge import stopped
from numerics.reference.judge.measure import measure
from numerics.reference.judge.records import INCONCLUSIVE, Comparison, Pair, worst_verdict
from numerics.reference.wide_weights import keeping_wide_weights
from numerics.runners.backends.registry import BackendLike
from numerics.runners.runner import Runner


def compare(
    model: Any,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backends: BackendLike | Iterable[BackendLike] | None = None,
    case: str | None = None,
    **options: Unpack[Options],
) -> Comparison:
    """Run `model(*args, **kwargs)` on each backend or candidate, and judge it against the float64 truth.

    `model` is a module, a function, an exported program or any target that the command takes. The options
    are `dtype`, `autocast`, `device`, `gradients`, `policy`, `per_op`, `candidate`, `build`, `samples`,
    `metrics`, `waive`, `explore`, `ranges`, `found`, `modules`, `tokens`, `seed` and `timeout`. What is left
    out comes from `[tool.numerics]`.

    Bad input raises `NumericsError`. A backend that fails to run gives an inconclusive result.
    """
    request = Request.of(backends, **options)
    with request.loading(name := case or case_name(model)):
        target = given_target(model, args, kwargs, request.seed)
    return run_comparison(target, request, name)


def run_comparison(
    target: Target | WatchedProgram,
    request: Request,
    case: str,
    visit: Callable[[Calls, Sequence[RunnerResult]], None] | None = None,
    make_file: Callable[[Calls], SavedGraph] | None = None,
) -> Comparison:
    """`visit` may put the calls and each backend's runs to further use. `make_file` gives the candidate."""
    if isinstance(target, WatchedProgram):
        return compare_components(target, request, case, functools.partial(run_comparison, visit=visit))
    refuse_modules(request.modules, case)
    comparison = Comparison(case, request.policy.name, request.seed, INCONCLUSIVE, ())
    with request.working(), contextlib.ExitStack() as stack:
        samples = None
        if request.samples is not None:
            samples = stack.enter_context(Samples(given_samples(request.samples, target, case, request.seed)))
        if samples and len(samples) > 1:
            stack.enter_context(keeping_wide_weights())
        target = request.made(replace(target, sample=samples[0]) if samples else target)
        request = request.with_own_compile() if target.wrapping and not make_file else request
        request = request.following(target)
        try:
            calls = Calls(target, samples, request)
        except NoReferenceError as error:
            dtype = target.autocast or request.precision.dtype or target.dtype()
            results = tuple(
                stopped(blank_result(case, runner, dtype), error.stopped) for runner in request.runners
            )
            return replace(comparison, results=results, warnings=warnings_for(target, request, None))
        eager = calls.first.source.eager
        if make_file:
            request = request.with_runners(candidate=make_file(calls))
        if eager and eager.has_compiled_parts:
            request = request.with_own_compile().following(target)
        is_quantised = any(runner.candidate and runner.candidate.is_quantised for runner in request.runners)
        if visit and is_quantised and len(calls) <= MAX_CACHED_CALLS:  # Its diagnosis makes them all again.
            calls = calls.only(range(len(calls)))
        outcomes, pairs = _check_all(calls, request.runners, case)
        comparison = replace(
            comparison,
            verdict=worst_verdict(outcome.result.verdict for outcome in outcomes),
            results=tuple(outcome.result for outcome in outcomes),
            pairs=pairs,
            unclassified=unclassified(calls.first.source.original, request.policy),
            warnings=(
                *warnings_for(target, request, calls.first),
                *unused_waivers((outcome.result for outcome in outcomes), request),
            ),
        )
        if visit:
            visit(calls, outcomes)
        return comparison


def _check_all(
    calls: Calls, runners: Sequence[Runner], case: str
) -> tuple[list[RunnerResult], tuple[Pair, ...]]:
    """Each runner's result, and the runners against each other. A sample's truth serves them all."""
    pairs: dict[tuple[str, str], Pair] = {}
    request, outcomes = calls.request, list[RunnerResult]()

    def outputs_of(checker: Checker, call: Call, is_last: bool) -> dict[str, Any]:
        outputs = checker.add(call, is_last).outputs()
        if is_last:
            outcomes.append(explored(checker.outcome(), request.seed, request.found))
            request.tell(outcomes[-1].result, True)
        return outputs

    with contextlib.ExitStack() as stack:
        checkers = [stack.enter_context(Checker(runner, calls, case)) for runner in runners]
        try:
            for number, call in enumerate(calls.own(), start=1):
                outputs = {one.runner.label: outputs_of(one, call, number == len(calls)) for one in checkers}
                # Two backends' noise in a gradient that is zero says nothing of either.
                noise = vanishing(call.reference.truth) if isinstance(call.reference, Reference) else set()
                for pair in _pairs(outputs, noise):
                    held = pairs.setdefault((pair.first, pair.second), pair)
                    pairs[pair.first, pair.second] = max(held, pair, key=lambda found: found.relative_l2)
        except KeyboardInterrupt:
            for checker in checkers[len(outcomes) :]:
                request.tell(checker.so_far(), False)
            raise
    return outcomes, tuple(pairs.values())


def _pairs(outputs: Mapping[str, Mapping[str, Any]], left_out: Collection[str]) -> Iterator[Pair]:
    for (first, ours), (second, theirs) in itertools.combinations(outputs.items(), 2):
        found = {
            name: measure(other, value)
            for name, value in ours.items()
            if isinstance(value, Tensor) and isinstance(other := theirs.get(name), Tensor)
            if other.shape == value.shape and name not in left_out
        }
        if found:
            name, worst = max(found.items(), key=lambda item: item[1].relative_l2)
            yield Pair(first, second, name, worst.cosine, worst.relative_l2, worst.max_abs_error)
