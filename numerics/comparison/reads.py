"""The values that a traced model's Python code read, on which the rest of its graph depends."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, fx

from numerics._support.formats.floats import FLOATS, name_of
from numerics._support.tensors import is_inexact
from numerics.model.capture.trace import READ
from numerics.model.program.nodes import info
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.model.runs import Stopped
from numerics.reference.expectation import Expectation
from numerics.reference.judge.measure import measure
from numerics.reference.truth import WideInterpreter
from numerics.runners.runner import Runner

_TRUE_ENOUGH = 1e-6
"""A constant this close to its float64 value leaves the graph fit to be the truth."""


def misreads_in_float64(program: Program, sample: Sample) -> bool:
    """Whether the model would read other values in float64, so that its graph cannot give the truth."""
    reads, limits = _reads_of(program), dict.fromkeys(FLOATS, _TRUE_ENOUGH)
    return bool(reads and _misread(reads, WideInterpreter(reads).run(reads, sample.tensors), limits))


def other_path(expectation: Expectation, runner: Runner) -> str | None:
    """Why a run of the traced graph does not show what the model would do on the backend, if it does not."""
    program = expectation.program
    if not (reads := _reads_of(program)):
        return None
    gates = {name: runner.policy.tables[f"gate.{name}.relative_l2"].value for name in FLOATS}
    limits = {name: max(gate, gates[program.dtype]) for name, gate in gates.items()}
    for backend in (runner.backend, *runner.backend.alternatives(program).values()):
        run = replace(runner, backend=backend).run(reads, expectation.sample)
        if isinstance(run, Stopped):
            return f"the values that the model's Python code reads could not be computed: {run.reason}"
        if node := _misread(reads, run.outputs, limits):
            where = f"{info(node).file}:{info(node).line}" if info(node).file else "the model's code"
            return f"{where} would read another value than in the traced run, and may take another path"
    return None


def _reads_of(program: Program) -> Program | None:
    """The program that gives the values which were read, if any were."""
    if not any(READ in node.meta for node in program.nodes):
        return None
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
