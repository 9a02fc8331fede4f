"""One result for all the calls of one runner."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from numerics.model.program.sample import Sample
from numerics.reference.judge.claims import concluded, failing, output_claim
from numerics.reference.judge.decoding import Decoded, with_decoding
from numerics.reference.judge.metrics import Metric, Scores
from numerics.reference.judge.records import PASS, PRECISION, Result, SampleResult, Unchecked


class Summary:
    """Takes the results of calls one at a time, and keeps only a row of each."""

    def __init__(self, metrics: Sequence[Metric] = (), waivers: Sequence[str] = ()) -> None:
        self.scores, self._waivers = Scores(metrics), waivers
        self.given: list[SampleResult] = []
        self.made_up: list[SampleResult] = []
        self.unchecked: list[Unchecked] = []
        self._empty: list[Unchecked] = []
        """Outputs that were empty on some call. They are checked if any other call fills them."""
        self._filled: set[str] = set()
        self.notes: list[str] = []
        self._worst: tuple[Result, str, bool] | None = None
        self._decoded: Decoded | None = None

    def add(self, result: Result, name: str, sample: Sample, is_made_up: bool = False) -> bool:
        """Count one call. Says whether it is now the worst. One of ours is so only by a worse verdict."""
        times = {kind: result.seconds[kind] for kind in ("first_call", "steady") if kind in result.seconds}
        row = SampleResult(result.verdict, result.relative_l2, name, sample.shapes, times)
        (self.made_up if is_made_up else self.given).append(row)
        self.notes += result.notes
        self.scores.inputs = self.scores.inputs if is_made_up else sample.tensors
        empty = {output_claim(output.name) for output in result.outputs if output.is_empty}
        self._filled |= {output_claim(output.name) for output in result.outputs} - empty
        for claim in result.unchecked:
            (self._empty if claim.item in empty else self.unchecked).append(claim)
        if self._worst:
            worst, *_ = self._worst
            if result.severity <= worst.severity or (is_made_up and result.verdict == worst.verdict):
                return False
        self._worst = result, name, is_made_up
        return True

    def add_decoding(self, decoded: Decoded, logits: tuple[Tensor, Tensor] | None) -> bool:
        """Count the steps from one prompt, with their logits and the truth's. Says if they are the worst."""
        self.unchecked = sorted([*self.unchecked, *decoded.unchecked], key=lambda claim: claim.waived)
        if logits:
            self.scores.add_steps(*logits)
        if is_worst := self._decoded is None or decoded.severity > self._decoded.severity:
            self._decoded = decoded
        return is_worst

    def result(self) -> Result:
        """The worst call's, with the metrics' bounds and every call's unchecked claims."""
        assert self._worst is not None
        result, name, is_made_up = self._worst
        if result.reason and (is_made_up or len(self.given) > 1):
            result = replace(result, reason=f"on {name}, {result.reason}")
        if self._decoded and result.stage == "compare":
            result = with_decoding(result, self._decoded)
        if result.stage == "compare" and (missed := self.scores.failures()):
            result = failing(result, "; ".join(missed), PRECISION)
        empty = [claim for claim in self._empty if claim.item not in self._filled]
        final = concluded(replace(result, unchecked=()), [*self.unchecked, *empty], self._waivers)
        notes = [*(self._decoded.notes if self._decoded else ()), *self.scores.notes(), *self.notes]
        return replace(
            final,
            reason=result.reason if final.verdict == result.verdict != PASS else final.reason,
            samples=tuple(self.given),
            made_up=tuple(self.made_up),
            metrics=self.scores.values(),
            notes=tuple(dict.fromkeys(notes)),
        )
