"""`shapes`: each variant of a model on one backend, against its own float64 truth."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from numerics._errors import TargetError
from numerics.backends.base import AheadOfTime
from numerics.backends.execution import Executor, has_eager_ops
from numerics.backends.stages import Ran, Stopped
from numerics.comparison.comparing import Request, blank_result, check_backend, warnings_for
from numerics.comparison.records import FAIL, Result, worst_verdict
from numerics.comparison.subject import NoReferenceError, Subject
from numerics.program.graph import Program
from numerics.program.state import contained
from numerics.shaping.planning import Batch, Point, dynamic_batches, static_batches
from numerics.shaping.records import ShapeResult, Sweep
from numerics.shaping.varying import Variant


def sweep(variants: Sequence[Variant], request: Request, case: str, dynamic: bool) -> Sweep:
    run = _Sweeper(request, case)
    with contained(request.seed):
        results = run.check(variants, dynamic)
    recompiles = max(run.compiles - 1, 0)
    cap = request.policy.tables.get("shapes.max_recompiles")
    violations = []
    if cap and recompiles > cap.value:
        remedy = "" if dynamic else " Try --dynamic, or build ahead of time with --cache."
        count = f"{recompiles} recompile{'s' * (recompiles != 1)}"
        violations.append(f"{count}, and {cap.origin} allows {cap.value}.{remedy}")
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


@dataclass(frozen=True)
class _Answered(Executor):
    """Gives the outcome that one program has had already, and runs any other."""

    known: tuple[object, Program, Ran | Stopped] | None = None

    def run(self, program: Program, feeds: Sequence[tuple[Tensor, ...]] | None = None) -> Ran | Stopped:
        assert self.known is not None
        backend, answered, outcome = self.known
        return outcome if backend is self.backend and program is answered else super().run(program, feeds)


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
        if not backend.compiles:
            self.warnings.append(f"{backend.name} compiles nothing here, so it has no recompiles to count.")
        elif self.executor.cache and not isinstance(backend, AheadOfTime):
            self.warnings.append(
                f"{backend.name} has no compiled form that can be kept, so --cache did nothing."
            )
        if dynamic and backend.compiles and not backend.dynamic:
            self.warnings.append(f"{backend.name} takes no range of shapes, so each was compiled by itself.")
        if dynamic and backend.compiles and backend.dynamic:
            self._check_together(variants)
        else:
            self._check_apart(variants)
        if len(variants) > 1 and len({variant.shapes for variant in variants}) == 1:
            self.warnings.append("every value gave inputs of the same shapes.")
        return [self.results[variant] for variant in variants]

    def _check_apart(self, variants: Sequence[Variant]) -> None:
        """Only the captures of one shape are held at a time."""
        for shapes in dict.fromkeys(variant.shapes for variant in variants):
            alike = [variant for variant in variants if variant.shapes == shapes]
            for batch in static_batches(list(self._points(alike))):
                self._serve(batch)

    def _check_together(self, variants: Sequence[Variant]) -> None:
        points: list[Point] = []
        for point in self._points(variants):
            points.append(point)
            _share_weights(point, points[0])
        in_pieces = any(has_eager_ops(point.program) for point in points)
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
                subject = Subject(variant.call, request.dtype, request.seed, progress)
                program = subject.prepared(request.policy, self.executor.backend.name).program
            except NoReferenceError as error:
                self.results[variant] = self._stopped(variant, error.stage, str(error))
            except TargetError as error:
                raise TargetError(f"at {variant.label}, {error}") from error
            else:
                self.warnings += warnings_for(variant.call, request, subject)
                yield Point(variant, subject, program)

    def _serve(self, batch: Batch) -> None:
        executor = self.executor
        served = executor.serve(batch.program, [point.program.inputs for point in batch.points])
        settings = {field.name: getattr(executor, field.name) for field in fields(Executor)}
        for point, each in zip(batch.points, served, strict=True):
            answered = _Answered(**settings, known=(executor.backend, point.program, each.outcome))
            result = check_backend(point.subject, answered, self._name(point.variant))[0]
            if problem := result.details.get("cache_error"):
                self.warnings.append(f"a compiled form was not kept: {problem}")
            self.results[point.variant] = _at(point.variant, result, each.compiles > 0)
            self.compiles += each.compiles

    def _name(self, variant: Variant) -> str:
        return f"{self.case}[{variant.label}]"

    def _stopped(self, variant: Variant, stage: str, reason: str) -> ShapeResult:
        blank = blank_result(self._name(variant), self.executor, self.request.dtype or variant.call.dtype())
        return _at(variant, replace(blank, stage=stage, reason=reason), False)


def _at(variant: Variant, result: Result, compiled: bool) -> ShapeResult:
    known = {field.name: getattr(result, field.name) for field in fields(result)}
    return ShapeResult(
        **known,
        values=variant.values,
        shapes=variant.shapes,
        compiled=compiled,
        cache=result.details.get("cache"),
    )


def _share_weights(point: Point, first: Point) -> None:
    """Every capture copies the weights. Equal copies give way to the first, so memory stays flat."""
    originals = point.subject.captures.original, first.subject.captures.original
    for ours, theirs in (originals, (point.program, first.program)):
        for name, own in ours.attributes.items():
            held = theirs.attributes.get(name)
            if not (isinstance(own, Tensor) and isinstance(held, Tensor) and own.layout == torch.strided):
                continue
            if (own.dtype, own.stride()) == (held.dtype, held.stride()) and torch.equal(own, held):
                own.data = held.data
