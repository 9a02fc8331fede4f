"""A fault that only ONNX Runtime's optimiser brings in, and the least change of settings that avoids it."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace

from numerics.comparison.check import check_reference
from numerics.comparison.checker import RunnerResult
from numerics.comparison.reference import Reference
from numerics.diagnosis.locate import boundaries
from numerics.diagnosis.records import Culprit, Diagnosis
from numerics.diagnosis.search.fixes import Verifier
from numerics.diagnosis.search.limits import Budget
from numerics.diagnosis.search.minimise import Knobs, Outcome, minimise
from numerics.reference.judge.records import PASS, RUNTIME
from numerics.runners.backends.onnxruntime import OnnxRuntime
from numerics.runners.backends.onnxruntime_settings import LEVELS, PASSES, SessionSettings
from numerics.runners.runner import Runner

_MOST_PASSES = 4


class PassKnobs(Knobs[str]):
    """Passes of ONNX Runtime's optimiser to leave out."""

    def __init__(self, reference: Reference, runner: Runner, given: SessionSettings, budget: Budget) -> None:
        super().__init__(budget, runner.progress)
        self._reference, self._runner, self._given = reference, runner, given

    def settings(self, chosen: Collection[str]) -> SessionSettings:
        return replace(
            self._given, disabled=(*self._given.disabled, *(name for name in PASSES if name in chosen))
        )

    def under(self, settings: SessionSettings) -> Outcome:
        runner = replace(self._runner, backend=OnnxRuntime(settings))
        return Outcome.of(check_reference(self._reference, runner, "").result)

    def trial(self, chosen: frozenset[str]) -> Outcome:
        return self.under(self.settings(chosen))


def with_avoiding_settings(
    diagnosis: Diagnosis, judged: RunnerResult, verify: Verifier, budget: Budget
) -> Diagnosis:
    backend, reference = judged.runner.backend, judged.call.reference
    if not isinstance(backend, OnnxRuntime) or not isinstance(reference, Reference):
        return diagnosis
    if diagnosis.avoided_by or judged.result.blame != RUNTIME:
        return diagnosis
    given = backend.settings
    knobs = PassKnobs(reference, judged.runner, given, budget)
    lower = [replace(given, level=level) for level in list(LEVELS)[: list(LEVELS).index(given.level)]]
    if not (sound := list(itertools.takewhile(lambda settings: knobs.under(settings).passed, lower))):
        return diagnosis
    off = minimise(knobs, list(PASSES), _MOST_PASSES + 1).kept if knobs(PASSES).passed else frozenset(PASSES)
    choices = [knobs.settings(off), sound[-1]] if len(off) <= _MOST_PASSES else [sound[-1]]
    for settings in choices:
        after = verify.check(replace(judged.runner, backend=OnnxRuntime(settings))).result
        if after.verdict == PASS:
            remedy = _remedy(settings, sound[-1], [name for name in PASSES if name in off])
            note = f"the fault comes from ONNX Runtime's optimiser. Every call passes with {remedy}."
            culprits, notes = tuple(map(_as_rewrite, diagnosis.culprits)), (note, *diagnosis.notes)
            return replace(diagnosis, culprits=culprits, avoided_by=after.backend, notes=notes)
    return diagnosis


def _as_rewrite(culprit: Culprit) -> Culprit:
    """An overflow in a fused op can look like one at a boundary, which would not go with the optimiser."""
    if culprit.cause != boundaries.CAUSE:
        return culprit
    return replace(culprit, cause="graph_rewrite", evidence="its result is wrong only once it is optimised")


def _remedy(chosen: SessionSettings, lower: SessionSettings, off: Sequence[str]) -> str:
    level = f"graph_optimization_level = {LEVELS[lower.level]} (level={lower.level})"
    return level if chosen is lower else f"disabled_optimizers={list(off)}, or with {level}"
