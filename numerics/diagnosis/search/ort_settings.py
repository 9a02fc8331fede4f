"""A fault that only ONNX Runtime's optimiser brings in, and the least change of settings that avoids it."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from numerics._support.halving import holdouts
from numerics.comparison.one_call import check_backend
from numerics.comparison.reference import Subject
from numerics.comparison.tally import Judged, check_turns
from numerics.diagnosis.locate import boundaries
from numerics.diagnosis.records import Culprit, Diagnosis
from numerics.diagnosis.search.fixes import Verifier
from numerics.reference.judge.records import PASS
from numerics.runners.backends.onnxruntime import OnnxRuntime
from numerics.runners.backends.onnxruntime_settings import LEVELS, PASSES, SessionSettings
from numerics.runners.runner import Executor

_MOST_PASSES = 4


def with_avoiding_settings(diagnosis: Diagnosis, judged: Judged, verify: Verifier) -> Diagnosis:
    backend, subject = judged.executor.backend, judged.turn.subject
    if not isinstance(backend, OnnxRuntime) or not isinstance(subject, Subject):
        return diagnosis
    if diagnosis.avoided_by or all(each.conformant is not False for each in judged.result.outputs):
        return diagnosis

    def under(settings: SessionSettings) -> Executor:
        return replace(judged.executor, backend=OnnxRuntime(settings))

    def passes(settings: SessionSettings) -> bool:
        judged.executor.progress(f"trying onnxruntime{settings}"[:80])
        return check_backend(subject, under(settings), verify.case).result.verdict == PASS

    given = backend.settings
    lower = [replace(given, level=each) for each in list(LEVELS)[: list(LEVELS).index(given.level)]]
    if not (sound := list(itertools.takewhile(passes, lower))):
        return diagnosis
    off = list(PASSES)

    def is_harmless(group: Sequence[str]) -> bool:
        rest = [each for each in off if each not in group]
        if passed := bool(rest) and passes(replace(given, disabled=(*given.disabled, *rest))):
            off[:] = rest
        return passed

    choices = [sound[-1]]
    needed = itertools.islice(holdouts(PASSES, is_harmless), _MOST_PASSES + 1)
    if is_harmless(()) and len(list(needed)) <= _MOST_PASSES:
        choices.insert(0, replace(given, disabled=(*given.disabled, *off)))
    for settings in choices:
        after = check_turns(judged.turns, [under(settings)], verify.case, metrics=verify.metrics)[0][0]
        if after.result.verdict == PASS:
            remedy = _remedy(settings, sound[-1], off)
            note = f"the fault comes from ONNX Runtime's optimiser. Every call passes with {remedy}."
            culprits, notes = tuple(map(_as_rewrite, diagnosis.culprits)), (note, *diagnosis.notes)
            return replace(diagnosis, culprits=culprits, avoided_by=after.result.backend, notes=notes)
    return diagnosis


def _as_rewrite(culprit: Culprit) -> Culprit:
    """An overflow in a fused op can look like one at a boundary, which would not go with the optimiser."""
    if culprit.cause != boundaries.CAUSE:
        return culprit
    return replace(culprit, cause="graph_rewrite", evidence="its result is wrong only once it is optimised")


def _remedy(chosen: SessionSettings, lower: SessionSettings, off: Sequence[str]) -> str:
    level = f"graph_optimization_level = {LEVELS[lower.level]} (level={lower.level})"
    return level if chosen is lower else f"disabled_optimizers={list(off)}, or with {level}"
