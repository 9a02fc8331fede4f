"""Judging a call in which a close decision may have changed a length, with that held as the truth took it."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from numerics._support.errors import OpError
from numerics._support.formats.floats import HALVES
from numerics.comparison.calls import Call
from numerics.comparison.reads import other_path
from numerics.comparison.reference import NoReferenceError, Reference
from numerics.model.capture.capture import CaptureError
from numerics.model.program.interpreter import Interpreter
from numerics.model.program.outputs import is_gradient
from numerics.model.runs import Run, Stopped
from numerics.model.sizing import sizing_decisions
from numerics.reference.expectation import Expectation
from numerics.reference.held import Flip
from numerics.reference.judge.judge import gate_error
from numerics.runners.runner import Runner

Outcome = tuple[Call, Run | Stopped]


class Holder:
    """Runs a call again with its sizing decisions held, and with what they weigh as further outputs.

    Those outputs are judged as any other, so a flip is accepted only where its inputs are sound.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._latest: tuple[Reference, Run | Stopped] | None = None

    def __call__(self, call: Call, run: Run | Stopped) -> Outcome:
        """The call and its run as they are to be judged. Both stay as they are if holding shows nothing."""
        with contextlib.suppress(CaptureError, NoReferenceError, OpError):
            if isinstance(free := call.reference, Reference) and self._is_needed(free, run):
                return self._held(call, free, run) or (call, run)
        return call, run

    def _is_needed(self, free: Reference, run: Run | Stopped) -> bool:
        runner, original = self._runner, free.model.source.original
        if runner.is_black_box or free.has_state or any(map(is_gradient, original.output_names)):
            return False
        if not original.derived(sizing_decisions):
            return False
        expectation = free.prepared_for(runner).expectation
        if isinstance(run, Stopped):  # A traced graph has the truth's sizes in it.
            return run.stage == "run" and not run.at_limit and not runner.runs_the_file(expectation.program)
        if run.repeated or len(run.outputs) != len(expectation.program.output_names):
            return False
        if run.effects is not None:  # Another thing than the graph ran, so only another length is excused.
            return bool(_resized(run.outputs, expectation))
        if free.has_flipped or not _is_adequate(expectation, run) or _baseline_misses(expectation, run):
            return True
        # A size that the trace made a constant hides the flip from the outputs.
        return not runner.runs_the_file(expectation.program) and bool(other_path(expectation, runner))

    def _held(self, call: Call, free: Reference, run: Run | Stopped) -> Outcome | None:
        held, runner = free.holding, self._runner
        prepared = held.prepared_for(runner)
        if self._latest is None or self._latest[0] is not held:
            program = held.hold(prepared.rewritten.program, shows=True)
            self._latest = held, runner.run(program, prepared.expectation.sample)
        shown, expectation = self._latest[1], prepared.expectation
        if isinstance(shown, Stopped) or len(shown.outputs) != len(expectation.truth.outputs) + len(
            held.held
        ):
            return None
        returned, judged = len(free.truth.outputs), len(expectation.program.output_names)
        if not all(isinstance(value, Tensor) for value in shown.outputs) or _resized(
            shown.outputs, expectation
        ):
            return None
        flips = _flips(
            held, shown.outputs[returned:judged], shown.outputs[judged:], expectation.program.dtype
        )
        if isinstance(flips, str):
            return (call, replace(run, notes=(*run.notes, flips))) if isinstance(run, Run) else None
        if isinstance(run, Stopped) and not flips and not _has_other_sizes(free, runner):
            return None
        own = run if isinstance(run, Run) else shown
        if flips and _nonfinite(own.outputs[:returned]) <= _nonfinite(shown.outputs[:returned]):
            report = {"flips": [asdict(flip) for flip in flips]}
            outputs, note = (
                shown.outputs[:judged],
                _note(flips, _resized(own.outputs[:returned], expectation)),
            )
            own = replace(own, outputs=outputs, details={**own.details, **report}, notes=(note,))
        else:  # What the thing itself gave is judged.
            own = replace(own, outputs=(*own.outputs[:returned], *shown.outputs[returned:judged]))
        return replace(call, reference=held), own


def file_fails(call: Call, run: Run, runner: Runner) -> bool:
    """Whether it is the run of a file, and misses the gate. No further call can then change the verdict."""
    with contextlib.suppress(NoReferenceError, OpError):
        expectation = call.checked_reference().prepared_for(runner).expectation
        if expectation.program.file and not (runner.is_black_box or runner.recorder):
            return not _is_adequate(expectation, run)
    return False


def _has_other_sizes(free: Reference, runner: Runner) -> bool:
    """Whether the graph runs on no backend, as when it was traced on an earlier call that flipped."""
    expectation = free.prepared_for(runner).expectation
    try:
        Interpreter().run(expectation.program, expectation.sample.tensors)
    except OpError:
        return True
    return False


def _is_adequate(expectation: Expectation, run: Run) -> bool:
    gated = replace(expectation, quantised=run.audit.format) if run.audit else expectation
    return gate_error(gated, run.outputs, partly=True)[1]


def _baseline_misses(expectation: Expectation, run: Run) -> bool:
    """Sound 16-bit arithmetic may flip a decision that the runtime does not, and is then no yardstick."""
    if expectation.program.dtype not in HALVES or run.audit:
        return False
    try:
        return not gate_error(expectation, list(expectation.baseline().values()))[1]
    except OpError:
        return True


def _resized(outputs: Sequence[Any], expectation: Expectation) -> list[str]:
    """How the outputs differ from the truth in shape."""
    pairs = zip(expectation.program.output_names, outputs, strict=False)
    return [
        f"{name} has shape {list(value.shape)} in place of {list(shape)}"
        for name, value in pairs
        if isinstance(value, Tensor) and value.shape != (shape := expectation.truth.outputs[name].value.shape)
    ]


def _flips(
    held: Reference, weighed: Sequence[Tensor], outcomes: Sequence[Tensor], dtype: str
) -> list[Flip] | str:
    """A note in their place if the model's op gives another outcome on the run's own data."""
    step, rest, found = torch.finfo(getattr(torch, dtype)).eps, iter(weighed), []
    for decision, outcome in zip(held.held, outcomes, strict=True):
        own = list(itertools.islice(rest, len(decision.weighed)))
        if _nonfinite(own) > _nonfinite(list(decision.weighed.values())):
            continue  # That output fails by itself.
        if not decision.explains(own, outcome, step):
            return (
                f"{decision.name} decides otherwise on the same values: look at its rounding or its threshold"
            )
        found.append(decision.flip(own, outcome, step))
    return list(filter(None, found))


def _nonfinite(outputs: Sequence[Any]) -> int:
    """How many of them have NaN or inf."""
    return sum(isinstance(value, Tensor) and not bool(value.isfinite().all()) for value in outputs)


def _note(flips: Sequence[Flip], resized: Sequence[str]) -> str:
    so = f" So {resized[0]}." if resized else ""
    return f"{'; '.join(map(str, flips))}.{so} That was held as the truth took it, and the rest judged."
