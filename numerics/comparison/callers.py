"""The two ways to make a call: on a program's graph, or as the model is called. Both give a `Run` whose
outputs are in the program's order, and both build as seldom as they can."""

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from torch import fx
from torch.export import ExportedProgram

from numerics._support.formats.precision import AS_IS, Precision
from numerics._support.torch_internals.dynamo import CompileExclusions
from numerics.comparison.alignment import aligned
from numerics.comparison.calls import Call, Calls, ProbeKind
from numerics.comparison.reference import NoReferenceError, Reference
from numerics.comparison.samples import Family, can_travel
from numerics.model.program.nodes import info
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.model.quantised.records import Audit
from numerics.model.runs import Run, Stopped
from numerics.model.source import Rewritten, Source
from numerics.policy.rules import Site
from numerics.reference.judge.judge import NO_BACKWARD
from numerics.runners.backends.base import CallableBackend
from numerics.runners.backends.build_request import BuildRequest
from numerics.runners.backends.dynamo import FELL_BACK
from numerics.runners.backends.training import for_training
from numerics.runners.candidates.base import OfflineCandidate
from numerics.runners.runner import Runner
from numerics.runners.sessions.isolated import WorkerSession
from numerics.runners.sessions.session import FileAuditor, Session


class Caller(contextlib.ExitStack):
    """Makes calls on one runner. Closing it frees what was built, and the next call builds again."""

    carries_state = False
    """Whether a call leaves its writes in what was built."""

    def __init__(self, runner: Runner, calls: Calls) -> None:
        super().__init__()
        self.runner, self._calls = runner, calls
        self._session: Session | None = None

    def run(self, call: Call, timed: bool = False) -> Run | Stopped:
        try:
            outcome = self._run(call, call.checked_reference(), timed)
        except NoReferenceError as error:
            return error.stopped
        if not isinstance(outcome, Run) or not (declared := self._calls.request.precision.quantised):
            return outcome
        # A format that the user declares picks the gate, whatever the thing shows of itself.
        return replace(outcome, audit=replace(outcome.audit or Audit(), format=declared))

    def _run(self, call: Call, reference: Reference, timed: bool) -> Run | Stopped:
        raise NotImplementedError

    def made_up(self, last: Reference) -> Sequence[Call]:
        """The calls to make after the last given one, whose reference is `last`."""
        runner = self.runner
        if not runner.is_probed:
            return []
        # A backend is handed the model's state with each call. A file has to keep its own.
        is_file = runner.candidate is not None
        return self._calls.made_up(last, ProbeKind(is_file, carries_state=is_file and last.has_state))

    def expect(self, samples: Sequence[Sample]) -> None:
        """Hear of the next calls, which take the place of the target's. Some of them may not be made."""

    def close(self) -> None:
        super().close()
        self._session = None


class RefusingCaller(Caller):
    """For a runner that cannot make such calls at all."""

    def __init__(self, runner: Runner, calls: Calls, reason: str) -> None:
        super().__init__(runner, calls)
        self._reason = reason

    def _run(self, call: Call, reference: Reference, timed: bool) -> Stopped:
        reference.prepared_for(self.runner)
        return Stopped("compile", self._reason, lacks_backward=self._reason is NO_BACKWARD)


class GraphCaller(Caller):
    """The backend gets each call's program, or the file that it was read from."""

    _program: Program | None = None
    _family: Family | None = None
    _audit: FileAuditor | None = None

    def _run(self, call: Call, reference: Reference, timed: bool) -> Run | Stopped:
        expectation = reference.prepared_for(self.runner).expectation
        program, family = expectation.program, self._calls.family_of(call) or self._family
        is_served = self._program is not None and self.runner.serves_both(self._program, program)
        is_served = is_served and family is self._family
        self._program, self._family = program, family
        if not is_served or self._session is None:
            self.close()
            serves = list(map(program.feed, self._range(program, reference)))
            example = serves[0] if serves else expectation.sample
            self._session = self.enter_context(self.runner.open(program, example, serves))
            self._audit = self._auditor(reference, program, serves or [example])
        run = self._session.run(expectation.sample, timed)
        if self._audit and isinstance(run, Run):
            return replace(run, audit=self._audit(program, expectation.sample, run))
        return run

    def _range(self, program: Program, reference: Reference) -> Sequence[Sample]:
        """The samples that span the sizes which one build must take. A file says which sizes are open."""
        if self.runner.runs_the_file(program) and self._calls.samples and self._family:
            return list(map(reference.as_taken, self._calls.samples.spanning(self._family)))
        return reference.serves

    def _auditor(
        self, reference: Reference, program: Program, serves: Sequence[Sample]
    ) -> FileAuditor | None:
        if not reference.source.is_quantised_as_given(program):
            return None
        from numerics.runners.sessions.quantised_files import file_auditor

        return file_auditor(program, serves, self.runner, self, self._session)


