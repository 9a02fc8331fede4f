"""`compare`: a model on several backends, each against the float64 truth."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram

from numerics._errors import NumericsError, summarize
from numerics._formats import float_name
from numerics._memory import explaining_memory
from numerics._settings import load_settings
from numerics.backends.execution import Executor, Progress, quietly
from numerics.backends.registry import BackendLike, find_backends
from numerics.backends.stages import Ran
from numerics.comparison.measuring import measure
from numerics.comparison.records import INCONCLUSIVE, PASS, Comparison, Pair, Result, worst_verdict
from numerics.comparison.subject import NoReferenceError, Subject
from numerics.comparison.unexported import open_subject, other_path, rejection_of
from numerics.comparison.verdicts import add_op_results, judges_of, run_and_judge
from numerics.policy.loading import PolicyLike, load_policy
from numerics.policy.lookup import Policy
from numerics.program.capture import Call
from numerics.program.state import contained


@dataclass(frozen=True)
class Request:
    """A caller's choices, checked, with the project's defaults filled in."""

    executors: tuple[Executor, ...]
    dtype: str | None
    policy: Policy
    seed: int
    progress: Progress

    @classmethod
    def of(
        cls,
        backends: BackendLike | Iterable[BackendLike] | None,
        dtype: object = None,
        policy: PolicyLike = None,
        seed: int | None = None,
        timeout: float | None = None,
        progress: Progress = quietly,
    ) -> "Request":
        settings = load_settings().given(seed, timeout)
        dtype = settings.dtype if dtype is None else dtype
        seed, timeout = settings.seed, settings.timeout
        loaded = load_policy(policy)
        chosen = find_backends((settings.backends or "cpu") if backends is None else backends)
        executors = tuple(Executor(backend, loaded, seed, timeout, progress) for backend in chosen)
        return cls(executors, None if dtype is None else float_name(dtype), loaded, seed, progress)

    def single(self, command: str) -> Executor:
        if len(self.executors) > 1:
            names = ", ".join(each.backend.label for each in self.executors)
            raise NumericsError(f"{command} takes one backend, and has {names}. Name one.")
        return self.executors[0]

    def warm(self) -> None:
        for executor in self.executors:
            executor.warm()


def compare(
    model: Any,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backends: BackendLike | Iterable[BackendLike] | None = None,
    dtype: object = None,
    policy: PolicyLike = None,
    per_op: bool = False,
    case: str | None = None,
    seed: int | None = None,
    timeout: float | None = None,
) -> Comparison:
    """Run `model(*args, **kwargs)` on each backend, and judge it against the float64 truth.

    `model` is a module, a function or an exported program. `dtype` casts a copy of it and of its
    floating inputs. `per_op` also judges every op on the backend's own inputs to it. `timeout` is
    in seconds, for each stage of a backend. What is left out comes from `[tool.numerics]`.

    Bad input raises `NumericsError`. A backend that fails to run gives an inconclusive result.
    """
    request = Request.of(backends, dtype, policy, seed, timeout)
    return run_comparison(Call.checked(model, args, kwargs), request, case or case_name(model), per_op)


def case_name(model: Any) -> str:
    return str(getattr(model, "__name__", type(model).__name__))


def blank_result(case: str, executor: Executor, dtype: str) -> Result:
    backend = executor.backend
    return Result(
        case, backend.label, dtype, None, INCONCLUSIVE, "capture", backend.basis, versions=backend.versions()
    )


def run_comparison(
    call: Call,
    request: Request,
    case: str,
    per_op: bool = False,
    visit: Callable[[Subject], None] | None = None,
) -> Comparison:
    """`visit` may put the captured subject to further use."""
    request.warm()
    with explaining_memory(), contained(request.seed):
        try:
            subject = open_subject(call, request.dtype, request.seed, request.progress)
        except NoReferenceError as error:
            return unreachable(call, request, case, error)
        checked = [check_backend(subject, executor, case, per_op) for executor in request.executors]
        if visit:
            visit(subject)
        request.progress("comparing the backends with each other")
        return Comparison(
            case=case,
            policy=request.policy.name,
            seed=request.seed,
            verdict=worst_verdict(result.verdict for result, _, _ in checked),
            results=tuple(result for result, _, _ in checked),
            pairs=_pairs({result.backend: outputs for result, outputs, _ in checked}),
            unclassified=subject.unclassified(request.policy),
            warnings=warnings_for(call, request, subject),
        )


def unreachable(call: Call, request: Request, case: str, error: NoReferenceError) -> Comparison:
    """The comparison of a model that has no truth."""
    blanks = [blank_result(case, each, request.dtype or call.dtype()) for each in request.executors]
    results = tuple(replace(blank, stage=error.stage, reason=str(error)) for blank in blanks)
    warnings = warnings_for(call, request, None)
    return Comparison(case, request.policy.name, request.seed, INCONCLUSIVE, results, warnings=warnings)


def check_backend(
    subject: Subject, executor: Executor, case: str, per_op: bool = False
) -> tuple[Result, dict[str, Any], Executor]:
    """The backend's result, its outputs by name, and the executor of the run that decided it."""
    blank = blank_result(case, executor, subject.dtype)
    if (rejection := rejection_of(subject)) and executor.backend.exports:
        return (
            replace(blank, reason=f"it needs an export, and torch.export failed: {rejection}"),
            {},
            executor,
        )
    try:
        prepared = subject.prepared(executor.policy, executor.backend.name)
    except NoReferenceError as error:
        return replace(blank, stage=error.stage, reason=str(error)), {}, executor
    blank = replace(blank, applied=tuple(map(str, prepared.applied)))
    try:
        result, ran, executor = run_and_judge(blank, prepared.program, executor, judges_of(subject, prepared))
        result = add_op_results(result, prepared.program, executor, per_op)
        if result.verdict == PASS and (reason := other_path(prepared.program, executor)):
            result = replace(result, verdict=INCONCLUSIVE, reason=reason)
    except (RuntimeError, IndexError) as error:
        return (
            replace(blank, stage="reference", reason=f"the reference failed: {summarize(error)}"),
            {},
            executor,
        )
    outputs = ran.outputs if isinstance(ran, Ran) else ()
    return result, dict(zip(prepared.program.output_names, outputs, strict=False)), executor


