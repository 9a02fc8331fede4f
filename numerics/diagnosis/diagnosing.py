"""`diagnose`: from a failing comparison to its culprits and a verified fix."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from numerics._errors import NumericsError, summarize
from numerics._memory import explaining_memory
from numerics.backends.execution import Executor
from numerics.backends.registry import BackendLike
from numerics.comparison.comparing import Request, case_name, check_backend, unreachable, warnings_for
from numerics.comparison.observing import DEFAULT_BUDGET, ObservationError
from numerics.comparison.records import FAIL, PASS, Result
from numerics.comparison.subject import NoReferenceError, Subject
from numerics.comparison.unexported import open_subject
from numerics.comparison.verdicts import judges_of
from numerics.diagnosis import boundaries, confirming
from numerics.diagnosis.plans import EAGER, Plan, Trials
from numerics.diagnosis.records import Culprit, Diagnosis, Fix, FixedOp
from numerics.diagnosis.repro import write_repro
from numerics.diagnosis.scanning import Scan, Scanner
from numerics.diagnosis.searching import Search, smallest
from numerics.policy.loading import PolicyLike, load_policy, shipped_policies
from numerics.policy.lookup import Policy
from numerics.policy.views import to_toml
from numerics.program.capture import Call
from numerics.program.graph import Program, info, is_op, op_of
from numerics.program.sources import calling_line
from numerics.program.state import contained
from numerics.rewriting.casts import is_cast

DEFAULT_SEARCH_SECONDS = 300.0


@dataclass(frozen=True)
class Limits:
    memory: int = DEFAULT_BUDGET
    seconds: float = DEFAULT_SEARCH_SECONDS

    @classmethod
    def of(cls, memory_mib: float | None, seconds: float | None) -> "Limits":
        for name, value in (("memory budget", memory_mib), ("search time", seconds)):
            if value is not None and not 0 < value < float("inf"):
                raise NumericsError(f"the {name} is {value!r}. Give a positive number.")
        return cls(int(memory_mib * 2**20) if memory_mib else cls.memory, seconds or cls.seconds)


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
) -> Diagnosis:
    """Compare on one backend and, if that fails, find the culprits and the smallest fix.

    `memory_budget` is the MiB of intermediate values to hold at once. `search_time` is the seconds
    to spend on trials that only confirm a culprit or shrink the fix. The rest is as for `compare`.
    """
    request, limits = Request.of(backend, dtype, policy, seed, timeout), Limits.of(memory_budget, search_time)
    return run_diagnosis(
        replace(Call.checked(model, args, kwargs), origin=calling_line()),
        request,
        case or case_name(model),
        limits,
    )


def run_diagnosis(
    call: Call,
    request: Request,
    case: str,
    limits: Limits,
    fix_folder: Path | None = None,
    repro: Path | None = None,
) -> Diagnosis:
    """The fix's `extends` is written to hold from `fix_folder`."""
    executor = request.single("diagnose")
    executor.warm()
    with explaining_memory(), contained(request.seed):
        try:
            subject = open_subject(call, request.dtype, request.seed, request.progress)
        except NoReferenceError as error:
            comparison = unreachable(call, request, case, error)
            return Diagnosis(
                case,
                comparison.policy,
                request.seed,
                comparison.verdict,
                comparison.results,
                warnings=comparison.warnings,
            )
        diagnosis = diagnose_subject(subject, executor, case, limits, fix_folder, repro)
        return replace(diagnosis, warnings=warnings_for(call, request, subject))