class ModelCaller(Caller):
    """The backend or candidate is called as the model is, with no captured graph in between."""

    carries_state = True

    def __init__(self, runner: Runner, calls: Calls, exclusions: CompileExclusions) -> None:
        super().__init__(runner, calls)
        assert isinstance(runner.backend, CallableBackend)
        self._backend, self._exclusions = runner.backend, exclusions
        self._program: Program | None = None
        self._count = 0
        """The calls since the program last changed, which is how a recording counts them."""
        self._coming: list[Sample] | None = None

    def expect(self, samples: Sequence[Sample]) -> None:
        if isinstance(self._backend, OfflineCandidate):
            self.close()
            self._coming = list(samples)

    def _session_for(self, sample: Sample, program: Program) -> Session:
        if self._coming is not None and (sample not in self._coming or not self._session):
            self.expect(self._coming if sample in self._coming else [sample])
        if isinstance(self._session, WorkerSession) and self._backend.wraps and not can_travel(sample):
            self.close()
        self._session = self._session or self.enter_context(self._open(program, sample))
        while self._coming and (left_out := self._coming.pop(0)) is not sample:
            self._session.run(left_out)
        return self._session

    def _run(self, call: Call, reference: Reference, timed: bool) -> Run | Stopped:
        expectation = reference.prepared_for(self.runner).expectation
        program = expectation.program
        self._program, self._count = program, self._count + 1 if program is self._program else 0
        run = self._session_for(call.sample, program).run(call.sample, timed)
        is_whole = self._exclusions == CompileExclusions()
        if isinstance(run, Run) and run.uncompiled and is_whole and any(program.ops()):
            reasons = "".join(f" (graph break: {reason})" for reason in run.details["break_reasons"][:1])
            run = Stopped("compile", FELL_BACK + reasons, uncompiled=True)
        if isinstance(run, Run):
            run = aligned(run, reference, program, self._backend, self._gate(program))
        if self.runner.recorder:
            self.runner.recorder.keep(self.runner, program, expectation.sample, run, self._count)
        return run

    def made_up(self, last: Reference) -> Sequence[Call]:
        backend = self._backend
        if not self.runner.is_probed:
            return []
        if isinstance(backend, OfflineCandidate):  # It takes all its calls at once, before the last is known.
            if self._calls.is_stateless:
                return self._calls.made_up(None, ProbeKind(recaptures=True))
            return (
                self._calls.made_up(self._calls.first, ProbeKind(True, True)) if len(self._calls) == 1 else []
            )
        return self._calls.made_up(last, ProbeKind(True, True, backend.casts or backend.takes_arguments))

    def _gate(self, program: Program) -> float:
        return float(
            self.runner.policy.tables[
                f"gate.{self._calls.request.precision.quantised or program.dtype}.relative_l2"
            ].value
        )

    def _open(self, program: Program, sample: Sample) -> Session:
        runner, calls = self.runner, self._calls
        request = build_request(runner, calls, program, self._exclusions)
        if isinstance(self._backend, OfflineCandidate):
            if self._coming is not None:
                return self._backend.session(request, list(self._coming), runner.timeout)
            extra = [
                call.sample for call in self.made_up(calls.first) if isinstance(call.reference, Reference)
            ]
            given = calls.samples or [request.target.sample]
            return self._backend.session(
                request, itertools.chain(given, extra) if extra else given, runner.timeout
            )
        may_travel = calls.samples.can_travel if calls.samples else can_travel(request.target.sample)
        return runner.open_callable(request, calls.first.source.eager, may_travel and can_travel(sample))


