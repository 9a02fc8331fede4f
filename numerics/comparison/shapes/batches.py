"""Which shapes one compile can serve."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from numerics._support.errors import summarize
from numerics._support.logs import LOG
from numerics.comparison.reference import Subject
from numerics.comparison.shapes.variants import Variant
from numerics.model.capture.capture import CaptureError
from numerics.model.program.digests import digest, graph_digest, weights_digest
from numerics.model.program.interpreter import Interpreter
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample, varying_dims
from numerics.reference.judge.measure import measure
from numerics.runners.runner import Executor

_SAME = 1e-5
"""Two graphs of one model that differ by less only order their sums differently."""


@dataclass(frozen=True, eq=False)
class Point:
    """A variant, captured at its own shape, where it has its own truth."""

    variant: Variant
    subject: Subject
    program: Program
    sample: Sample


@dataclass(frozen=True)
class Batch:
    """One compile, and the points that run on it."""

    program: Program
    example: Sample
    points: Sequence[Point]
    serves: Sequence[Sample] = ()
    limit: str | None = None
    """Why it serves fewer points than it was meant to."""


def static_batches(points: Sequence[Point]) -> list[Batch]:
    """A static compile serves every point that has the same graph, weights and input layout."""
    groups: dict[str, list[Point]] = {}
    for point in points:
        program = point.program
        layout = [(each.shape, each.stride()) for each in point.sample.tensors]
        key = digest(graph_digest(program), weights_digest(program), layout) if len(points) > 1 else ""
        groups.setdefault(key, []).append(point)
    return [Batch(group[0].program, group[0].sample, group) for group in groups.values()]


def dynamic_batches(points: Sequence[Point], executor: Executor) -> Iterator[Batch]:
    """One batch, unless the model itself takes another path at some shape.

    A graph is captured at the largest shape, since torch.export takes a size of 0 or 1 for a constant.
    """
    pending = list(points)
    while pending:
        lead = max(pending, key=lambda point: sum(each.numel() for each in point.sample.tensors))
        batch = _batch_around(lead, pending, executor)
        yield batch
        pending = [point for point in pending if point not in batch.points]


def _batch_around(lead: Point, pending: Sequence[Point], executor: Executor) -> Batch:
    peers = [point for point in pending if _kinds(point) == _kinds(lead)]
    varying = varying_dims([point.sample for point in peers])
    if lead.program.file and executor.backend.facts.reads_onnx:  # The file says itself which sizes are open.
        return Batch(lead.program, lead.sample, peers, [point.sample for point in peers] * any(varying))
    program, cause = lead.program, "the model's own code depends on what varies"
    if any(varying):
        executor.progress("capturing the graph with open sizes")
        try:
            program = (
                lead.subject.source.with_open_sizes(varying)
                .rewritten(executor.policy, executor.backend.name)
                .program
            )
        except CaptureError as error:
            cause = f"with open sizes, {error}"
        if program is lead.program or not _serves(program, lead):
            program = lead.program
            peers = [point for point in peers if point.sample.shapes == lead.sample.shapes]
    points = [point for point in peers if point is lead or _serves(program, point)]
    serves = [point.sample for point in points]
    if not any(varying_dims(serves)):
        program, serves = lead.program, []
    left = [point.variant.label for point in pending if point not in points]
    limit = f"the graph for {lead.variant.label} does not hold for {'; '.join(left)}: {cause}"
    return Batch(program, lead.sample, points, serves, limit if left else None)


def _kinds(point: Point) -> list[tuple[torch.dtype, int]]:
    return [(each.dtype, each.dim()) for each in point.sample.tensors]


def _serves(program: Program, point: Point) -> bool:
    """Whether, in eager PyTorch, `program` computes what the point's own graph does."""

    def same(ours: Tensor, theirs: Tensor) -> bool:
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return False
        # A copy that one graph makes and the other skips can change the order of a sum.
        limit = max(_SAME, torch.finfo(ours.dtype).eps) if ours.is_floating_point() else 0
        return measure(ours, theirs).relative_l2 <= limit

    if program.output_names != point.program.output_names:
        return False
    try:
        outputs = Interpreter().run(program, point.sample.tensors)
        return all(map(same, outputs, Interpreter().run(point.program, point.sample.tensors)))
    except (RuntimeError, IndexError, ValueError, AssertionError, ArithmeticError) as error:
        LOG.debug("the graph does not hold at %s: %s", point.variant.label, summarize(error))
        return False
