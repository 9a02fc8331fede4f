"""The audit of a quantised ONNX file, on the backend that ran it."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from numerics.model.program.nodes import INFO, NodeInfo, origin_of
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.model.program.weights import Weights
from numerics.model.quantised.records import Audit
from numerics.model.runs import Run, Stopped
from numerics.onnx.cut import Traced, edges_of, traced_of
from numerics.onnx.model import OnnxModel, torch_dtype_of
from numerics.onnx.quantised.audit import Auditor
from numerics.onnx.quantised.graph import QuantisedGraph
from numerics.onnx.quantised.runtime import Feeds, GraphFunction
from numerics.runners.backends.base import BackendError
from numerics.runners.backends.onnxruntime import OnnxRuntime
from numerics.runners.runner import Runner
from numerics.runners.sessions.session import FileAuditor, ReplayBackend, Session


def feeds_of(program: Program, sample: Sample) -> Feeds:
    """By the file's names."""
    pairs = zip(program.placeholders, sample.tensors, strict=True)
    return {name: tensor for node, tensor in pairs if (name := origin_of(node).value)}


def file_auditor(
    program: Program,
    serves: Sequence[Sample],
    runner: Runner,
    stack: contextlib.ExitStack,
    host: Session | None,
) -> FileAuditor:
    """For the calls of one build, whose shapes `serves` spans. Its sessions end with `stack`."""
    backend, model = runner.backend, traced_of(program).model

    def opener(other: OnnxModel, entry: str | None) -> GraphFunction:
        own = replace(runner, backend=with_entry(backend, entry)) if entry else runner
        return opened(other, program, serves, own, stack, host)

    can_show = backend.facts.reads_onnx and not isinstance(backend, ReplayBackend)
    auditor = Auditor(
        QuantisedGraph(model),
        opener if can_show else None,
        has_entries=isinstance(backend, OnnxRuntime),
        tf32=runner.options(program).tf32,
    )

    def audit(called: Program, sample: Sample, run: Run) -> Audit:
        outputs = dict(zip(traced_of(called).outputs, run.outputs, strict=False))
        return replace(auditor(feeds_of(called, sample), outputs), is_whole=True)

    return audit


def opened(
    model: OnnxModel,
    program: Program,
    serves: Sequence[Sample],
    runner: Runner,
    stack: contextlib.ExitStack,
    host: Session | None = None,
) -> GraphFunction:
    """Another model with the program's inputs, on the runtime. A call that fails raises `BackendError`."""
    showing = _asking_for_all(program, model)
    plain = Runner(runner.backend, runner.policy, runner.seed, runner.timeout)
    session = stack.enter_context(
        plain.open_beside(host, showing, serves[0], serves if len(serves) > 1 else ())
    )

    def run(feeds: Feeds) -> dict[str, Any]:
        pairs = zip(program.placeholders, serves[0].tensors, strict=True)
        ran = session.run(Sample(tuple(feeds.get(str(origin_of(node).value), x) for node, x in pairs)))
        if isinstance(ran, Stopped):
            raise BackendError(ran.reason)
        return dict(zip(traced_of(showing).outputs, ran.outputs, strict=True))

    return run


def with_entry(backend: Any, entry: str) -> OnnxRuntime:
    """ONNX Runtime with one more of its session entries."""
    key, _, value = entry.partition("=")
    return OnnxRuntime(replace(backend.settings, entries=(*backend.settings.entries, (key, value))))


def _asking_for_all(program: Program, model: OnnxModel) -> Program:
    """A program for a runtime alone, which has the same inputs and stands for each output of `model`."""
    graph, results = fx.Graph(), []
    for node in program.placeholders:
        graph.node_copy(node)
    wanted = {
        str(output.name): dtype for output in model.ir.graph.outputs if (dtype := torch_dtype_of(output))
    }
    for dtype in wanted.values():
        results.append(graph.call_function(torch.ops.aten.empty.memory_format, ([],), {"dtype": dtype}))
        results[-1].meta[INFO] = NodeInfo((dtype,))
    graph.output(tuple(results))
    file = Traced(model, edges_of(graph), tuple(wanted), {}, False)
    return replace(program, graph=graph, weights=Weights(), output_names=tuple(wanted), file=file)