def open_caller(runner: Runner, calls: Calls) -> Caller:
    """The one place that asks what a runner can take."""
    backend, source, has_gradients = runner.backend, calls.first.source, bool(calls.target.gradients)
    if has_gradients and (runner.candidate or backend.is_inference_only):
        return RefusingCaller(runner, calls, NO_BACKWARD)
    try:
        rewritten = calls.first.prepared_for(runner).rewritten
    except NoReferenceError:
        return (
            ModelCaller(runner, calls, runner.exclusions)
            if runner.is_black_box
            else GraphCaller(runner, calls)
        )
    changes_dtypes = bool(set(rewritten.changed.values()) - {"eager"})
    draws = bool(rewritten.program.draws)  # Only the graph holds the shared numbers.
    names_cuda = bool(source.eager and source.eager.met_cuda and not backend.is_on_cuda)
    if has_gradients and not runner.is_black_box and backend.facts.basis == "measured":
        if not (training := for_training(backend)):
            return RefusingCaller(runner, calls, NO_BACKWARD)
        if not (changes_dtypes or names_cuda or draws):
            runner = replace(runner, backend=training)
        elif not backend.facts.is_eager:
            reason = _CHANGES_DTYPES if changes_dtypes else _NAMES_CUDA if names_cuda else _DRAWS
            return RefusingCaller(runner, calls, reason)
    wants_graph = runner.captured or runner.cache or isinstance(source.target.model, ExportedProgram)
    needs_graph = (
        (wants_graph and not has_gradients) or rewritten.program.file or changes_dtypes or names_cuda
    )
    if not isinstance(runner.backend, CallableBackend) or (
        (needs_graph or draws) and not runner.is_black_box
    ):
        return GraphCaller(runner, calls)
    return ModelCaller(runner, calls, _exclusions(runner, source, rewritten))


_CHANGES_DTYPES = (
    "the policy keeps ops in another dtype, which cannot be put into this backend's own backward. "
    "Give numerics.patch(model, policy) as a candidate, or use --backend cpu"
)
_DRAWS = "the model draws random numbers, which this backend's backward cannot be given. Use --backend cpu"
_NAMES_CUDA = "the model names CUDA, so only there can this backend run its backward. Add --device cuda"


def _exclusions(runner: Runner, source: Source, rewritten: Rewritten) -> CompileExclusions:
    """The runner's own, and what the policy's `eager` rules leave uncompiled."""

    def is_eager(module: str) -> bool:
        return bool(
            runner.policy.setting("apply", "eager", Site("", source.dtype, runner.backend.name, module)).value
        )

    modules, given = set(filter(is_eager, source.modules())), runner.exclusions
    left = (node for node, action in rewritten.changed.items() if action == "eager")
    ruled = exclusions_for(node for node in left if info(node).module not in modules)
    return replace(given, lines=given.lines | ruled.lines, modules=given.modules | ruled.modules | modules)


def exclusions_for(nodes: Iterable[fx.Node]) -> CompileExclusions:
    """What leaves these ops uncompiled: their lines, or their modules where only torch's code calls them."""
    places = list(map(info, nodes))
    lines = frozenset((place.file, place.line) for place in places if place.file and place.line)
    return CompileExclusions(lines, frozenset(place.module for place in places if not place.file))


def build_request(
    runner: Runner, calls: Calls, program: Program, exclusions: CompileExclusions
) -> BuildRequest:
    backend, source = runner.backend, calls.first.source
    assert isinstance(backend, CallableBackend)
    return BuildRequest(
        calls.target if backend.keeps_compiles else replace(calls.target, wrapping=None),
        source.dtype,
        runner.seed,
        Precision(source.precision_on(backend.name).dtype) if backend.casts else AS_IS,
        exclusions,
        source.original.default_dtype,
        runner.options(program),
        is_quantised=bool(calls.request.precision.quantised),
    )
