"""`shapes`: `compare` on the samples that a factory makes, with each call timed and each compile counted."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace

from numerics._support.errors import TargetError, counted
from numerics.comparison.calls import Call, Calls
from numerics.comparison.caveats import warnings_for
from numerics.comparison.check import blank_result
from numerics.comparison.checker import Checker
from numerics.comparison.reference import NoReferenceError, Reference
from numerics.comparison.request import Request
from numerics.comparison.samples import Samples
from numerics.comparison.shapes.records import ShapeResult, Sweep
from numerics.comparison.shapes.variants import Variant
from numerics.reference.judge.judge import stopped
from numerics.reference.judge.records import FAIL, Result, worst_verdict
from numerics.runners.backends.base import AheadOfTime
from numerics.runners.runner import Runner


def sweep(variants: Sequence[Variant], request: Request, case: str, dynamic: bool) -> Sweep:
    runner = request.single("shapes")
    facts, warnings = runner.backend.facts, list(_about_the_runner(runner, dynamic))
    request = request.with_runners(captured=not runner.is_black_box)
    sweeper = _Sweeper(request, case, dynamic and facts.compiles and facts.dynamic, warnings)
    with request.working():
        sweeper.check(variants)
    if len(variants) > 1 and len({variant.target.sample.shapes for variant in variants}) == 1:
        warnings.append("every value gave inputs of the same shapes.")
    results, compiles = [sweeper.results[variant] for variant in variants], sweeper.compiles
    recompiles, cap = max(compiles - 1, 0), request.policy.tables.get("shapes.max_recompiles")
    violations = []
    if cap and recompiles > cap.value:
        remedy = "" if dynamic else " Try --dynamic, or build ahead of time with --cache."
        violations.append(f"{counted(recompiles, 'recompile')}, and {cap.origin} allows {cap.value}.{remedy}")
    return Sweep(
        case=case,
        policy=request.policy.name,
        seed=request.seed,
        verdict=FAIL if violations else worst_verdict(result.verdict for result in results),
        dynamic=dynamic,
        results=tuple(results),
        compiles=compiles,
        recompiles=recompiles,
        max_recompiles=cap.value if cap else None,
        violations=tuple(violations),
        warnings=tuple(dict.fromkeys(warnings)),
    )


def _about_the_runner(runner: Runner, dynamic: bool) -> Iterator[str]:
    backend = runner.backend
    if not backend.facts.compiles:
        yield f"{backend.name} compiles nothing here, so it has no recompiles to count."
    elif runner.cache and not isinstance(backend, AheadOfTime):
        yield f"{backend.name} has no compiled form that can be kept, so --cache did nothing."
    if dynamic and backend.facts.compiles and not backend.facts.dynamic:
        yield f"{backend.name} takes no range of shapes, so each was compiled by itself."


class _Sweeper:
    """Checks the variants in rounds. With dynamic shapes, a round takes those that one open graph serves."""

    def __init__(self, request: Request, case: str, dynamic: bool, warnings: list[str]) -> None:
        self._request, self._case, self._dynamic, self._warnings = request, case, dynamic, warnings
        self.results: dict[Variant, ShapeResult] = {}
        self.compiles = 0

    def check(self, variants: Sequence[Variant]) -> None:
        if not self._request.runners[0].is_black_box:  # So that one build serves a shape that comes again.
            with self._samples(variants) as samples:
                places = {
                    variant: samples.families.index(family)
                    for variant, family in zip(variants, samples.families, strict=True)
                }
            variants = sorted(variants, key=places.__getitem__)
        while pending := [variant for variant in variants if variant not in self.results]:
            with self._samples(pending) as samples:
                self._check_round(pending, samples)

    def _samples(self, variants: Sequence[Variant]) -> Samples:
        targets = [self._request.made(variant.target) for variant in variants]
        return Samples([target.sample for target in targets], targets, by_shape=not self._dynamic)

    def _check_round(self, variants: Sequence[Variant], samples: Samples) -> None:
        target = samples.targets[0]
        request = self._request.following(target)
        try:
            with _naming(variants[0]):
                calls = Calls(target, samples, request)
        except NoReferenceError as error:
            blank = blank_result(self._case, request.runners[0], request.precision.dtype or target.dtype())
            self.results[variants[0]] = _at(variants[0], stopped(blank, error.stopped), False)
            return
        self._warnings += warnings_for(target, request, calls.first)
        chosen, count = _calls_of(variants, calls), len(variants)
        if self._dynamic and not request.runners[0].is_black_box:
            chosen = iter(served := self._served(list(chosen), calls))
            count = len(served)
        with Checker(request.runners[0], calls, self._case, timed=True) as checker:
            for number, (variant, call) in enumerate(chosen, start=1):
                checker.restart_summary()
                checked = checker.add(call, is_last=number == count)
                self.results[variant] = _at(variant, checker.outcome().result, checked.run.compiles > 0)
                self.compiles += checked.run.compiles
                if problem := checked.result.details.get("cache_error"):
                    self._warnings.append(f"a compiled form was not kept: {problem}")

    def _served(self, pairs: list[tuple[Variant, Call]], calls: Calls) -> list[tuple[Variant, Call]]:
        """Those that a graph with open sizes serves, or all if none does."""
        references = {
            variant: call.reference for variant, call in pairs if isinstance(call.reference, Reference)
        }
        if calls.first.source.is_saved_graph:
            return pairs
        with contextlib.suppress(NoReferenceError):
            if calls.first.prepared_for(calls.request.runners[0]).rewritten.program.has_eager_ops:
                self._warnings.append(
                    "the policy runs ops in eager, and the pieces between them are compiled by shape."
                )
        lead = max(references, key=lambda variant: bool(references[variant].serves))
        program = references[lead].source.original
        if left := [variant for variant, own in references.items() if own.source.original is not program]:
            cause = (
                f"with open sizes, {calls.fixed_sizes}"
                if calls.fixed_sizes
                else "the model's own code depends on what varies"
            )
            labels = "; ".join(variant.label for variant in left)
            self._warnings.append(f"the graph for {lead.label} does not hold for {labels}: {cause}.")
        return [pair for pair in pairs if pair[0] not in left] if references[lead].serves else pairs


def _calls_of(variants: Sequence[Variant], calls: Calls) -> Iterator[tuple[Variant, Call]]:
    own = calls.own()
    for variant in variants:
        with _naming(variant):
            call = next(own)
        yield variant, call


@contextlib.contextmanager
def _naming(variant: Variant) -> Iterator[None]:
    try:
        yield
    except TargetError as error:
        raise TargetError(f"at {variant.label}, {error}") from error


def _at(variant: Variant, result: Result, compiled: bool) -> ShapeResult:
    result = replace(result, case=f"{result.case}[{variant.label}]")
    known = {field.name: getattr(result, field.name) for field in fields(result)}
    return ShapeResult(
        **known,
        values=variant.values,
        shapes=variant.target.sample.shapes,
        compiled=compiled,
        cache=result.details.get("cache"),
    )
