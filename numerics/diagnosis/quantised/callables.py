"""A quantised torch candidate on the bench."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from numerics._support.formats.quantised import QUANTISED
from numerics._support.torch_internals.dynamo import Restraint
from numerics.comparison.alignment import aligned
from numerics.comparison.caller import shipment_of
from numerics.comparison.calls import Turn
from numerics.comparison.reference import Subject
from numerics.comparison.tally import Judged, check_turns
from numerics.diagnosis.quantised.bench import Bench, Ops, Outputs
from numerics.diagnosis.records import Diagnosis, Fix
from numerics.diagnosis.search.fixes import Verifier
from numerics.model.quantised.eager.trials import CallableTrials
from numerics.model.quantised.records import Audit, Operand, QuantisedOp
from numerics.model.runs import Ran, Stopped
from numerics.reference.judge.records import PASS
from numerics.runners.backends.base import Shipping
from numerics.runners.candidates.builder import Built
from numerics.runners.sessions.callables import ShippedSession


class TrialError(Exception):
    """The candidate does not run with its ops in float."""


class Rebuilt:
    """The candidate, built again in this process, where its calls can be followed."""

    def __init__(self, judged: Judged) -> None:
        backend, source = judged.executor.backend, judged.turns.first.source
        assert isinstance(backend, Shipping)
        shipment = shipment_of(judged.executor, judged.turns, source.original, Restraint())
        self._shipment = replace(shipment, is_quantised=False)
        built = ShippedSession(backend, self._shipment, judged.executor.progress).built()
        if isinstance(built, Stopped):
            raise TrialError(built.reason)
        self.built = built
        self.trials = CallableTrials(
            built, source.call.model, source.original, judged.result.dtype in QUANTISED
        )

    def call(self, function: Callable[..., Any], turn: Turn, is_audited: bool = False) -> Ran:
        shipment = replace(self._shipment, is_quantised=is_audited)
        ran = ShippedSession(Built(function), shipment, lambda stage: None).run(turn.sample)
        if isinstance(ran, Stopped):
            raise TrialError(ran.reason)
        return ran

    def ops(self, turn: Turn, in_float: bool = False) -> dict[QuantisedOp, list[Operand]]:
        self.call(self.trials.variant(lambda op: in_float), turn)
        return self.trials.operands

    def audit(self, turn: Turn) -> Audit | None:
        with contextlib.suppress(TrialError), torch.compiler.set_stance("force_eager"):
            return self.call(self.built, turn, is_audited=True).audit
        return None


class CallableBench(Bench):
    def __init__(self, judged: Judged, verify: Verifier, rebuilt: Rebuilt) -> None:
        super().__init__(judged, verify, judged.turns)
        self._rebuilt, self._trials = rebuilt, rebuilt.trials
        self.ops = list(dict.fromkeys(op for turn in self.calls for op in rebuilt.ops(turn)))

    def run(self, turn: Turn, kept: Ops, coarse: Ops = ()) -> Outputs:
        assert isinstance(turn.subject, Subject)
        variant = self._trials.variant(set(kept).__contains__, coarse)
        program = turn.subject.prepared_for(self.judged.executor)[1].program
        return aligned(self._rebuilt.call(variant, turn), turn.subject, program, Built(variant)).outputs

    def operands(self, turn: Turn) -> dict[QuantisedOp, list[Operand]]:
        return self._rebuilt.ops(turn, in_float=True)

    def verified(self, diagnosis: Diagnosis, fix: Fix, kept: Ops) -> tuple[Diagnosis, Ops]:
        mended = Built(self._trials.variant(set(kept).__contains__))
        mended.name = self.judged.executor.backend.name
        executor = replace(self.judged.executor, backend=mended)
        (after,), _ = check_turns(self.turns, [executor], self.verify.case, metrics=self.verify.metrics)
        fix = replace(
            fix,
            after=after.result,
            verified=after.result.verdict == PASS,
            skip=self._trials.modules_of(kept),
        )
        audit = after.checked.ran.audit if isinstance(after.checked.ran, Ran) else None
        return replace(diagnosis, fix=fix), [each.op for each in audit.departures] if audit else []

    def notes(self) -> list[str]:
        lost, unknown = sorted(op.node for op in self._trials.lost), sorted(self._trials.unknown)
        return [
            *[f"the float model has no weight like that of {', '.join(lost[:5])}, so it stays quantised."]
            * bool(lost),
            *[f"{', '.join(unknown)} cannot be left in float here, and is not ranked."] * bool(unknown),
        ]
