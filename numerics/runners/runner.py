"""`Runner`: one backend or candidate, with all that it is run under."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, TypeVar

from numerics._support import workers
from numerics._support.formats.floats import HALVES
from numerics._support.logs import Progress, quietly
from numerics._support.torch_internals.dynamo import CompileExclusions
from numerics.model.capture.eager import EagerRun
from numerics.model.program.files import CutError
from numerics.model.program.nodes import op_of, site_of
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.model.program.weights import Weights
from numerics.model.runs import Run, Stopped
from numerics.model.saved_graph import SavedGraph
from numerics.policy.lookup import Policy
from numerics.policy.rules import Site
from numerics.runners.backends.base import Backend, CallableBackend, Job
from numerics.runners.backends.build_request import BuildRequest
from numerics.runners.backends.options import RuntimeFlags
from numerics.runners.candidates.base import Candidate
from numerics.runners.sessions.callables import CallableSession
from numerics.runners.sessions.isolated import Remote, WorkerSession, arrives, open_received, warm
from numerics.runners.sessions.pieces import PiecewiseSession
from numerics.runners.sessions.session import ReplayBackend, Session, StoppedSession
from numerics.runners.sessions.stages import LocalSession, answer

T = TypeVar("T")


class Recorder(Protocol):
    """Stores what a runner runs."""

    def session(self, runner: "Runner", program: Program, session: Session) -> Session:
        """The session, with each of its calls stored."""

    def keep(self, runner: "Runner", program: Program, sample: Sample, run: Run | Stopped, call: int) -> None:
        """Store a call that was made as the model is called."""


class WarmUp(Protocol):
    """The range of shapes and the earlier calls that a fault needs in order to show."""

    def samples(self, program: Program) -> tuple[Sequence[Sample], Sequence[Sample]]:
        """The inputs of a program or a piece that span its build, and those to call it on first."""


@dataclass(frozen=True)
class Runner:
    """A backend, with the policy and the limits that it runs under."""

    backend: Backend
    policy: Policy
    seed: int
    timeout: float
    progress: Progress = quietly
    cache: Path | None = None
    """Where compiled forms are kept for later processes, from `cache.checked_cache`."""
    captured: bool = False
    """Whether the backend gets the captured graph even if it could take the user's own model."""
    exclusions: CompileExclusions = CompileExclusions()  # noqa: RUF009
    candidate: SavedGraph | None = None
    """A graph that the backend runs in place of the model's."""
    waivers: tuple[str, ...] = ()
    recorder: Recorder | None = None
    warm_up: WarmUp | None = None

    @property
    def candidate_name(self) -> str | None:
        shipped = self.backend if isinstance(self.backend, Candidate) else self.candidate
        return shipped.name if shipped else None

    @property
    def is_black_box(self) -> bool:
        """Whether it can only be called as a whole, so that no op of it can be exposed or changed."""
        return isinstance(self.backend, Candidate)

    @property
    def is_probed(self) -> bool:
        """Whether calls are made up for it. Eager PyTorch on our own capture has nothing to bake in."""
        return self.backend.repeats or (self.candidate is not None and self.backend.facts.exposes)

    def runs_the_file(self, program: Program) -> bool:
        """Whether the backend is given the file that the program was read from, in place of the program."""
        return program.file is not None and self.backend.facts.reads_onnx

    def plain(self) -> "Runner":
        """The runner without recording and without earlier calls."""
        return replace(self, recorder=None, warm_up=None)

    @property
    def label(self) -> str:
        return f"{self.candidate.name} on {self.backend.label}" if self.candidate else self.backend.label

    def warm(self) -> None:
        if self.backend.facts.isolated and self.backend.unavailable() is None:
            warm(self.backend.name)

    def release(self) -> None:
        """Have the backend's worker free the weights that it was sent."""
        workers.forget(self.backend.name)

    def open(self, program: Program, example: Sample, serves: Sequence[Sample] = ()) -> Session:
        """The program on the backend, built for `example` and for the shapes of `serves`."""
        is_live = not isinstance(self.backend, ReplayBackend)
        session: Session
        if is_live and (reason := self.backend.unavailable()):
            session = StoppedSession(Stopped("load", reason))
        elif is_live and program.has_eager_ops:
            session = PiecewiseSession(program, lambda piece, inputs: self._open_warm(piece, inputs, ()))
        else:
            session = self._open_warm(program, example, serves)
        return self.recorder.session(self, program, session) if self.recorder else session

    def _open_warm(self, program: Program, example: Sample, serves: Sequence[Sample]) -> Session:
        if self.warm_up is None:
            return self._open_whole(program, example, serves)
        serves, earlier = self.warm_up.samples(program)
        session = self._open_whole(program, next(iter((*serves, *earlier, example))), serves)
        session.run_all(earlier)
        return session

    def open_beside(
        self, host: Session | None, program: Program, example: Sample, serves: Sequence[Sample]
    ) -> Session:
        """As `open`, but in the worker of `host`, if that has one."""
        if isinstance(host, WorkerSession) and isinstance(job := self.job(program, example, serves), Job):
            return host.beside(functools.partial(LocalSession, self.backend, job, self.cache))
        return self.open(program, example, serves)

    def _open_whole(self, program: Program, example: Sample, serves: Sequence[Sample]) -> Session:
        backend, job = self.backend, self.job(program, example, serves)
        if isinstance(job, Stopped):
            return StoppedSession(job)
        if isinstance(backend, ReplayBackend):
            return backend.session(job)
        if backend.facts.isolated:
            remote = Remote(backend.name, job, self.timeout, self._report)
            return WorkerSession(
                remote, functools.partial(LocalSession, backend, job, self.cache), backend.facts.compiles
            )
        return LocalSession(backend, job, self.cache, self._report)

    def job(self, program: Program, example: Sample, serves: Sequence[Sample] = ()) -> Job | Stopped:
        job = Job(program, example, self.options(program), serves)
        if not (program.file and self.runs_the_file(program)):
            return job
        try:
            file = program.file.job(program.graph)
        except CutError as error:
            return Stopped("compile", str(error))
        return replace(job, program=replace(program, weights=Weights(), file=None), file=file)

    def serves_both(self, first: Program, second: Program) -> bool:
        """Whether a session for one program can make the calls of the other."""
        if self.recorder or first.file is None or first.has_eager_ops or second.has_eager_ops:
            return first is second
        return first is second or (self.backend.facts.reads_onnx and first.file.is_same(second.file))

    def open_callable(self, request: BuildRequest, eager: EagerRun | None, may_travel: bool) -> Session:
        """The backend as the user would call it. `eager` is the model's own run on the first sample."""
        backend = self.backend
        assert isinstance(backend, CallableBackend)
        if reason := backend.unavailable():
            return StoppedSession(Stopped("load", reason))
        if backend.facts.isolated and (may_travel or not backend.wraps):
            remote = Remote(backend.name, None, self.timeout, self._report)
            if arrives(request, eager if backend.wraps else None, remote):
                return WorkerSession(remote, functools.partial(open_received, backend), compiles=True)
            remote.close()
        return CallableSession(backend, request, self._report)

    def run(self, program: Program, sample: Sample) -> Run | Stopped:
        """Build the program for one call, and make it."""
        with self.open(program, sample) as session:
            return session.run(sample)

    def ask(self, question: Callable[[Job], T], job: Job) -> T | Stopped:
        """Call one of the backend's own methods where its compiler runs."""
        if reason := self.backend.unavailable():
            return Stopped("load", reason)
        if not self.backend.facts.isolated:
            return answer(job, question, self.backend.load, quietly)
        with Remote(self.backend.name, job, self.timeout) as remote:
            return remote.call(answer, job, question, self.backend.load)

    def _report(self, stage: str) -> None:
        self.progress(f"{self.backend.name}: {stage}")

    def options(self, program: Program) -> RuntimeFlags:
        """The runtime's flags. Each holds for a whole graph, so every op that it reaches must allow it."""
        name, policy = self.backend.name, self.policy

        def allowed(kinds: str, example: str, dtype: str, key: str, value: object) -> bool:
            nodes = (node for node in program.ops() if policy.class_of(op_of(node)) in kinds.split())
            used = [site_of(node, name) for node in nodes]
            sites = [site for site in used if site.dtype == dtype] or [Site(example, dtype, name)]
            return all(policy.setting("require", key, site).value == value for site in sites)

        return RuntimeFlags(
            tf32_matmul=allowed("matmul", "aten.mm.default", "float32", "tf32", True),
            tf32_convolution=allowed("convolution", "aten.convolution.default", "float32", "tf32", True),
            half_accumulation=tuple(
                d for d in HALVES if allowed("matmul", "aten.mm.default", d, "accumulate", d)
            ),
            seed=self.seed,
            tf32=allowed("matmul convolution attention", "aten.mm.default", "float32", "tf32", True),
            strict_nans=bool((strict := policy.tables.get("conformance.strict_nans")) and strict.value),
        )
