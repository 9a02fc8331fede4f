"""Leaving ops of a quantised ONNX candidate in float."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from numerics.comparison.calls import Call
from numerics.comparison.checker import RunnerResult
from numerics.comparison.reference import Reference
from numerics.diagnosis.onnx.writing import with_written
from numerics.diagnosis.quantised.knobs import Ops, Outputs, QuantiserKnobs
from numerics.diagnosis.records import Diagnosis, Fix
from numerics.diagnosis.search.fixes import Verifier
from numerics.diagnosis.search.limits import Budget
from numerics.model.quantised.float_weights import FloatWeights
from numerics.model.quantised.records import Operand, QuantisedOp
from numerics.onnx.cut import traced_of
from numerics.onnx.quantised.graph import QuantisedGraph
from numerics.onnx.quantised.runtime import Feeds
from numerics.onnx.quantised.trials import GraphTrials
from numerics.runners.backends.base import BackendError
from numerics.runners.sessions.quantised_files import feeds_of, opened


class FileKnobs(QuantiserKnobs):
    """Trials compute the graph here, and the fix is checked from a file on the runtime."""

    def __init__(self, judged: RunnerResult, verify: Verifier, budget: Budget, path: Path | None) -> None:
        """`path` is where the mended file goes."""
        assert isinstance(judged.call.reference, Reference)
        super().__init__(judged, verify, budget)
        self._path, self._program = path, judged.call.reference.source.narrowed
        file, target = traced_of(self._program), self.verify.calls.first.source.original
        self._names = dict(zip(self._program.output_names, file.outputs, strict=True))
        self._trials = GraphTrials(QuantisedGraph(file.model), FloatWeights(target))
        self.ops = [self._trials.described(name) for name in self._trials.graph.ops]
        self._trials.settle_activations(lambda: self.score(self.ops, calls=self.cached[:1]).error)

    def _feeds(self, call: Call) -> Feeds:
        assert isinstance(call.reference, Reference)
        return feeds_of(self._program, self._program.feed(call.reference.source.target.sample))

    def _in_order(self, call: Call, given: Mapping[str, Any]) -> Outputs:
        assert isinstance(call.reference, Reference)
        lineage = call.reference.prepared_for(self.judged.runner).expectation.lineage
        return [
            given[self._names[name]].to(other.dtype) if name in self._names else None
            for name, other in lineage.items()
        ]

    def run(self, call: Call, kept: Ops, coarse: Ops = ()) -> Outputs:
        return self._in_order(call, self._trials.run(self._feeds(call), _nodes(kept), _nodes(coarse)))

    def operands(self, call: Call) -> dict[QuantisedOp, list[Operand]]:
        found = self._trials.operands(self._feeds(call))
        return {op: found.get(op.node, []) for op in self.ops}

    def passes_on_the_runtime(self, kept: Ops) -> bool:
        runner, samples = self.judged.runner, self.verify.calls.samples
        if not runner.backend.facts.reads_onnx:
            return True
        given = (
            samples.spanning(samples.families[0])
            if samples
            else [self.verify.calls.first.source.target.sample]
        )
        with (
            contextlib.ExitStack() as stack,
            contextlib.suppress(BackendError),
        ):  # The full check will say why.
            model, serves = self._trials.fixed(_nodes(kept)), list(map(self._program.feed, given))
            run = opened(model, self._program, serves, runner, stack)
            return self.scored(
                [(call, self._in_order(call, run(self._feeds(call)))) for call in self.cached]
            ).passed
        return True

    def verified(self, diagnosis: Diagnosis, fix: Fix, kept: Ops) -> tuple[Diagnosis, Ops]:
        model = self._trials.fixed(_nodes(kept))
        found = with_written(replace(diagnosis, fix=fix), model, self.judged.runner, self.verify, self._path)
        wrong = found.fix.after.details.get("kernel_faults", ()) if found.fix else ()
        return found, [op for op in self.ops if op.node in wrong]

    def left_quantised(self) -> tuple[list[str], list[str]]:
        return sorted(self._trials.lost), self._trials.graph.closed()


def _nodes(ops: Ops) -> set[str]:
    return {op.node for op in ops}
