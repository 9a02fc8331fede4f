"""Judging a model that torch.export rejects, by the graph of one real run."""

import contextlib
import io
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from numerics._errors import is_out_of_memory, summarize
from numerics._formats import FLOATS, name_of
from numerics._logging import is_verbose
from numerics._memory import require_memory
from numerics._tensors import is_inexact, named_leaves
from numerics.backends.execution import Executor, Progress
from numerics.backends.stages import Stopped
from numerics.comparison.measuring import measure
from numerics.comparison.subject import NoReferenceError, Subject
from numerics.program.capture import Call, CaptureError
from numerics.program.graph import Program, info
from numerics.program.state import seeded
from numerics.program.tracing import READ, TracedCall
from numerics.reference.expectation import Expected
from numerics.reference.lifted import lifted_outputs
from numerics.reference.truth import Truth

_TRUE_ENOUGH = 1e-6
"""A constant this close to its float64 value leaves the graph fit to be the truth."""


def open_subject(call: Call, dtype: str | None, seed: int, progress: Progress) -> Subject:
    """The exported model, or failing that, the traced one."""
    require_memory(_bytes_of(call) * (3 if dtype else 2) // 2)
    try:
        # torch.export prints the graph so far when it gives up.
        with contextlib.redirect_stderr(sys.stderr if is_verbose() else io.StringIO()):
            subject = Subject(call, dtype, seed, progress)
            subject.captures.cast()
        return subject
    except (NoReferenceError, CaptureError) as error:
        rejection = error if isinstance(error, CaptureError) else error.__cause__
        if not isinstance(rejection, CaptureError) or is_out_of_memory(error):
            raise
    if isinstance(call.model, torch.export.ExportedProgram):
        raise NoReferenceError("capture", str(rejection))
    cause = summarize(rejection.__cause__ or rejection, 160)
    subject = Subject(TracedCall(**vars(call), rejection=cause), dtype, seed, progress)
    _correct_truth(subject)
    return subject


def _bytes_of(call: Call) -> int:
    model, inputs = call.model, [leaf for _, leaf in named_leaves((call.args, call.kwargs))]
    weights = [*model.parameters(), *model.buffers()] if isinstance(model, torch.nn.Module) else []
    dense = (
        each for each in (*weights, *inputs) if isinstance(each, Tensor) and each.layout == torch.strided
    )
    return sum(each.numel() * each.element_size() for each in dense)


def rejection_of(subject: Subject) -> str | None:
    call = subject.captures.call
    return call.rejection if isinstance(call, TracedCall) else None


def _correct_truth(subject: Subject) -> None:
    """Where float64 would read other values, the truth is the model's own code in float64."""
    original = subject.captures.original
    reads = _reads_of(original)
    if not reads.outputs or not _misread(reads, Truth(reads).run(reads), dict.fromkeys(FLOATS, _TRUE_ENOUGH)):
        return
    try:
        with seeded(subject.seed):
            values = lifted_outputs(subject.captures.call)
    except Exception as error:
        raise NoReferenceError(
            "reference", f"the model does not run in float64: {summarize(error)}"
        ) from error
    outputs = subject.truths.outputs
    if set(values) != {name for name in outputs if name.startswith("output")}:
        raise NoReferenceError("reference", "the model has other outputs in float64")
    outputs.update({name: Expected(value) for name, value in values.items()})


def other_path(program: Program, executor: Executor) -> str | None:
    """Why a run of the traced graph does not show what the model would do on the backend, if it does not."""
    reads = _reads_of(program)
    if not reads.outputs:
        return None
    gates = {name: executor.policy.tables[f"gate.{name}.relative_l2"].value for name in FLOATS}
    limits = {name: max(gate, gates[program.dtype]) for name, gate in gates.items()}
    for backend in (executor.backend, *executor.backend.alternatives(program).values()):
        ran = replace(executor, backend=backend).run(reads)
        if isinstance(ran, Stopped):
            return f"the values that the model's Python code reads could not be computed: {ran.reason}"
        if node := _misread(reads, ran.outputs, limits):
            where = f"{info(node).file}:{info(node).line}" if info(node).file else "the model's code"
            return f"{where} would read another value than in the traced run, and may take another path"
    return None


def _reads_of(program: Program) -> Program:
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    graph.graph_copy(program.graph, copies)
    marked = tuple(copies[node] for node in program.nodes if READ in node.meta)
    graph.output(marked)
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    return replace(program, graph=graph, output_names=tuple(node.name for node in marked))


def _misread(reads: Program, values: Sequence[Any], limits: dict[str, float]) -> fx.Node | None:
    """The first node whose value is not the one that was read. `limits` has a relative L2 for each dtype."""
    for node, value in zip(reads.outputs, [*values, *[None] * len(reads.outputs)], strict=False):
        read = node.meta[READ]
        if not isinstance(value, Tensor) or value.shape != read.value.shape:
            return node
        limit = limits.get(name_of(read.value.dtype), _TRUE_ENOUGH) if is_inexact(read.value) else 0
        if not read.shape_only and not measure(value, read.value).relative_l2 <= limit:
            return node
    return None
