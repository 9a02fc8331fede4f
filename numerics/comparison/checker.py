"""`Checker`: one runner, built once, on which any number of calls are checked."""

import contextlib
from dataclasses import dataclass, replace

from torch import Tensor

from numerics._support.errors import NumericsError, OpError, counted, summarize
from numerics.comparison.callers import open_caller
from numerics.comparison.calls import Call, Calls
from numerics.comparison.check import CheckedCall, blank_result, check_reference
from numerics.comparison.decoding.check import CheckedReply, Decoding
from numerics.comparison.holding import Holder, file_fails
from numerics.comparison.patterns import pattern_of
from numerics.comparison.quantised_callables import with_unquantised
from numerics.comparison.reference import Reference
from numerics.comparison.unchecked_parts import unchecked_parts
from numerics.model.capture.flat import input_names
from numerics.model.program.outputs import is_returned
from numerics.model.program.sample import Sample
from numerics.model.runs import Run, Stopped
from numerics.reference.judge.claims import FINISH_CLAIM, concluded, with_declared
from numerics.reference.judge.judge import stopped
from numerics.reference.judge.made_up import judge_made_up, unshown_influence
from numerics.reference.judge.records import FAIL, INCONCLUSIVE, Result, Unchecked
from numerics.reference.judge.summary import Summary
from numerics.runners.backends.base import CallableBackend
from numerics.runners.runner import Runner
from numerics.runners.sessions.stages import same_outputs


@dataclass(frozen=True)
class RunnerResult:
    """What one runner came to, with what a diagnosis goes on from."""

    result: Result
    runner: Runner
    call: Call
    """The worst one."""
    checked: CheckedCall
    is_callable: bool
    """Whether it was called as the model is, and not through the captured graph."""
    calls: Calls
    """All of them, as it took them."""
    found: tuple[Sample, ...] = ()
    """The explored calls that fail, each after those that it needs."""
    reply: CheckedReply | None = None
    """The worst of decoding."""


