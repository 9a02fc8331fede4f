"""`coverage`: from a backend's survey of a model to a ranking of the ops that it lacks."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from torch import fx

from numerics._support.errors import NumericsError, counted
from numerics.comparison.coverage.decompositions import decomposition_of
from numerics.comparison.coverage.named_nodes import survey_unrun
from numerics.comparison.coverage.records import Coverage, Gap, Usage
from numerics.comparison.coverage.segments import count_segments
from numerics.comparison.coverage.trials import survey_of
from numerics.comparison.request import Request
from numerics.comparison.samples import Samples, given_samples
from numerics.model.capture.capture import CaptureError
from numerics.model.capture.flat import input_names
from numerics.model.program.nodes import NodeInfo, info, op_of, origin_of
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample, varying_dims
from numerics.model.saved_graph import SavedGraph
from numerics.model.source import open_source
from numerics.model.target import Target
from numerics.policy.lookup import Policy
from numerics.policy.ops import lineage
from numerics.reference.judge.records import FAIL, INCONCLUSIVE, PASS
from numerics.runners.backends.survey import NoSurveyError, Survey, SurveyedOp
from numerics.runners.runner import Runner

_BY_POLICY = "the policy runs it in eager PyTorch"


def run_coverage(target: Target, request: Request, case: str) -> Coverage:
    runner = request.single("coverage")
    backend = runner.backend
    if backend.facts.basis != "measured":
        raise NumericsError(
            f"{backend.name} is {backend.facts.basis} and compiles nothing, so it has no op coverage. "
            "Name the backend itself: tensorrt-rtx and torch-tensorrt need no GPU for this."
        )
    dtype = request.precision.dtype or target.dtype()
    blank = Coverage(case, backend.name, dtype, request.policy.name, request.seed, INCONCLUSIVE)
    blank = replace(blank, backend_versions=backend.versions())
    with request.working():
        try:
            target, serves, notes = _on_samples(target, request, runner, case)
            found = _assess(
                blank, runner, *_surveyed(target.completed(request.seed), request, runner, serves)
            )
            return replace(found, notes=(*found.notes, *notes))
        except (CaptureError, NoSurveyError) as error:
            return replace(blank, reason=str(error))


def _on_samples(
    target: Target, request: Request, runner: Runner, case: str
) -> tuple[Target, Sequence[Sample], list[str]]:
    """The target on the largest sample, the samples that span its open sizes, and what is left out."""
    if request.samples is None:
        return target, (), []
    with Samples(given_samples(request.samples, target, case, request.seed)) as samples:
        serves = samples.spanning(samples.families[0])
        notes = ["samples that differ from the first in more than their sizes were left out"] * (
            len(set(samples.families)) > 1
        )
    target, varying = replace(target, sample=serves[0]), varying_dims(serves)
    if not any(varying) or isinstance(target.model, SavedGraph):
        return target, (), notes
    if runner.backend.survey or runner.backend.unavailable():
        return target, (), [*notes, "it was asked about the largest sample, and not about open sizes"]
    return (
        replace(target, varying=varying),
        serves,
        [*notes, "the sizes in which the samples differ were open"],
    )


def _surveyed(
    target: Target, request: Request, runner: Runner, serves: Sequence[Sample]
) -> tuple[Survey, dict[str, fx.Node]]:
    """The backend's answer, and the nodes of the program that it is about."""
    try:
        source = open_source(
            target, request.precision, request.seed, request.progress, run=False, may_trace=False
        )
    except CaptureError as error:
        model = target.model
        if not isinstance(model, SavedGraph) or request.precision.dtype or request.policy.has("apply"):
            raise
        feeds = dict(zip(input_names(target), target.sample.tensors, strict=True))
        return survey_unrun(runner, model, feeds, str(error)), {}
    program = source.rewritten(request.policy, runner.backend.name).program
    request.progress(f"asking {runner.backend.name}")
    sample, serves = program.feed(source.target.sample), list(map(program.feed, serves))
    survey = survey_of(runner, program.with_eager(()), sample, serves)
    return survey, {node.name: node for node in program.nodes[:-1]}


