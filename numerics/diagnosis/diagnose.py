"""`diagnose`: from a failing comparison to its culprits and a verified fix."""

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from torch import Tensor

from numerics._support.errors import NumericsError
from numerics._support.formats.floats import HALVES
from numerics._support.formats.precision import AS_IS
from numerics._support.ledger import guarding_files
from numerics._support.output_kinds import ONNX_FIX, ONNX_REPRO, POLICY_FIX, REPRO, REPRO_DATA, inputs_of
from numerics._support.outputs import claim, write_output
from numerics._support.time_limits import DeadlineReached, deadline
from numerics.comparison.calls import Calls
from numerics.comparison.checker import RunnerResult
from numerics.comparison.compare import run_comparison
from numerics.comparison.request import Options, Request
from numerics.comparison.targets import given_target, is_onnx, require_onnx
from numerics.diagnosis.components import diagnose_components
from numerics.diagnosis.deploy.repro import data_path, inputs_path, with_repro_note
from numerics.diagnosis.explored import with_found_calls
from numerics.diagnosis.locate.fused_kernels import with_kernels
from numerics.diagnosis.on_graph import Listener
from numerics.diagnosis.quantised.diagnose import is_quantised
from numerics.diagnosis.records import FILE, Diagnosis
from numerics.diagnosis.search.fixes import Verifier
from numerics.diagnosis.search.limits import Limits
from numerics.diagnosis.strategies import Failure, diagnose_result
from numerics.model.program.locations import calling_line
from numerics.model.saved_graph import SavedGraph
from numerics.model.target import Target, case_name
from numerics.model.watching.components import WatchedProgram
from numerics.reference.judge.records import FAIL, PASS
from numerics.runners.backends.registry import BackendLike


def diagnose(
    model: Any,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backend: BackendLike | None = None,
    case: str | None = None,
    fix: str | os.PathLike[str] | None = None,
    memory_budget: float | None = None,
    search_time: float | None = None,
    trials: int | None = None,
    **options: Unpack[Options],
) -> Diagnosis:
    """Compare on one backend or candidate and, if that fails, find the culprits and the smallest fix.

    `memory_budget` is the MiB of intermediate values to hold at once. `trials` bounds those that only
    confirm a culprit or shrink the fix, and `search_time` the seconds of the whole search. `fix` is a file to
    write a verified fix to: a policy, or the mended model if its name ends in `.onnx`. The rest is as for
    `compare`.
    """
    path = Path(fix) if fix else None
    with guarding_files():
        request, limits = Request.of(backend, **options), Limits.of(memory_budget, search_time, trials)
        claim_files(path, None)
        with request.loading(case_name(model)):
            target = given_target(model, args, kwargs, request.seed)
        if isinstance(target, Target):
            target = replace(target, origin=target.origin or calling_line())
        return run_diagnosis(target, request, case or case_name(model), limits, path)


def claim_files(fix: Path | None, repro: Path | None) -> None:
    """Refuse now a fix or a repro that would replace a file of the user's, or whose side file would."""
    if fix:
        if is_onnx(fix):
            require_onnx(fix)
        claim(fix, ONNX_FIX if is_onnx(fix) else POLICY_FIX)
    if repro and is_onnx(repro):
        require_onnx(repro)
        claim(repro, ONNX_REPRO)
        claim(inputs_path(repro), inputs_of(repro))
    elif repro:
        claim(repro, REPRO)
        claim(data_path(repro), REPRO_DATA)


def run_diagnosis(
    target: Target | WatchedProgram,
    request: Request,
    case: str,
    limits: Limits,
    fix: Path | None = None,
    repro: Path | None = None,
    tell: Listener = lambda _: None,
) -> Diagnosis:
    """`fix` and `repro` are the files to write."""
    folder = None if is_onnx(fix) else fix and fix.parent
    diagnose_model = functools.partial(_diagnose_model, case, limits, folder)
    if isinstance(target, WatchedProgram):
        return diagnose_components(target, request, case, diagnose_model, fix, repro, tell)
    return diagnose_model(target, request, fix, repro, tell)


