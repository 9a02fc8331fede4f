"""Where a file's graph parts from its model's, with both in float64 so that no runtime plays a part."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, fx

from numerics._support.formats.rounding import roundoff
from numerics.comparison.checker import RunnerResult
from numerics.comparison.onnx_candidate import FileReference
from numerics.diagnosis.locate.culprits import culprit
from numerics.diagnosis.locate.node_names import with_node_names
from numerics.diagnosis.locate.suspects import Suspect, computes
from numerics.diagnosis.records import Culprit, Diagnosis
from numerics.model.program.nodes import info, is_op, op_of, source_of
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.reference.judge.measure import measure
from numerics.reference.judge.records import EXPORT
from numerics.reference.truth import WideInterpreter

CAUSE = "wrong_export"
_Figures = dict[fx.Node, Tensor]


def diagnose_export(blank: Diagnosis, judged: RunnerResult) -> Diagnosis:
    reference, result = judged.call.reference, judged.result
    notes = (f"{result.backend} is not to blame for it, and no choice of dtypes mends it.",)
    if not isinstance(reference, FileReference):
        return replace(blank, notes=notes)
    name = next(output.name for output in result.outputs if output.blame == EXPORT)
    found = replace(blank, culprits=_culprits(reference, name), notes=notes)
    return with_node_names(found, reference.source.narrowed)


def _culprits(reference: FileReference, name: str) -> tuple[Culprit, ...]:
    """The first node on the way to this output from which no value of the model's comes back.

    Values are known by figures that no reshaping changes, since an exporter lays them out anew.
    """
    (file, sample), target = reference.source.unrounded(0), reference.target
    model = target.source.original
    exact, truth = reference.unrounded(0).outputs[name].value, reference.truth.outputs[name].value
    gap = measure(exact, truth).relative_l2 if exact.shape == truth.shape else 1.0
    limit = min(1e-3, max(gap / 1000, 2 * roundoff(file.dtype)))
    ours, theirs = _figures(file, sample), _figures(model, target.sample)
    nodes = _astray(file.outputs[file.output_names.index(name)], ours, theirs, limit)
    others = _astray(model.outputs[model.output_names.index(name)], theirs, ours, limit)
    if not nodes:
        return ()
    other = next(iter(others), None)
    alike = (source for source in nodes if other and info(source).module == info(other).module)
    node = next(alike, nodes[0])
    text = "in float64, the file's values are the model's up to this node, and no longer after it"
    text += f"; the model goes on with {op_of(other)}" if other else ""
    found = culprit(Suspect(node, CAUSE, text, gap), confirmed=False)
    if other and (info(other).file or not found.module) and not found.file:
        found = replace(found, module=info(other).module, file=info(other).file, line=info(other).line)
    return (found,)


def _figures(program: Program, sample: Sample) -> _Figures:
    found, fed = {}, set[fx.Node]()
    for node, values in WideInterpreter(program).steps(program, sample.tensors):
        if node.op == "placeholder" or not fed.isdisjoint(node.all_input_nodes):
            fed.add(node)
            if isinstance(value := values.get(node), Tensor) and value.numel() and not value.is_complex():
                data = value.double().nan_to_num(0, 0, 0)
                sizes = data.square().mean().sqrt(), data.abs().mean(), data.mean(), data.max(), data.min()
                found[node] = torch.stack(sizes)
    return found


def _astray(output: fx.Node, own: _Figures, others: _Figures, limit: float) -> list[fx.Node]:
    """In order, with those that only move values last."""
    table = torch.stack(list(others.values())) if others else torch.empty(0, 5)

    def is_known(node: fx.Node) -> bool:
        return node in own and bool(
            ((table - own[node]).abs() <= limit * (own[node].abs() + own[node][0])).all(1).any()
        )

    def behind(starts: Iterable[fx.Node]) -> set[fx.Node]:
        found, pending = set[fx.Node](), list(starts)
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += node.all_input_nodes
        return found

    way = behind([output])
    astray = sorted(source_of(node) for node in (way & own.keys()) - behind(filter(is_known, way)))
    last = ([source_of(output)]) if (is_op(source_of(output))) else []
    return [*filter(computes, astray), *filter(is_op, astray), *last]
