"""Making a comparison's calls on one backend, which is built as seldom as can be."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from torch import fx
from torch.export import ExportedProgram

from numerics._support.formats.precision import AS_IS, Precision
from numerics._support.torch_internals.dynamo import Restraint
from numerics.comparison.alignment import aligned
from numerics.comparison.calls import Turn, Turns
from numerics.comparison.reference import NoReferenceError, Subject
from numerics.comparison.samples import Family, can_travel
from numerics.comparison.training import training
from numerics.model.program.nodes import info
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.model.quantised.records import Audit
from numerics.model.runs import Ran, Stopped
from numerics.model.saved_graph import SavedGraph
from numerics.policy.rules import Site
from numerics.reference.judge.gradients import NO_BACKWARD
from numerics.runners.backends.base import Shipping
from numerics.runners.backends.build_request import Shipment
from numerics.runners.backends.dynamo import FELL_BACK
from numerics.runners.candidates.base import Candidate, Elsewhere
from numerics.runners.candidates.compiled import OwnCompile
from numerics.runners.runner import Executor
from numerics.runners.sessions.session import Session

Audited = Callable[[Program, Sample, Ran], Audit]


class Caller(contextlib.ExitStack):
    def __init__(self, executor: Executor, turns: Turns) -> None:
        super().__init__()
        (self._executor, self._refusal), self._turns = training(executor, turns), turns
        self._session: Session | None = None
        self._program: Program | None = None
        self._family: Family | None = None
        self._audit: Audited | None = None
        self._calls = 0
        """Since the program last changed, which is how a recording counts them."""
        self.restraint = self._restraint()
        """Set if the backend is called as the model is, and None if it gets the captured graph."""

    def _restraint(self) -> Restraint | None:
        executor, source = self._executor, self._turns.first.source
        if executor.candidate or not isinstance(backend := executor.backend, Shipping):
            return None
        try:
            rewritten = self._turns.first.prepared_for(executor)[0]
        except NoReferenceError:
            return executor.restraint
        needs_graph = executor.captured or executor.cache or isinstance(source.call.model, ExportedProgram)
        needs_graph = (needs_graph and not source.call.gradients) or rewritten.program.file is not None
        needs_graph = needs_graph or bool(source.eager and source.eager.met_cuda and not backend.is_on_cuda)
        if not isinstance(backend, Candidate) and (
            needs_graph or set(rewritten.changed.values()) - {"eager"}
        ):
            return None
        modules = {name for name in source.modules() if _is_left_eager(executor, name, source.dtype)}
        left = (node for node, action in rewritten.changed.items() if action == "eager")
        given, ruled = executor.restraint, restraint_for(n for n in left if info(n).module not in modules)
        return Restraint(given.lines | ruled.lines, given.modules | ruled.modules | modules, given.backend)

    def __call__(self, turn: Turn, subject: Subject) -> Ran | Stopped:
        """Raises `NoReferenceError` where the backend has no program."""
        expectation = subject.prepared_for(self._executor)[1]
        if self._refusal:
            return self._refusal
        program, last = expectation.program, self._program
        self._program, self._calls = program, self._calls + 1 if program is last else 0
        if self.restraint is None:
            samples, known = self._turns.samples, self._family
            self._family = samples.families[turn.index] if samples and turn.index is not None else known
            is_served = last is not None and self._executor.serves_both(last, program)
            if not is_served or self._family is not known or self._session is None:
                self.close()
                serves = list(map(program.feed, self._range(program, subject)))
                opened = self._executor.open(program, serves[0] if serves else expectation.sample, serves)
                self._session = self.enter_context(opened)
                self._audit = self._auditor(program, subject, serves or [expectation.sample])
            ran = self._session.run(expectation.sample)
            if self._audit and isinstance(ran, Ran):
                ran = replace(ran, audit=self._audit(program, expectation.sample, ran))
            return self._as_declared(ran)
        self._session = self._session or self.enter_context(self._open_shipped(self.restraint, program))
        ran = self._session.run(turn.sample)
        if isinstance(ran, Ran) and ran.uncompiled and self.restraint == Restraint() and any(program.ops()):
            reasons = "".join(f" (graph break: {each})" for each in ran.details["break_reasons"][:1])
            ran = Stopped("compile", FELL_BACK + reasons, uncompiled=True)
        if isinstance(ran, Stopped) and subject.source.call.gradients and "requires grad" in ran.reason:
            ran = replace(ran, reason=f"{NO_BACKWARD} ({ran.reason})")
        if isinstance(ran, Ran):
            assert isinstance(self._executor.backend, Shipping)
            ran = aligned(ran, subject, program, self._executor.backend)
        self._executor.keep(program, expectation.sample, ran, self._calls)
        return self._as_declared(ran)

    def _auditor(self, program: Program, subject: Subject, serves: Sequence[Sample]) -> Audited | None:
        """For a quantised file that runs as it is."""
        model = subject.source.call.model
        if not (isinstance(model, SavedGraph) and model.is_quantised and program is subject.source.narrowed):
            return None
        if subject.source.dtype != subject.source.original.dtype:
            return None
        from numerics.comparison.file_audit import file_auditor

        return file_auditor(program, serves, self._executor, self, self._session)

    def _as_declared(self, ran: Ran | Stopped) -> Ran | Stopped:
        """A format that the caller declares picks the gate, whatever the thing shows of itself."""
        declared = self._turns.request.precision.quantised
        if not declared or isinstance(ran, Stopped):
            return ran
        return replace(ran, audit=replace(ran.audit or Audit(), format=declared))

    def _range(self, program: Program, subject: Subject) -> Sequence[Sample]:
        """The samples that span the sizes which one build must take."""
        if not (program.file and self._executor.backend.facts.reads_onnx):
            return subject.serves
        return self._turns.samples.spanning(self._family) if self._turns.samples and self._family else ()

    def _open_shipped(self, restraint: Restraint, program: Program) -> Session:
        executor, turns, backend = self._executor, self._turns, self._executor.backend
        assert isinstance(backend, Shipping)
        shipment = shipment_of(executor, turns, program, restraint)
        if isinstance(backend, Elsewhere):
            return backend.session(shipment, turns.samples or [shipment.call.sample], executor.timeout)
        may_travel = turns.samples.can_travel if turns.samples else can_travel(shipment.call.sample)
        return executor.open_shipped(shipment, turns.first.source.eager, may_travel)


def shipment_of(executor: Executor, turns: Turns, program: Program, restraint: Restraint) -> Shipment:
    backend = executor.backend
    assert isinstance(backend, Shipping)
    source = turns.first.source
    cast = Precision(source.precision_on(backend.name).dtype) if backend.casts else AS_IS
    call = turns.call if isinstance(backend, OwnCompile) else replace(turns.call, wrapping=None)
    default, options = source.original.default_dtype, executor.options(program)
    shipment = Shipment(call, source.dtype, executor.seed, cast, restraint, default, options)
    return replace(shipment, is_quantised=bool(turns.request.precision.quantised))


def restraint_for(nodes: Iterable[fx.Node]) -> Restraint:
    """What leaves these ops uncompiled: their lines, or their modules where only torch's code calls them."""
    places = list(map(info, nodes))
    lines = frozenset((each.file, each.line) for each in places if each.file and each.line)
    return Restraint(lines, frozenset(each.module for each in places if not each.file))


def _is_left_eager(executor: Executor, module: str, dtype: str) -> bool:
    """Whether a rule that names no op sends the whole module to eager PyTorch."""
    return bool(
        executor.policy.setting("apply", "eager", Site("", dtype, executor.backend.name, module)).value
    )
