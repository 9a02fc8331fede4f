"""A candidate, which has no graph of ours. One that runs eagerly is followed, and any other is guessed at."""

import contextlib
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from numerics._support.formats.floats import HALVES
from numerics._support.formats.precision import Precision
from numerics.comparison.check import CheckedCall, check_reference
from numerics.comparison.checker import RunnerResult
from numerics.comparison.reference import NoReferenceError, Reference
from numerics.diagnosis.locate.culprits import culprit
from numerics.diagnosis.locate.parting.eager import Pair, paired
from numerics.diagnosis.locate.parting.saved import first_wrong
from numerics.diagnosis.locate.scan import Scanner
from numerics.diagnosis.records import Diagnosis
from numerics.diagnosis.search.limits import Limits
from numerics.model.capture.capture import CaptureError
from numerics.model.runs import Run
from numerics.model.source import Source
from numerics.reference.judge.records import FAIL
from numerics.runners.backends.registry import find_backend

_STAND_INS = ("cpu", "sim:pytorch-cuda", "sim:tensorrt")
_MOST_HAZARDS = 5
_SAME_ERROR = 0.5
"""A stand-in that explains all but this share of the candidate's error has the same error."""
_LIKE_SIZE = 3.0


def diagnose_black_box(
    blank: Diagnosis, judged: RunnerResult, reference: Reference, limits: Limits
) -> Diagnosis:
    runner, run, pair = judged.runner, judged.checked.run, paired(judged, reference)
    if isinstance(pair, Pair) and not pair.narrower and (found := pair.diagnose(blank, limits)):
        return found
    reproduced = _reproduction(judged, reference)
    if not reproduced and (narrower := _undeclared(judged, reference)):
        reference, reproduced = narrower
    if (
        isinstance(pair, Pair)
        and not reproduced
        and (found := pair.diagnose(blank, limits, with_rounding=True))
    ):
        note = (
            f"it has products in {pair.narrower}, and is judged as {judged.result.dtype}. "
            f"If that is meant, give --dtype {pair.narrower}, so that its rounding is not taken for a fault."
        )
        return found.noting(note) if pair.narrower else found
    tried = (
        f"no simulation reproduces its error in {judged.result.dtype}: {', '.join(_STAND_INS)} were tried."
    )
    program = reference.prepared_for(runner).rewritten.program
    hazards = Scanner(program, reference, runner.policy).without_backend().suspects
    hazards.sort(key=lambda other: -other.size)
    own = f"these are the model's own hazards in {program.dtype}, and none is confirmed"
    own = own if hazards else f"the model has no hazard of its own in {program.dtype}"
    why = f"cannot be followed, since {pair}" if isinstance(pair, str) else "was not seen to leave the target"
    notes = [f"{runner.backend.name} {why}: {own}."]
    gate = runner.policy.tables[f"gate.{program.dtype}.relative_l2"].value
    if isinstance(run, Run) and (parted := first_wrong(run.exposed, program, reference, gate, limits.memory)):
        suspect, between = parted
        near = [replace(hazard, evidence=f"{hazard.evidence}; {suspect.evidence}") for hazard in hazards]
        hazards = [other for other in near if between.intersection(other.nodes)] or [suspect]
        notes = [f"{runner.backend.name} cannot be mended here, so nothing is confirmed: {suspect.evidence}."]
    culprits = tuple(culprit(hazard, confirmed=False) for hazard in hazards[:_MOST_HAZARDS])
    return replace(blank, culprits=culprits, notes=(*notes, reproduced or tried))


def _undeclared(judged: RunnerResult, reference: Reference) -> tuple[Reference, str] | None:
    """The model under the autocast or the cast that gives a float32 candidate's error, if one does."""
    source, runner = reference.source, replace(judged.runner, backend=find_backend("cpu"))
    ways = [*(Precision(autocast=name) for name in HALVES), *map(Precision, HALVES)]
    for precision in ways if source.dtype == "float32" and not source.original.file else ():
        with contextlib.suppress(CaptureError, NoReferenceError):
            target = replace(source.target, autocast=precision.autocast)
            narrower = Reference(Source(target, precision, source.seed, source.eager, source.rejection))
            if _has_its_error(check_reference(narrower, runner, judged.result.case), judged, reference):
                text = f"it errs as the model does on cpu with {_flag(narrower)}. Give that to declare it"
                return narrower, f"{text}, and diagnose with --backend cpu for a fix."
    return None


def _flag(reference: Reference) -> str:
    source = reference.source
    return f"--autocast {source.target.autocast}" if source.target.autocast else f"--dtype {source.dtype}"


def _has_its_error(checked: CheckedCall, judged: RunnerResult, reference: Reference) -> bool:
    ours, theirs, truths = checked.outputs(), judged.checked.outputs(), reference.truth.outputs
    failed = [output.name for output in judged.result.outputs if output.verdict == FAIL]
    return bool(failed) and all(_errs_alike(ours.get(n), theirs.get(n), truths[n].value) for n in failed)


def _reproduction(judged: RunnerResult, reference: Reference) -> str | None:
    alike = None
    for name in _STAND_INS:
        runner = replace(judged.runner, backend=find_backend(name))
        checked = check_reference(reference, runner, judged.result.case)
        if checked.result.verdict != FAIL:
            continue
        figure = f"({checked.result.basis}, relative L2 {checked.result.relative_l2:.3g})"
        advice = f"Diagnose with --backend {name} {_flag(reference)} for a fix."
        if _has_its_error(checked, judged, reference):
            return f"a simulation reproduces its error: {name} {figure}. {advice}"
        if (
            1 / _LIKE_SIZE
            <= checked.result.relative_l2 / (judged.result.relative_l2 or torch.inf)
            <= _LIKE_SIZE
        ):
            alike = (
                alike
                or f"a simulation reproduces the size of its error, not the values: {name} {figure}. {advice}"
            )
    return alike


def _errs_alike(ours: Any, theirs: Any, truth: Tensor) -> bool:
    if not all(isinstance(value, Tensor) and value.shape == truth.shape for value in (ours, theirs)):
        return False
    ours, theirs, finite = ours.to(truth.dtype), theirs.to(truth.dtype), theirs.isfinite()
    if not torch.equal(finite, truth.isfinite()) or not truth.is_floating_point():
        return torch.equal(ours.isfinite(), finite) and (
            truth.is_floating_point() or torch.equal(ours, theirs)
        )
    return bool((ours - theirs)[finite].norm() <= _SAME_ERROR * (theirs - truth)[finite].norm())