def _diagnose_model(
    case: str,
    limits: Limits,
    folder: Path | None,
    target: Target,
    request: Request,
    fix: Path | None,
    repro: Path | None,
    tell: Listener,
) -> Diagnosis:
    """`folder` is where a policy of the fix will lie."""
    request, make_file = _towards_files(target, request, fix, repro)
    found: list[Diagnosis] = []
    so_far: list[Diagnosis] = []

    def listen(diagnosis: Diagnosis) -> None:
        so_far[:] = [diagnosis]
        tell(diagnosis)

    def diagnosed(worst: RunnerResult, verify: Verifier) -> Diagnosis:
        diagnosis = with_kernels(diagnose_result(Failure(worst, verify, limits, repro, fix, listen)), worst)
        if diagnosis.fix and diagnosis.fix.policy and diagnosis.fix.deployed_by == FILE and not is_onnx(fix):
            from numerics.diagnosis.onnx.writing import with_fixed_file

            diagnosis = with_fixed_file(diagnosis, worst, verify, None)
        return _with_written_fix(diagnosis, worst, verify, fix) if fix else diagnosis

    def visit(calls: Calls, outcomes: Sequence[RunnerResult]) -> None:
        worst = max(outcomes, key=lambda outcome: outcome.result.severity)
        verify = Verifier(worst.calls, case, folder)
        so_far.append(
            Diagnosis(case, request.policy.name, request.seed, worst.result.verdict, (worst.result,))
        )
        try:
            with deadline(limits.clock.left() if worst.result.verdict == FAIL else math.inf):
                found.append(with_found_calls(worst, verify, diagnosed))
        except DeadlineReached:
            note = f"the search time of {limits.clock.seconds:g} s ran out, and this is what had been found."
            cut_short = with_fix_so_far(replace(so_far[0], results=(worst.result,)), fix).noting(note)
            cut_short = replace(cut_short, no_repro="the search time ran out first") if repro else cut_short
            is_lacking = fix and not cut_short.written
            found.append(cut_short.noting(f"{fix} was not written.") if is_lacking else cut_short)

    comparison = run_comparison(target, request, case, visit, make_file)
    blank = Diagnosis(case, comparison.policy, request.seed, comparison.verdict, comparison.results[:1])
    diagnosis = replace(found[0] if found else blank, warnings=comparison.warnings)
    return with_repro_note(diagnosis, repro) if repro else diagnosis


def with_fix_so_far(diagnosis: Diagnosis, path: Path | None) -> Diagnosis:
    """Write the fix of a search that was stopped, if that is a policy and has been verified."""
    if not (path and diagnosis.fix and diagnosis.fix.verified and diagnosis.fix.policy) or is_onnx(path):
        return diagnosis
    write_output(path, POLICY_FIX, diagnosis.fix.policy)
    return replace(diagnosis, written=(str(path),))


def _towards_files(
    target: Target, request: Request, fix: Path | None, repro: Path | None
) -> tuple[Request, Callable[[Calls], SavedGraph] | None]:
    """An ONNX fix or repro needs an ONNX graph. A torch model is exported, and that is what is diagnosed."""
    runner, dtype = request.single("diagnose"), request.precision.dtype
    if request.precision.quantised and not runner.candidate and is_onnx(fix):
        raise NumericsError(f"{fix} is made from a quantised ONNX file. Give that file as the candidate.")
    if runner.candidate or not (wanted := next(filter(is_onnx, (fix, repro)), None)):
        return request, None
    if request.gradients:
        raise NumericsError(f"{wanted} would have no backward. Leave out --gradients.")
    if runner.is_black_box or request.precision.autocast:
        what = "autocast" if request.precision.autocast else runner.backend.name
        raise NumericsError(f"{wanted} cannot be made for {what}. Diagnose the model with --dtype alone.")
    if is_onnx(fix) and not dtype and target.dtype() not in HALVES:
        raise NumericsError(f"{fix} would be the model in 16 bits. Add --dtype float16 or bfloat16.")
    if isinstance(target.model, SavedGraph):
        return request, None
    if fix and not is_onnx(fix):
        raise NumericsError(f"{repro} is cut from an export, which {fix} would not fit. Ask for them apart.")
    from numerics.diagnosis.onnx.exporting import exported

    return replace(request, precision=AS_IS), functools.partial(exported, precision=request.precision)


def _with_written_fix(diagnosis: Diagnosis, judged: RunnerResult, verify: Verifier, path: Path) -> Diagnosis:
    """Write the fix, or say why it was not. A quantised file has been written as it was verified."""
    fix = diagnosis.fix
    if diagnosis.verdict == FAIL and (is_quantised(judged) or (fix and not fix.policy)):
        if fix and fix.verified and not diagnosis.written:
            advice = (
                "Name a file that ends in .onnx" if judged.runner.candidate else "Quantise again without them"
            )
            diagnosis = replace(diagnosis, no_fix_file=f"no policy leaves ops unquantised. {advice}")
    elif is_onnx(path):
        from numerics.diagnosis.onnx.writing import with_fixed_file

        diagnosis = with_fixed_file(diagnosis, judged, verify, path)
    elif fix and fix.verified:
        write_output(path, POLICY_FIX, fix.policy)
        return replace(diagnosis, written=(str(path),))
    elif diagnosis.verdict == PASS:
        return diagnosis
    if diagnosis.written:
        return diagnosis
    reason = f": {diagnosis.no_fix_file}" if diagnosis.no_fix_file else ", since there is no verified fix"
    return diagnosis.noting(f"{path} was not written{reason}.")