def warnings_for(call: Call, request: Request, subject: Subject | None) -> tuple[str, ...]:
    found = []
    if call.in_training():
        found.append("the model is in training mode. Call model.eval() unless that is what you deploy.")
    if subject is None:
        return tuple(found)
    if rejection := rejection_of(subject):
        found.append(
            f"torch.export rejects the model ({rejection}), so one eager run was traced. "
            "The result holds for the path that these inputs take."
        )
    if isinstance(call.model, ExportedProgram) and subject.dtype != subject.captures.original.dtype:
        found.append(
            f"the program was exported in {subject.captures.original.dtype}, and every use of that dtype was "
            f"made {subject.dtype}, deliberate upcasts too. Use a factory to cast before the export."
        )
    if ops := subject.unclassified(request.policy):
        found.append(
            f"no class is known for {', '.join(ops)}: held to one rounding. "
            "Give it a class with treat_as in a policy."
        )
    found += subject.upcasts(request.policy)
    if ops := subject.truths.unlifted:
        found.append(f"{', '.join(ops)} cannot run in float64, so the truth has it in its own precision.")
    return tuple(found)


def _pairs(outputs: dict[str, dict[str, Any]]) -> tuple[Pair, ...]:
    pairs = []
    for (first, ours), (second, theirs) in itertools.combinations(outputs.items(), 2):
        found = [
            (name, measure(theirs[name], value))
            for name, value in ours.items()
            if isinstance(value, Tensor)
            and isinstance(theirs.get(name), Tensor)
            and theirs[name].shape == value.shape
        ]
        if found:
            name, worst = max(found, key=lambda each: each[1].relative_l2)
            pairs.append(Pair(first, second, name, worst.cosine, worst.relative_l2, worst.max_abs_error))
    return tuple(pairs)
