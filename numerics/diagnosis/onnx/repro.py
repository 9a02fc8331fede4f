"""The smallest cut of an ONNX graph that shows a fault, with its inputs."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from torch import fx

from numerics._support.files import write_atomically
from numerics._support.ledger import note_written
from numerics._support.output_kinds import ONNX_REPRO, inputs_of
from numerics._support.outputs import check_replaceable
from numerics.comparison.check import check
from numerics.diagnosis.deploy.repro import inputs_path, on_true_inputs, regions
from numerics.diagnosis.locate.shadow import uncast
from numerics.diagnosis.records import Culprit
from numerics.diagnosis.search.search import Search
from numerics.model.inputs.polygraphy import inputs_json
from numerics.model.program.files import CutError
from numerics.model.program.nodes import origin_of
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.onnx.cut import traced_of
from numerics.onnx.model import OnnxModel
from numerics.reference.expectation import Expectation
from numerics.reference.judge.records import FAIL
from numerics.reference.truth import Truth


def write_graph(path: Path, culprits: Sequence[Culprit], search: Search) -> None:
    """Write the first cut that is seen to fail by itself, or else the whole graph."""
    reference, runner = search.trials.reference, search.trials.runner
    for nodes in _cuts(culprits, search):
        runner.progress(f"trying a repro of {len(nodes)} ops")
        piece, inputs, _ = on_true_inputs(nodes, search)
        try:
            model, _ = traced_of(piece).cut(piece.graph)
        except CutError:
            continue
        truth = Truth.of(uncast(piece, reference.source.original), inputs)
        if (
            check(Expectation(piece, inputs, truth, runner.policy, runner.seed), runner).result.verdict
            == FAIL
        ):
            return _write(path, model, piece, inputs)
    whole = search.trials.unmended
    return _write(path, traced_of(whole.program).model, whole.program, whole.sample)


def _cuts(culprits: Sequence[Culprit], search: Search) -> Iterator[list[fx.Node]]:
    """Ever larger runs of whole nodes, short of the graph."""
    suspects = {suspect.node.name: suspect for suspect in (*search.scan.suspects, *search.found_by_bisecting)}
    computed = [node for node in search.program.nodes if node.op == "call_function"]
    for nodes in regions(search.program, suspects.get(culprits[0].node) if culprits else None):
        names = {origin_of(node).outer for node in nodes}
        if len(whole := [node for node in computed if origin_of(node).outer in names]) < len(computed):
            yield whole


def _write(path: Path, model: OnnxModel, program: Program, inputs: Sample) -> None:
    fed = dict(zip((origin_of(node).value for node in program.placeholders), inputs.tensors, strict=True))
    check_replaceable(beside := inputs_path(path), inputs_of(path))  # By the graph that lies there now.
    model.write(path, ONNX_REPRO)
    write_atomically(beside, inputs_json([{name: fed[name] for name in model.input_names}]))
    note_written(beside)
