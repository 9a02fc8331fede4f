"""Making and judging explored calls on one runner."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from numerics._support.errors import NumericsError, OpError, is_out_of_memory
from numerics._support.formats.floats import FORMATS, HALVES
from numerics._support.tensors import is_inexact
from numerics._support.time_limits import is_out_of_time
from numerics.comparison.callers import open_caller
from numerics.comparison.calls import Call, Calls
from numerics.comparison.check import blank_result
from numerics.comparison.checker import RunnerResult
from numerics.comparison.exploring.space import Edits, Space, Step, words_for
from numerics.comparison.holding import Holder
from numerics.comparison.reference import NoReferenceError, Reference
from numerics.model.program.interpreter import Interpreter
from numerics.model.program.outputs import is_gradient
from numerics.model.program.sample import Sample
from numerics.model.runs import Run, Stopped
from numerics.reference.expectation import Expectation
from numerics.reference.judge.explored import (
    Finding,
    Scope,
    Usual,
    is_the_targets_own,
    judge_explored,
    usual_outputs,
)
from numerics.reference.judge.judge import judge, stopped
from numerics.reference.judge.records import FAIL
from numerics.reference.undefined import is_on_a_kink, is_undefined
from numerics.runners.backends.base import CallableBackend
from numerics.runners.candidates.base import OfflineCandidate


class UnexplorableError(Exception):
    """No call can be made beside the samples."""


class Trials(contextlib.AbstractContextManager["Trials"]):
    """Each call starts from the state that the model was given in. Only counts are kept of it."""

    def __init__(self, judged: RunnerResult) -> None:
        runner, calls = judged.runner.plain(), judged.calls.taken_by(None)
        backend = runner.backend
        if backend.facts.basis == "recorded":
            raise UnexplorableError("it holds only the outputs of the samples. Explore where it can run")
        if calls.first.serves:  # A build for the samples' sizes need not take others.
            self._calls = Calls(calls.target, None, calls.request).taken_by(runner.candidate)
        else:
            self._calls = calls.taken_by(runner.candidate)
        self._first = self._like = self._calls.taken_by(None).first
        self.space = Space(calls, self._first.source.original)
        self._has_state = not self._calls.is_stateless
        self.can_restart = not runner.is_black_box or (isinstance(backend, CallableBackend) and backend.wraps)
        self.is_offline = isinstance(backend, OfflineCandidate)
        if self._has_state and not (self.can_restart or self.is_offline):
            raise UnexplorableError("it keeps its state between calls. Give a builder of it")
        self.runner = (
            replace(runner, captured=True) if self._first.has_state and not runner.is_black_box else runner
        )
        self._caller = open_caller(self.runner, self._calls)
        self._blank = replace(
            blank_result(judged.result.case, runner, judged.result.dtype), applied=judged.result.applied
        )
        self._caller.expect([])
        self._traces = self._caller.carries_state or (
            backend.facts.is_eager and not runner.policy.has("apply")
        )
        self._layout: object = None
        self.made = self.skipped = self.refused = self.compiles = 0
        self.doubt: str | None = None
        """How it stopped on a call that it had no reason to refuse."""
        self.last: Sample | None = None
        self._usual: dict[str, Usual] = {}
        self._lost = _lost_outputs(self._first)
        self._start()

    def _start(self) -> None:
        """Call it on the sample, which a lazy build takes as its example."""
        call = self._calls.seen(Call("sample 0", self.space.sample, self._first))
        if isinstance(run := self._run(call), Stopped):
            raise UnexplorableError(f"it did not run on the sample again: {run.reason}")
        expectation = call.checked_reference().prepared_for(self.runner).expectation
        self._usual = usual_outputs(expectation, run, judge(expectation, run, self._blank))
        self.compiles = 0

    @property
    def is_called_as_the_model(self) -> bool:
        return self._caller.carries_state and not self.is_offline

    @property
    def builds_by_layout(self) -> bool:
        """Whether each change of a size or a stride, back to the sample's too, costs a compile."""
        is_file = self.runner.runs_the_file(self._calls.first.source.narrowed)
        return self.runner.backend.facts.compiles and not (self._caller.carries_state or is_file)

    @property
    def has_a_file(self) -> bool:
        return self._calls.first.source.is_saved_graph

    @property
    def sees_layouts(self) -> bool:
        """A file, and whatever goes through an exporter, is given dense copies."""
        return not (self.is_offline or self.has_a_file or self.runner.backend.facts.exports)

    def accepts(self, sample: Sample) -> bool:
        """Whether the model runs on the sample."""
        return self._calls.outputs_on(replace(self._calls.target, sample=sample)) is not None

    def attempts(self, many: Sequence[Edits]) -> Iterator[Finding | None]:
        """The finding of each call. None for one that is no valid call, or that was refused."""
        samples: Iterator[Sample | None] = map(self.space.made, many)
        if self.is_offline and not self._has_state:  # One start of a command serves them all.
            made = [sample if sample and self.accepts(sample) else None for sample in samples]
            self._caller.expect(list(filter(None, made)))
            samples = iter(made)
        for edits, sample in zip(many, samples, strict=True):
            yield self.attempt(edits, sample) if sample else None

    def attempt(self, edits: Edits, sample: Sample | None = None) -> Finding | None:
        if not (sample := sample or self.space.made(edits)):
            return None
        self.made += 1
        try:
            finding = self._judged(edits, sample)
        except (NoReferenceError, NumericsError, OpError) as error:
            if is_out_of_memory(error) or is_out_of_time(error):
                self.doubt = self.doubt or f"when {words_for(edits)}, no truth was reached in time or memory"
            finding = None
        self.skipped += finding is None
        return finding

    def afresh(self, edits: Edits, earlier: Sequence[Sample]) -> Finding | None:
        """The finding on a new build, which has made only these calls before."""
        self._caller.close()
        for sample in earlier:
            self._run(self._call(sample))
        return self.attempt(edits)

    def expectation(self, sample: Sample) -> Expectation:
        """Raises `NoReferenceError` where the call has none."""
        return self._call(sample).checked_reference().prepared_for(self.runner).expectation

    def _call(self, sample: Sample) -> Call:
        like = self._first if sample.shapes == self.space.sample.shapes else self._like
        own = self._calls.alone(like, sample, self._traces)
        if _lost_outputs(own) - self._lost:
            raise NoReferenceError("reference", "the model itself gives NaN or inf")
        self._like = own if own.source.original is not self._first.source.original else self._like
        return self._calls.seen(Call("an explored call", sample, own))

    def _run(self, call: Call) -> Run | Stopped:
        layout = [(tensor.shape, tensor.stride()) for tensor in call.sample.tensors]
        keeps_state = self._has_state and self._caller.carries_state
        if keeps_state or (layout != self._layout and self.builds_by_layout):
            self._caller.close()
        self._layout = layout
        run = self._caller.run(call)
        self.compiles += run.compiles * (not keeps_state)
        if isinstance(run, Stopped) and (run.stage != "run" or run.has_crashed):
            self._caller.close()
        return run

    def _judged(self, edits: Edits, sample: Sample) -> Finding | None:
        call, scope = self._call(sample), self.space.scope_of(sample)
        keeps_values = all(edit.step in (Step.SIZE, Step.LAYOUT) for edit in edits)
        if not isinstance(call.reference, Reference):
            return self._after_refusal(call.reference.stopped, edits, sample, scope)
        call.reference.prepared_for(self.runner)
        call, run = Holder(self.runner)(call, self._run(call))
        if isinstance(run, Stopped):
            return self._after_refusal(run, edits, sample, scope)
        reference = call.checked_reference()
        expectation = reference.prepared_for(self.runner).expectation
        self.last, ways = sample, self.runner.backend.alternatives(expectation.program).values()
        others = (
            replace(self.runner, backend=way).run(expectation.program, expectation.sample) for way in ways
        )
        findings = []
        for outcome in itertools.chain([run], others):
            if isinstance(outcome, Run):
                findings.append(
                    finding := judge_explored(
                        expectation, outcome, self._blank, scope, self._usual, keeps_values
                    )
                )
                if finding and finding.failure:
                    return None if self._is_excused(finding, reference.model, scope) else finding
        known = [finding for finding in findings if finding]
        return (
            Finding(max(one.used for one in known), all(one.is_adequate for one in known)) if known else None
        )

    def _after_refusal(self, run: Stopped, edits: Edits, sample: Sample, scope: Scope) -> Finding | None:
        """What was built may refuse sizes that no range asks for, layouts, and values beyond the samples'."""
        self.refused += 1
        if run.is_unfaithful:  # A file that leaves a size open is built for that size.
            return Finding(math.inf, failure=stopped(self._blank, run))
        resized = {
            axis for axis in self.space.axes() if sample.shapes[axis[0]][axis[1]] != self.space.size_of(axis)
        }
        is_free = any(edit.step == Step.LAYOUT for edit in edits) or scope == Scope.BEYOND
        is_free = is_free or any(
            edit.step == Step.SIZE and resized.isdisjoint(self.space.ranges.sizes) for edit in edits
        )
        if run.has_crashed or run.at_limit or not is_free:
            self.doubt = self.doubt or f"when {words_for(edits)}, it stopped: {run.reason}"
        return None

    def _is_excused(self, finding: Finding, model: Reference, scope: Scope) -> bool:
        assert finding.failure is not None
        own = model.expectation(model.source.original, self.runner.policy, None)
        if is_undefined(own.program, own.sample):
            return True
        failed = [output.name for output in finding.failure.outputs if output.verdict == FAIL]
        is_finite = not any(
            one.measurement and one.measurement.nonfinite_mismatches for one in finding.failure.outputs
        )
        if failed and all(map(is_gradient, failed)) and is_finite and is_on_a_kink(own.program, own.sample):
            return True
        is_asked = scope == Scope.RANGE and not all(output.adequate for output in finding.failure.outputs)
        return not is_asked and is_the_targets_own(
            finding.failure, own, Run(tuple(Interpreter().run(own.program, own.sample.tensors)))
        )

    def __exit__(self, *exception: object) -> None:
        self._caller.close()
        self.runner.release()


def _lost_outputs(reference: Reference) -> set[str]:
    """Those in which the model gives NaN or inf. That of a model in 16 bits is taken in float32."""
    eager, dtype = reference.source.eager, reference.source.original.dtype
    largest = FORMATS["float32" if dtype in HALVES else dtype].max
    values = [(name, truth.value) for name, truth in reference.truth.outputs.items()]
    values += eager.outputs.items() if eager and dtype not in HALVES else ()
    wide = ((name, value) for name, value in values if is_inexact(value) and value.itemsize > 2)
    return {
        name
        for name, value in wide
        if not bool((value.abs() <= min(largest, torch.finfo(value.dtype).max)).all())
    }