class Checker(contextlib.AbstractContextManager["Checker"]):
    """Every verdict of `compare`, `shapes`, the fixture and a fix's verification comes through here."""

    def __init__(self, runner: Runner, calls: Calls, case: str, timed: bool = False) -> None:
        self.runner, self.calls, self._case, self._timed = (
            runner,
            calls.taken_by(runner.candidate),
            case,
            timed,
        )
        self._caller = open_caller(runner, self.calls)
        self._hold = Holder(runner)
        self._last: Reference | None = None
        """The target's, of the latest call that had one."""
        self.restart_summary()

    def restart_summary(self) -> None:
        """Have `outcome` forget the calls so far. What was built stays, with its state."""
        self._summary = Summary(self.calls.request.metrics, self.runner.waivers)
        self._worst: tuple[Call, CheckedCall] | None = None
        self._reply: CheckedReply | None = None

    def check(self, sample: Sample, independent: bool = False) -> Result:
        """Make one more call, and judge it. It goes on from the state that the last one left, unless
        `independent`."""
        if independent and self._last and self._last.has_state and self._caller.carries_state:
            if not (
                isinstance(self._caller.runner.backend, CallableBackend) and self._caller.runner.backend.wraps
            ):
                raise NumericsError(
                    f"{self.runner.label} keeps its state between calls. Give a builder of it."
                )
            self._caller.close()
        name = f"sample {len(self._summary.given)}"
        return self.add(self.calls.following(None if independent else self._last, sample, name)).result

    def add(self, own: Call, is_last: bool = False) -> CheckedCall:
        """Make one of the target's calls, and judge it. The last is followed by those that we make up."""
        self._last = own.reference if isinstance(own.reference, Reference) else self._last
        call = self.calls.seen(own)
        run, further = self._caller.run(call, self._timed), list[tuple[Call, Run | Stopped]]()
        call, run = self._hold(call, run)
        if is_last:  # The worker is free again before single ops need it.
            if isinstance(run, Run) and self._last and not file_fails(call, run, self.runner):
                made_up = map(self.calls.seen, self._caller.made_up(self._last))
                further = [(extra, self._caller.run(extra)) for extra in made_up]
            self._caller.close()
        reference = call.reference if isinstance(call.reference, Reference) else self.calls.first
        checked = check_reference(reference, self.runner, self._case, self.calls.request.per_op, run)
        if isinstance(run, Run) and (
            audited := with_unquantised(run, checked.result, call, self.runner, self.calls)
        ):
            checked = check_reference(reference, self.runner, self._case, self.calls.request.per_op, audited)
        if isinstance(run, Run):
            checked = replace(checked, result=self._with_caveats(checked.result, reference))
        self._keep(call, checked)
        for extra, outcome in further if checked.result.verdict != FAIL else ():
            try:
                self._add_made_up(*self._hold(extra, outcome), call, checked)
            except OpError as error:
                reason = f"the reference failed: {summarize(error)}"
                self._summary.unchecked += unshown_influence(extra.inputs, extra.name, reason)
        if isinstance(run, Run):
            self._score(reference, checked)
        if is_last:
            self.runner.release()
        return checked

    def decode(self, decoding: Decoding) -> None:
        """After the last call, judge the steps of a target that generates."""
        assert self._worst is not None
        self._reply = decoding.add_to(self._summary, self.runner, self._worst[1].run)

    def _with_caveats(self, result: Result, reference: Reference) -> Result:
        file, precision = self.runner.candidate, self.calls.request.precision
        if file and (declared := precision.dtype or precision.quantised):
            result = with_declared(result, declared, reference.source.dtype, file.is_quantised)
        return concluded(result, unchecked_parts(reference, self.runner), self.runner.waivers)

    def _score(self, reference: Reference, checked: CheckedCall) -> None:
        truth = {
            name: expected.value for name, expected in reference.truth.outputs.items() if is_returned(name)
        }
        whole = {
            name: value
            for name, value in checked.outputs().items()
            if name in truth and isinstance(value, Tensor) and value.shape == truth[name].shape
        }
        if truth:
            self._summary.scores.add(len(self._summary.given) - 1, whole, truth)
        if isinstance(checked.run, Run) and checked.run.audit and (note := checked.run.audit.note):
            self._summary.notes.append(note)
        if isinstance(checked.run, Run):
            where = f"on sample {len(self._summary.given) - 1}, " * (len(self.calls) > 1)
            self._summary.notes += (where + note for note in checked.run.notes)

    def _add_made_up(self, call: Call, run: Run | Stopped, given: Call, first: CheckedCall) -> None:
        runner = self.runner
        blank = replace(blank_result(self._case, runner, first.result.dtype), applied=first.result.applied)
        if isinstance(run, Stopped):
            # A recording speaks only of its own calls, and our own capture of the model reads every input.
            is_ours = run.stage in ("capture", "reference") and not (runner.candidate_name and call.inputs)
            if run.is_absent or (is_ours and not run.at_limit):
                return
            result = stopped(blank, run)
        elif call.reference is given.reference and _is_repeat(run, first.run):
            result = replace(first.result, unchecked=())
        else:
            expectation, before = (
                made.checked_reference().prepared_for(runner).expectation for made in (call, given)
            )
            result = judge_made_up(expectation, run, blank, call.inputs, (before, first.run))
        if result.verdict == FAIL or result.stage == "compare":
            shown = [output for output in result.outputs if output.verdict != INCONCLUSIVE]
            if shown or result.verdict == FAIL:
                self._keep(
                    call, CheckedCall(concluded(replace(result, unchecked=())), run, runner), is_made_up=True
                )
                return
            if not call.inputs or any(output.verdict == INCONCLUSIVE for output in first.result.outputs):
                return  # The given call's outputs are unchecked already.
        self._summary.unchecked += unshown_influence(call.inputs, call.name, result.reason)

    def _keep(self, call: Call, checked: CheckedCall, is_made_up: bool = False) -> None:
        if self._summary.add(checked.result, call.name, call.sample, is_made_up):
            self._worst = call, checked

    def outcome(self) -> RunnerResult:
        """The result of all the calls so far."""
        assert self._worst is not None
        result, samples = self._summary.result(), self.calls.samples
        if samples and len(samples) == len(result.samples):
            verdicts, names = [row.verdict for row in result.samples], list(input_names(self.calls.target))
            result = replace(result, pattern=pattern_of(verdicts, samples, names))
        return RunnerResult(
            result, self.runner, *self._worst, self._caller.carries_state, self.calls, reply=self._reply
        )

    def so_far(self) -> Result:
        """The result of a check that was stopped, which is never a pass."""
        reason = f"it was stopped after {len(self._summary.given):,} of {counted(len(self.calls), 'sample')}"
        if self._worst is None:
            return stopped(
                blank_result(self._case, self.runner, self.calls.first.source.dtype), Stopped("run", reason)
            )
        return concluded(self._summary.result(), [Unchecked(FINISH_CLAIM, reason)])

    def __exit__(self, *exception: object) -> None:
        self._caller.close()
        self.runner.release()


def _is_repeat(run: Run, first: Run | Stopped) -> bool:
    return isinstance(first, Run) and not run.changed_inputs and same_outputs(run.outputs, first.outputs)


def check_calls(calls: Calls, runner: Runner, case: str) -> RunnerResult:
    """Every call on one runner."""
    with Checker(runner, calls, case) as checker:
        for number, call in enumerate(calls.own(), start=1):
            checker.add(call, is_last=number == len(calls))
        return checker.outcome()
