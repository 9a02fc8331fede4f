"""`diagnose`: from a failing comparison to its culprits and a verified fix."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from numerics._support.errors import NumericsError, TargetError
from numerics._support.files import check_writable, write_atomically
from numerics._support.formats.floats import HALVES
from numerics._support.formats.precision import AS_IS
from numerics.comparison.calls import Turns
from numerics.comparison.check import Checked
from numerics.comparison.compare import run_comparison
from numerics.comparison.one_call import check_backend
from numerics.comparison.reference import NoReferenceError, Subject
from numerics.comparison.request import Request
from numerics.comparison.tally import Judged, badness, check_turns
from numerics.comparison.targets import given_call, is_onnx, require_onnx
from numerics.diagnosis.deploy.repro import with_repro_note
from numerics.diagnosis.locate.backward import diagnose_backward
from numerics.diagnosis.locate.black_box import diagnose_black_box
from numerics.diagnosis.on_graph import Telling, diagnose_graph, diagnose_rehearsed
from numerics.diagnosis.quantised.diagnose import (
    diagnose_quantised,
    diagnose_undeclared,
    is_quantised,
    with_reason_unwritten,
)
from numerics.diagnosis.records import Culprit, Diagnosis
from numerics.diagnosis.search.fixes import Verifier
from numerics.diagnosis.search.limits import Limits
from numerics.diagnosis.search.ort_settings import with_avoiding_settings
from numerics.diagnosis.search.own_compile import CompileTrials, diagnose_compile
from numerics.model.program.locations import calling_line
from numerics.model.program.program import is_gradient
from numerics.model.runs import Ran
from numerics.model.saved_graph import SavedGraph
from numerics.model.target import Call, case_name
from numerics.policy.load import PolicyLike
from numerics.reference.judge.records import EXPORT, FAIL, INCONCLUSIVE
from numerics.reference.wide_weights import keeping_wide_weights
from numerics.runners.backends.base import Shipping
from numerics.runners.backends.cpu import Cpu
from numerics.runners.backends.cuda import Cuda
from numerics.runners.backends.registry import BackendLike
from numerics.runners.candidates.base import Candidate
from numerics.runners.runner import Executor


def diagnose(
    model: Any,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backend: BackendLike | None = None,
    dtype: object = None,
    policy: PolicyLike = None,
    case: str | None = None,
    seed: int | None = None,
    timeout: float | None = None,
    memory_budget: float | None = None,
    search_time: float | None = None,
    candidate: Any = None,
    build: Callable[..., Any] | str | None = None,
    samples: Any = None,
    metrics: Iterable[str] | str | None = None,
    autocast: object = None,
    fix: str | os.PathLike[str] | None = None,
    device: object = None,
    gradients: bool = False,
    trials: int | None = None,
) -> Diagnosis:
    """Compare on one backend or candidate and, if that fails, find the culprits and the smallest fix.

    `memory_budget` is the MiB of intermediate values to hold at once. `trials` bounds those that only
    confirm a culprit or shrink the fix, and `search_time` their seconds. `fix` is a file to write a verified
    fix to: a policy, or the mended model if its name ends in `.onnx`. The rest is as for `compare`.
    """
    request = Request.of(
        backend,
        dtype,
        policy,
        seed,
        timeout,
        candidate=candidate,
        build=build,
        metrics=metrics,
        autocast=autocast,
        device=device,
        gradients=gradients,
    )
    limits = Limits.of(memory_budget, search_time, trials)
    call = replace(given_call(model, args, kwargs), origin=calling_line())
    return run_diagnosis(
        call, request, case or case_name(model), limits, Path(fix) if fix else None, None, samples
    )


def run_diagnosis(
    call: Call,
    request: Request,
    case: str,
    limits: Limits,
    fix: Path | None = None,
    repro: Path | None = None,
    samples: Any = None,
    tell: Telling = lambda _: None,
) -> Diagnosis:
    """`fix` and `repro` are the files to write."""
    request, make_file = _towards_files(call, request, fix, repro)
    found: list[Diagnosis] = []

    def visit(turns: Turns, judged: Sequence[Judged]) -> None:
        worst = max(judged, key=lambda each: badness(each.result))
        verify = Verifier(worst.turns, case, request.metrics, None if is_onnx(fix) else fix and fix.parent)
        found.append(diagnose_judged(worst, request, verify, limits, repro, fix, tell))
        found[0] = _with_written_fix(found[0], worst, verify, fix) if fix else found[0]

    comparison = run_comparison(call, request, case, visit=visit, samples=samples, make_file=make_file)
    blank = Diagnosis(case, comparison.policy, request.seed, comparison.verdict, comparison.results[:1])
    diagnosis = replace(found[0] if found else blank, warnings=comparison.warnings)
    return with_repro_note(diagnosis, repro) if repro else diagnosis


def _towards_files(
    call: Call, request: Request, fix: Path | None, repro: Path | None
) -> tuple[Request, Callable[[Turns], SavedGraph] | None]:
    """An ONNX fix or repro needs an ONNX graph. A torch model is exported, and that is what is diagnosed."""
    executor, dtype = request.single("diagnose"), request.precision.dtype
    graphs = [each for each in (executor.candidate, call.model) if isinstance(each, SavedGraph)]
    for path in filter(None, (fix, repro)):
        check_writable(path)
        if any(each.is_at(path) for each in graphs):
            raise NumericsError(f"{path} is a file of the model, and would be replaced. Name another.")
    if request.precision.quantised and not executor.candidate and is_onnx(fix):
        raise NumericsError(f"{fix} is made from a quantised ONNX file. Give that file as the candidate.")
    if executor.candidate or not (wanted := next(filter(is_onnx, (fix, repro)), None)):
        return request, None
    if request.gradients:
        raise NumericsError(f"{wanted} would have no backward. Leave out --gradients.")
    if isinstance(executor.backend, Candidate) or request.precision.autocast:
        what = "autocast" if request.precision.autocast else executor.backend.name
        raise NumericsError(f"{wanted} cannot be made for {what}. Diagnose the model with --dtype alone.")
    if is_onnx(fix) and (dtype or call.dtype()) not in HALVES:
        raise NumericsError(f"{fix} would be the model in 16 bits. Add --dtype float16 or bfloat16.")
    if isinstance(call.model, SavedGraph):
        return request, None
    if fix and not is_onnx(fix):
        raise NumericsError(f"{repro} is cut from an export, which {fix} would not fit. Ask for them apart.")
    require_onnx(wanted)
    from numerics.diagnosis.onnx.exporting import exported

    return replace(request, precision=AS_IS), functools.partial(exported, precision=request.precision)


def _with_written_fix(diagnosis: Diagnosis, judged: Judged, verify: Verifier, path: Path) -> Diagnosis:
    if diagnosis.verdict == FAIL and (is_quantised(judged) or (diagnosis.fix and not diagnosis.fix.policy)):
        return with_reason_unwritten(diagnosis, judged, path)
    if is_onnx(path):
        from numerics.diagnosis.onnx.writing import with_fixed_file

        return with_fixed_file(diagnosis, judged, verify, path)
    if not (diagnosis.fix and diagnosis.fix.verified):
        return diagnosis
    write_atomically(path, diagnosis.fix.policy)
    return replace(diagnosis, written=(str(path),))


def diagnose_judged(
    judged: Judged,
    request: Request,
    verify: Verifier,
    limits: Limits,
    repro: Path | None = None,
    fix: Path | None = None,
    tell: Telling = lambda _: None,
) -> Diagnosis:
    """Go on from what `compare` found on the worst call, in the way that the thing at fault allows."""
    result, executor = judged.result, judged.executor
    blank = Diagnosis(result.case, executor.policy.name, executor.seed, result.verdict, (result,))
    if notes := _nothing_to_look_at(judged):
        return replace(blank, notes=notes)
    if result.verdict != FAIL:
        return blank
    tell(blank)

    def located(found: Diagnosis) -> Diagnosis:
        return replace(found, culprits=tuple(_located(each, verify.turns.call) for each in found.culprits))

    if is_quantised(judged):
        allowance = limits.allowance(verify.turns.first.source.original)
        found = diagnose_quantised(blank, judged, verify, allowance, fix if is_onnx(fix) else None)
        notes = (f"{repro} was not written: no repro is cut from a quantised model.",) * bool(repro)
        return located(with_avoiding_settings(replace(found, notes=(*found.notes, *notes)), judged, verify))
    if result.blame == EXPORT:
        from numerics.diagnosis.onnx.export_fault import diagnose_export

        return located(diagnose_export(blank, judged))
    verify = replace(verify, diagnosed=judged.turn.index or 0)
    with keeping_wide_weights():
        found = _diagnose_failure(
            blank, judged, request, verify, limits, repro, lambda so_far: tell(located(so_far))
        )
    return located(with_avoiding_settings(found, judged, verify))


def _diagnose_failure(
    blank: Diagnosis,
    judged: Judged,
    request: Request,
    verify: Verifier,
    limits: Limits,
    repro: Path | None,
    tell: Telling,
) -> Diagnosis:
    result, executor, turn = judged.result, judged.executor, judged.turn
    assert isinstance(turn.subject, Subject)
    subject, is_candidate = turn.subject, isinstance(executor.backend, Candidate)
    if subject.source.call.gradients:
        return _of_the_forward(blank, judged, request, verify, limits, repro) or diagnose_backward(
            blank, judged, subject, request, verify, limits
        )
    if (subject is not verify.turns.first or subject.serves) and not subject.source.original.file:
        with contextlib.suppress(NoReferenceError):
            subject = Subject.open(subject.source.call, request, subject.source.eager)

    def on_graph(checked: Checked, named: Executor) -> Diagnosis:
        return diagnose_graph(blank, subject, named, checked, verify, limits, repro, tell)

    by_graph = None
    if not is_candidate:
        is_same = subject is turn.subject and turn.index == 0 and not judged.is_shipped
        checked = judged.checked if is_same else check_backend(subject, executor, result.case)
        if checked.result.verdict == FAIL:
            by_graph = on_graph(checked, executor)
            if not judged.is_shipped or (by_graph.fix and by_graph.fix.verified):
                return by_graph
        elif not judged.is_shipped:
            return diagnose_rehearsed(blank, judged, turn.subject, verify, limits, tell)
    has_compiled = isinstance(ran := judged.checked.ran, Ran) and ran.graphs
    allowance = limits.allowance(subject.source.narrowed)
    if has_compiled and (trials := CompileTrials.showing(verify.turns, judged, allowance)):
        return replace(
            diagnose_compile(blank, judged, trials, verify), repro=by_graph.repro if by_graph else None
        )
    if by_graph:
        return by_graph
    eager = replace(executor, backend=Cuda() if executor.backend.is_on_cuda else Cpu())
    is_own = isinstance(executor.backend, Shipping) and executor.backend.casts
    if is_own and (checked := check_backend(subject, eager, result.case)).result.verdict == FAIL:
        found = on_graph(checked, eager)
        name = eager.backend.name
        note = f"it fails uncompiled as well, so the culprits were found, and the fix checked, on {name}."
        return replace(found, notes=(note, *found.notes))
    quantised = diagnose_undeclared(blank, judged, verify, allowance)
    return quantised or diagnose_black_box(blank, judged, subject)


def _of_the_forward(
    blank: Diagnosis, judged: Judged, request: Request, verify: Verifier, limits: Limits, repro: Path | None
) -> Diagnosis | None:
    """A forward that fails without its backward spoils every gradient, and is mended first."""
    failed = [each.name for each in judged.result.outputs if each.verdict == FAIL]
    if failed and all(map(is_gradient, failed)):
        return None
    with contextlib.suppress(NoReferenceError, TargetError):  # A forward may itself need autograd.
        turns = Turns(replace(verify.turns.call, gradients=None), verify.turns.samples, request)
        (alone,) = check_turns(turns, [judged.executor], blank.case, False, request.metrics)[0]
        if alone.result.verdict == FAIL:
            found = diagnose_judged(alone, request, replace(verify, turns=turns), limits, repro)
            note = "this is of the forward, which fails too. Once it is mended, check the gradients again."
            return replace(found, results=blank.results, notes=(note, *found.notes))
    return None


def _nothing_to_look_at(judged: Judged) -> tuple[str, ...]:
    result, backend = judged.result, judged.executor.backend
    if result.verdict == INCONCLUSIVE and result.ran_dtype not in (None, result.dtype):
        return (
            f"to see the fault, diagnose on a backend that keeps to {result.dtype}: cpu or sim:tensorrt.",
        )
    if result.verdict == FAIL and judged.checked.result.verdict != FAIL and not is_quantised(judged):
        return (
            "every output is within its tolerance, so no op is to blame. Try a wider dtype for the metric.",
        )
    if result.verdict == FAIL and not backend.facts.exposes and not isinstance(backend, Candidate):
        return (f"a recording holds only outputs. Diagnose on {backend.name}, or on its simulation.",)
    return ()


def _located(culprit: Culprit, call: Call) -> Culprit:
    """Where only torch's own code calls a module, give the line that makes the model."""
    if culprit.file is not None or call.origin is None or isinstance(call.model, SavedGraph):
        return culprit
    file, line = call.origin
    return replace(culprit, file=file, line=line)
