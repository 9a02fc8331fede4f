"""`shapes`: each variant of a model on one backend, against its own float64 truth."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace

from numerics._support.errors import TargetError, counted
from numerics.comparison.caveats import warnings_for
from numerics.comparison.one_call import blank_result, check_backend
from numerics.comparison.reference import NoReferenceError, Subject
from numerics.comparison.request import Request
from numerics.comparison.shapes.batches import Batch, Point, dynamic_batches, static_batches
from numerics.comparison.shapes.records import ShapeResult, Sweep
from numerics.comparison.shapes.variants import Variant
from numerics.model.program.program import Program
from numerics.reference.judge.records import FAIL, Result, worst_verdict
from numerics.runners.backends.base import AheadOfTime


def sweep(variants: Sequence[Variant], request: Request, case: str, dynamic: bool) -> Sweep:
    run = _Sweeper(request, case)
    with request.working():
        results = run.check(variants, dynamic)
    recompiles = max(run.compiles - 1, 0)
    cap = request.policy.tables.get("shapes.max_recompiles")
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
        compiles=run.compiles,
        recompiles=recompiles,
        max_recompiles=cap.value if cap else None,
        violations=tuple(violations),
        warnings=tuple(dict.fromkeys(run.warnings)),
    )


class _Sweeper:
    def __init__(self, request: Request, case: str) -> None:
        self.request, self.case, self.executor = request, case, request.single("shapes")
        self.results: dict[Variant, ShapeResult] = {}
        self.warnings: list[str] = []
        self.compiles = 0

    def check(self, variants: Sequence[Variant], dynamic: bool) -> list[ShapeResult]:
        backend = self.executor.backend
        if reason := backend.unavailable():
            return [self._stopped(variant, "load", reason) for variant in variants]
        if not backend.facts.compiles:
            self.warnings.append(f"{backend.name} compiles nothing here, so it has no recompiles to count.")
        elif self.executor.cache and not isinstance(backend, AheadOfTime):
            self.warnings.append(
                f"{backend.name} has no compiled form that can be kept, so --cache did nothing."
            )
        if dynamic and backend.facts.compiles and not backend.facts.dynamic:
            self.warnings.append(f"{backend.name} takes no range of shapes, so each was compiled by itself.")
        if dynamic and backend.facts.compiles and backend.facts.dynamic:
            self._check_together(variants)
        else:
            self._check_apart(variants)
        if len(variants) > 1 and len({variant.call.sample.shapes for variant in variants}) == 1:
            self.warnings.append("every value gave inputs of the same shapes.")
        return [self.results[variant] for variant in variants]

    def _check_apart(self, variants: Sequence[Variant]) -> None:
        """Only the captures of one shape are held at a time."""
        for shapes in dict.fromkeys(variant.call.sample.shapes for variant in variants):
            alike = [variant for variant in variants if variant.call.sample.shapes == shapes]
            for batch in static_batches(list(self._points(alike))):
                self._serve(batch)

    def _check_together(self, variants: Sequence[Variant]) -> None:
        points: list[Point] = []
        for point in self._points(variants):
            points.append(point)
            for programs in zip(_programs(point), _programs(points[0]), strict=True):
                programs[0].weights.share_with(programs[1].weights)  # So that memory stays flat.
        in_pieces = any(point.program.has_eager_ops for point in points)
        if in_pieces:
            self.warnings.append(
                "the policy runs ops in eager, and the pieces between them are compiled by shape."
            )
        for batch in static_batches(points) if in_pieces else dynamic_batches(points, self.executor):
            if batch.limit:
                self.warnings.append(f"{batch.limit}.")
            self._serve(batch)

    def _points(self, variants: Sequence[Variant]) -> Iterator[Point]:
        request = self.request
        for variant in variants:

            def progress(step: str, label: str = variant.label) -> None:
                request.progress(f"{label}: {step}")

            try:
                subject = Subject.open(variant.call, replace(request, progress=progress))
                expectation = subject.prepared_for(self.executor)[1]
            except NoReferenceError as error:
                self.results[variant] = self._stopped(variant, error.stage, str(error))
            except TargetError as error:
                raise TargetError(f"at {variant.label}, {error}") from error
            else:
                self.warnings += warnings_for(variant.call, request, subject)
                yield Point(variant, subject, expectation.program, expectation.sample)

    def _serve(self, batch: Batch) -> None:
        with self.executor.open(batch.program, batch.example, batch.serves) as session:
            runs = [session.run(point.sample, timed=True) for point in batch.points]
        for point, ran in zip(batch.points, runs, strict=True):
            result = check_backend(point.subject, self.executor, self._name(point.variant), ran=ran).result
            if problem := result.details.get("cache_error"):
                self.warnings.append(f"a compiled form was not kept: {problem}")
            self.results[point.variant] = _at(point.variant, result, ran.compiles > 0)
            self.compiles += ran.compiles
        self.executor.release()

    def _name(self, variant: Variant) -> str:
        return f"{self.case}[{variant.label}]"

    def _stopped(self, variant: Variant, stage: str, reason: str) -> ShapeResult:
        blank = blank_result(
            self._name(variant), self.executor, self.request.precision.dtype or variant.call.dtype()
        )
        return _at(variant, replace(blank, stage=stage, reason=reason), False)


def _at(variant: Variant, result: Result, compiled: bool) -> ShapeResult:
    known = {field.name: getattr(result, field.name) for field in fields(result)}
    return ShapeResult(
        **known,
        values=variant.values,
        shapes=variant.call.sample.shapes,
        compiled=compiled,
        cache=result.details.get("cache"),
    )


def _programs(point: Point) -> tuple[Program, ...]:
    return point.subject.source.original, point.subject.source.narrowed, point.program