def _assess(blank: Coverage, runner: Runner, survey: Survey, nodes: Mapping[str, fx.Node]) -> Coverage:
    ask = functools.partial(survey_of, runner)
    eager = {name for name, node in nodes.items() if info(node).eager}
    steps = _with_policy(survey.steps, list(nodes), eager) if eager else survey.steps
    segments = count_segments(steps) if eager or survey.segments is None else survey.segments
    runner.progress("trying decompositions")
    gaps = _ranked(steps, nodes, ask)
    broken = tuple(violations(runner.policy, segments, gaps, nodes))
    decomposable = {gap.op for gap in gaps if gap.decomposition is not None}
    return replace(
        blank,
        verdict=FAIL if broken else PASS,
        reason=broken[0] if broken else None,
        basis=survey.basis,
        method=survey.method,
        falls_back=survey.falls_back,
        unsupported={gap.op: gap.count for gap in gaps},
        segments=segments,
        segments_after_decomposing=count_segments(steps, decomposable) if decomposable else segments,
        compiled_ops=sum(step.refusal is None for step in steps),
        total_ops=len(steps),
        ranking=gaps,
        lowered=_lowered(steps, nodes),
        violations=broken,
        notes=survey.notes,
    )


def _with_policy(steps: Sequence[SurveyedOp], order: Sequence[str], eager: set[str]) -> list[SurveyedOp]:
    """The steps in the program's order, in which a policy's eager ops cut it."""
    place: dict[str | None, int] = {name: index for index, name in enumerate(order)}
    return [
        replace(step, refusal=_BY_POLICY, by_policy=True) if step.origin in eager else step
        for step in sorted(steps, key=lambda step: place.get(step.origin, -1))
    ]


def _ranked(
    steps: Sequence[SurveyedOp], nodes: Mapping[str, fx.Node], ask: Callable[[Program, Sample], Survey]
) -> tuple[Gap, ...]:
    refused: dict[str, list[SurveyedOp]] = {}
    for step in steps:
        if step.refusal:
            refused.setdefault(step.op, []).append(step)
    now = count_segments(steps)
    removed = {op: max(now - count_segments(steps, {op}), 0) for op in refused}
    order = sorted(refused, key=lambda op: (-removed[op], -len(refused[op]), op))
    gaps = []
    for rank, op in enumerate(order, 1):
        own = refused[op]
        places = Counter(_place(step, nodes) for step in own)
        gaps.append(
            Gap(
                op,
                count=len(own),
                reason=Counter(str(step.refusal) for step in own).most_common(1)[0][0],
                segments_removed=removed[op],
                segments_left=count_segments(steps, set(order[:rank])),
                decomposition=decomposition_of(own, ask),
                modules=dict(Counter(place[0] for place in places.elements())),
                sources=tuple(Usage(*place, count) for place, count in places.items()),
            )
        )
    return tuple(gaps)


def _place(step: SurveyedOp, nodes: Mapping[str, fx.Node]) -> tuple[str, str | None, int | None, str | None]:
    node = nodes.get(step.origin or "")
    at = info(node) if node else step.place or NodeInfo(())
    return at.module, at.file, at.line, op_of(node) if node and not at.onnx else None


def _lowered(steps: Sequence[SurveyedOp], nodes: Mapping[str, fx.Node]) -> dict[str, tuple[str, ...]]:
    parts: dict[str, list[SurveyedOp]] = {}
    for step in steps:
        if (node := nodes.get(step.origin or "")) and not info(node).onnx:
            parts.setdefault(op_of(node), []).append(step)
    return {
        op: tuple(dict.fromkeys(step.op for step in made))
        for op, made in sorted(parts.items())
        if not any(step.op == op or step.refusal for step in made)
    }


def violations(
    policy: Policy, segments: int, gaps: Sequence[Gap], nodes: Mapping[str, fx.Node]
) -> Iterator[str]:
    cap, forbidden = (policy.tables.get(f"coverage.{key}") for key in ("max_segments", "forbid_fallback"))
    if cap and segments > cap.value:
        yield f"{counted(segments, 'segment')}, and {cap.origin} allows {cap.value}"
    elif cap and gaps and not segments:
        yield f"nothing is compiled, which does not meet max_segments in {cap.origin}"
    if forbidden and forbidden.value:
        for gap in gaps:
            # A policy names ATen ops, so the node of a file goes by those that compute it.
            parts = (op_of(node) for node in nodes.values() if origin_of(node).outer_type == gap.op)
            if forbidden.value is True or _is_listed(forbidden.value, *parts):
                count = gap.count
            else:
                count = sum(s.count for s in gap.sources if _is_listed(forbidden.value, gap.op, s.written_as))
            if count:
                places = counted(count, "place")
                yield f"{gap.op} is not compiled in {places}, which {forbidden.origin} forbids"


def _is_listed(listed: Sequence[str], *ops: str | None) -> bool:
    """A policy may name an op as the model has it, or as it is lowered."""
    return any(name in listed for op in ops if op for name in lineage(op))
