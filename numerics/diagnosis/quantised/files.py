"""A quantised ONNX candidate on the bench."""

import contextlib
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from numerics.comparison.calls import Turn
from numerics.comparison.file_audit import feeds_of, opened
from numerics.comparison.reference import Subject
from numerics.comparison.tally import Judged
from numerics.comparison.through_file import FileTurns
from numerics.diagnosis.onnx.writing import with_written
from numerics.diagnosis.quantised.bench import Bench, Ops, Outputs
from numerics.diagnosis.records import Diagnosis, Fix
from numerics.diagnosis.search.fixes import Verifier
from numerics.model.quantised.float_weights import FloatWeights
from numerics.model.quantised.records import Operand, QuantisedOp
from numerics.onnx.cut import traced_of
from numerics.onnx.quantised.graph import QuantisedGraph
from numerics.onnx.quantised.runtime import Feeds
from numerics.onnx.quantised.trials import GraphTrials


class FileBench(Bench):
    def __init__(self, judged: Judged, verify: Verifier, path: Path | None) -> None:
        """`path` is where the mended file goes."""
        assert isinstance(judged.turns, FileTurns)
        assert isinstance(judged.turn.subject, Subject)
        super().__init__(judged, verify, judged.turns.base)
        self._path, self._program = path, judged.turn.subject.source.narrowed
        file, target = traced_of(self._program), self.turns.first.source.original
        self._names = dict(zip(self._program.output_names, file.outputs, strict=True))
        self._trials = GraphTrials(QuantisedGraph(file.model), FloatWeights(target))
        self.ops = [self._trials.described(name) for name in self._trials.graph.ops]
        self._trials.settle_activations(lambda: self.score(self.ops, calls=self.calls[:1]).worst)

    def _feeds(self, turn: Turn) -> Feeds:
        assert isinstance(turn.subject, Subject)
        return feeds_of(self._program, self._program.feed(turn.subject.source.call.sample))

    def _in_order(self, turn: Turn, given: Mapping[str, Any]) -> Outputs:
        assert isinstance(turn.subject, Subject)
        lineage = turn.subject.prepared_for(self.judged.executor)[1].lineage
        return [
            given[self._names[name]].to(each.dtype) if name in self._names else None
            for name, each in lineage.items()
        ]

    def run(self, turn: Turn, kept: Ops, coarse: Ops = ()) -> Outputs:
        return self._in_order(turn, self._trials.run(self._feeds(turn), _nodes(kept), _nodes(coarse)))

    def operands(self, turn: Turn) -> dict[QuantisedOp, list[Operand]]:
        found = self._trials.operands(self._feeds(turn))
        return {op: found.get(op.node, []) for op in self.ops}

    def passes_as_shipped(self, kept: Ops) -> bool:
        executor, samples = self.judged.executor, self.turns.samples
        if not executor.backend.facts.reads_onnx:
            return True
        given = samples.spanning(samples.families[0]) if samples else [self.turns.first.source.call.sample]
        with (
            contextlib.ExitStack() as stack,
            contextlib.suppress(RuntimeError),
        ):  # The full check will say why.
            model, serves = self._trials.fixed(_nodes(kept)), list(map(self._program.feed, given))
            run = opened(model, self._program, serves, executor, stack)
            return self.scored(
                [(turn, self._in_order(turn, run(self._feeds(turn)))) for turn in self.calls]
            ).passed
        return True

    def verified(self, diagnosis: Diagnosis, fix: Fix, kept: Ops) -> tuple[Diagnosis, Ops]:
        model, judged = self._trials.fixed(_nodes(kept)), replace(self.judged, turns=self.turns)
        with tempfile.TemporaryDirectory() as folder:
            path = self._path or Path(folder, "mended.onnx")
            found = with_written(replace(diagnosis, fix=fix), model, judged, self.verify, path)
        if self._path is None:
            notes = tuple(each.replace(str(path), "the mended file") for each in found.notes)
            after = found.fix and replace(
                found.fix, after=replace(found.fix.after, candidate=judged.result.candidate)
            )
            found = replace(found, written=(), notes=notes, fix=after)
        reason = str(found.fix and found.fix.after.reason)
        return found, [op for op in self.ops if f" in {op.node}: " in reason]

    def notes(self) -> list[str]:
        lost, closed = sorted(self._trials.lost), self._trials.graph.closed()
        return [
            *[f"the float model has no weight like that of {', '.join(lost[:5])}, so it stays quantised."]
            * bool(lost),
            *[f"{', '.join(closed[:5])} cannot be left in float here, and is not ranked."] * bool(closed),
        ]


def _nodes(ops: Ops) -> set[str]:
    return {op.node for op in ops}