def diagnose_subject(
    subject: Subject,
    executor: Executor,
    case: str,
    limits: Limits,
    fix_folder: Path | None = None,
    repro: Path | None = None,
) -> Diagnosis:
    # Of a device's choices, the one that fails is diagnosed. The fix must then pass under all of them.
    named, (result, _, executor) = executor, check_backend(subject, executor, case)
    diagnosis = Diagnosis(case, executor.policy.name, subject.seed, result.verdict, (result,))
    if result.verdict != FAIL:
        hidden = result.verdict != PASS and result.ran_dtype not in (None, result.dtype)
        advice = f"to see the fault, diagnose on a backend that keeps to {result.dtype}: cpu or sim:tensorrt."
        return replace(diagnosis, notes=(advice,) * hidden)
    if "recorded" in result.details:
        advice = f"a recording holds only outputs. Diagnose on {executor.backend.name}, or on its simulation."
        return replace(diagnosis, notes=(advice,))
    prepared = subject.prepared(executor.policy, executor.backend.name)
    program, trials = prepared.program, Trials(subject, named, judges_of(subject, prepared), limits.seconds)
    scan, notes = _scan(subject, program, executor, limits, trials, result)
    notes += boundaries.declared_narrowings(result.details)
    search = Search(program, scan, trials)
    plan, fix = search.passing_plan(), None
    if plan is None:
        culprits = confirming.partly_confirmed(search, result.relative_l2)
        notes.append(f"no fix was found: it still fails with every op in {search.wide}, or in eager PyTorch.")
    else:
        culprits, plan = confirming.confirmed_culprits(search, plan)
        plan, minimal = smallest(plan, trials, [info(node).module for node in program.ops()])
        culprits = confirming.still_needed(culprits, search, plan)
        culprits = culprits or confirming.diffuse_culprits(program, plan, trials)
        fix = _verified(plan, minimal, subject, named, result, fix_folder)
    diagnosis = replace(
        diagnosis,
        culprits=tuple(_located(each, subject) for each in culprits),
        fix=fix,
        steps=tuple(scan.steps),
    )
    if repro:
        problem = write_repro(repro, culprits, search)
        notes += [f"no repro was written: {problem}."] if problem else []
        diagnosis = replace(diagnosis, repro=None if problem else str(repro))
    return replace(diagnosis, notes=tuple(notes))


def _scan(
    subject: Subject, program: Program, executor: Executor, limits: Limits, trials: Trials, result: Result
) -> tuple[Scan, list[str]]:
    def scanner() -> Scanner:
        return Scanner(program, subject.captures.original, executor.policy)

    first = scanner()
    try:
        scan = first.on(executor, limits.memory)
    except ObservationError as error:
        scan = scanner().without_backend()
        scan.suspects += [each for each in first.scan.suspects if each.wrong]
        return scan, [f"{error}."]
    except (RuntimeError, IndexError) as error:
        return first.scan, [f"the graph could not be followed to its end: {summarize(error, 160)}."]
    if scan.outputs is not None and trials.adequacy(scan.outputs)[0] < result.relative_l2 / 10:
        return scan, ["the fault vanished when intermediate values were exposed, so the graph was bisected."]
    return scan, []


def _located(culprit: Culprit, subject: Subject) -> Culprit:
    """Where only torch's own code calls a module, give the line that makes the model."""
    if culprit.file is not None or subject.captures.call.origin is None:
        return culprit
    file, line = subject.captures.call.origin
    return replace(culprit, file=file, line=line)


def _policy_text(plan: Plan, base: Policy, case: str, folder: Path | None) -> str:
    extends = base.name
    if extends not in shipped_policies():
        extends = os.path.relpath(base.path, folder.resolve()) if folder else str(base.path)
    return to_toml(f"A fix for {case}.", extends, [change.table() for change in sorted(plan)])


def _verified(
    plan: Plan, minimal: bool, subject: Subject, executor: Executor, before: Result, fix_folder: Path | None
) -> Fix:
    """Check the fix as its user will: from a file, and through `compare`'s own path."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "fix.toml"
        path.write_text(_policy_text(plan, executor.policy, before.case, None), encoding="utf-8")
        policy = load_policy(path)
    after = check_backend(subject, replace(executor, policy=policy), before.case)[0]
    changed = subject.prepared(policy, executor.backend.name).changed
    ops = [
        FixedOp(op_of(node), info(node).module, info(node).file, info(node).line, action)
        for node, action in changed.items()
        if is_op(node) and (action == EAGER or not is_cast(node))
    ]
    modules = tuple(sorted(each.module for each in plan if not each.op))
    text = _policy_text(plan, executor.policy, before.case, fix_folder)
    return Fix(tuple(ops), modules, after.verdict == PASS, minimal, replace(after, applied=()), text)
