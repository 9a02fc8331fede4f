"""The calls of a comparison in order, each with the model in the state that the calls before left it in."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram

from numerics._support.errors import OpError, TargetError, call_op
from numerics._support.logs import LOG, quietly
from numerics.comparison.changed_inputs import Change, changes_of
from numerics.comparison.reference import NoReferenceError, Reference
from numerics.comparison.request import Request
from numerics.comparison.samples import Family, Samples
from numerics.model.capture.capture import CaptureError
from numerics.model.capture.carried import carried_by
from numerics.model.capture.eager import EagerRun, run_eagerly
from numerics.model.program.sample import Sample, varying_dims
from numerics.model.saved_graph import SavedGraph
from numerics.model.source import Source
from numerics.model.target import Target
from numerics.runners.sessions.stages import same_outputs

AGAIN = "a second call with the same inputs"
MAX_CACHED_CALLS = 16
"""How many calls may be held in memory, each with its truth."""
_FAMILIES = 4
"""How many graphs with open sizes are held at once, each with a cast of the weights."""
View = Callable[[Reference], Reference | NoReferenceError]
"""Gives a candidate's own reference for one of the target's."""


@dataclass(frozen=True)
class Call:
    """One sample, with what it is held against."""

    name: str
    sample: Sample
    reference: Reference | NoReferenceError
    index: int | None = None
    """Its place among the given samples. None for any other call."""
    inputs: tuple[str, ...] = ()
    """For a made-up call, the inputs whose influence it shows."""

    def checked_reference(self) -> Reference:
        """Raises `NoReferenceError` where the call has none."""
        if isinstance(self.reference, NoReferenceError):
            raise self.reference
        return self.reference


@dataclass(frozen=True)
class ProbeKind:
    """Which made-up calls a runner can take."""

    recaptures: bool = False
    """Whether a call may need another graph of the model, which would cost a backend another build."""
    carries_state: bool = False
    takes_constants: bool = False


class Calls:
    """A target on its samples. References are made one at a time, so that memory stays flat."""

    def __init__(self, target: Target, samples: Samples | None, request: Request) -> None:
        """Open the first sample. Raises `NoReferenceError` where that has no truth."""
        self.target, self.samples, self.request = target, samples, request
        self.fixed_sizes: str | None = None
        """Why no graph with open sizes could be captured, if so."""
        self._open: dict[Family, tuple[Source | None, Sequence[Sample]]] = {}
        self._kept: list[Call] | None = None
        self._made_up: dict[ProbeKind, tuple[Reference | None, list[Call]]] = {}
        self._changes: dict[int, list[Change]] = {}
        self.replies: dict[Hashable, Any] = {}
        """What decoding has worked out, which the check of a fix needs again."""
        self._view: View | None = None
        self._own_first = self.first = self._reference(target, None, 0)

    def __len__(self) -> int:
        return len(self._kept or self.samples or [self.first])

    def taken_by(self, candidate: SavedGraph | None) -> "Calls":
        """The same calls, with the programs of a candidate's own graph. With None, the target's again."""
        calls = copy.copy(self)
        calls._view, calls.first = None, self._own_first
        if candidate is not None:
            from numerics.comparison.onnx_candidate import FileView

            calls._view = FileView(candidate, self._own_first)
            first = calls._view(self._own_first)
            calls.first = first if isinstance(first, Reference) else self._own_first
        return calls

    def seen(self, call: Call) -> Call:
        """One of the target's calls, as what is judged takes it."""
        if self._view is None or not isinstance(call.reference, Reference):
            return call
        return replace(call, reference=self._view(call.reference))

    def given(self) -> Iterator[Call]:
        return map(self.seen, self.own())

    def own(self) -> Iterator[Call]:
        """The given calls, each with the target's own reference."""
        if self._kept:
            yield from self._kept
            return
        name = self.samples.names[0] if self.samples else "sample 0"
        yield Call(name, self.target.sample, last := self._own_first, 0)
        for index in range(1, len(self)):
            assert self.samples is not None
            self.request.progress(f"sample {index + 1} of {len(self)}")
            call = self.following(last, self.samples[index], self.samples.names[index], index)
            last = call.reference if isinstance(call.reference, Reference) else last
            yield call

    def following(self, last: Reference | None, sample: Sample, name: str, index: int | None = None) -> Call:
        """A call after `last`. With None, one from the state that the model was given in."""
        try:
            return Call(name, sample, self._reference(self._after(last, sample, index), last, index), index)
        except NoReferenceError as error:
            return Call(name, sample, error, index)
        except TargetError as error:
            raise (
                error if self.samples and self.samples.targets else TargetError(f"{name}: {error}")
            ) from error.__cause__

    def family_of(self, call: Call) -> Family | None:
        return self.samples.families[call.index] if self.samples and call.index is not None else None

    def only(self, indices: Collection[int]) -> "Calls":
        """Just these of the given calls, held in memory so that making them again costs no truth."""
        fewer, calls = copy.copy(self), itertools.islice(self.own(), max(indices) + 1)
        fewer._kept = [call for call in calls if call.index in indices]
        return fewer

    def up_to(self, call: Call) -> Iterator["Calls"]:
        """Ever longer runs of calls that end in this one, for finding a short one that shows its fault."""
        if call.index is None or len(self) == 1:
            yield self
            return
        for indices in dict.fromkeys([(*range(min(call.index, n)), call.index) for n in (1, call.index)]):
            yield self.only(indices)

    @functools.cached_property
    def is_stateless(self) -> bool:
        """Whether a second call gives what the first did."""
        source = self._own_first.source
        if source.is_saved_graph or not source.eager:
            return True
        again = self.outputs_on(self._after(self._own_first, self.target.sample, 0))
        return not self._own_first.has_state and same_outputs(
            list((again or {}).values()), list((self.outputs_on(self.target) or {}).values())
        )

    def made_up(self, last: Reference | None, kind: ProbeKind) -> list[Call]:
        """After the last given call: a lone sample again, and then the last one with each input changed."""
        if kind not in self._made_up or self._made_up[kind][0] is not last:
            self._made_up[kind] = last, list(self._make_up(last, kind))
        return self._made_up[kind][1]

    def _make_up(self, last: Reference | None, kind: ProbeKind) -> Iterator[Call]:
        index = (self._kept[-1].index or 0) if self._kept else len(self) - 1
        target = self._after(
            None, self.samples[index] if self.samples and index else self.target.sample, index
        )
        like = last = last or self._own_first

        def call_on(sample: Sample, name: str) -> Call:
            nonlocal last
            try:
                if kind.carries_state:
                    reference = last = self._reference(self._after(last, sample, index), last, None)
                else:
                    reference = self._beside(like, replace(target, sample=sample), kind.recaptures)
            except NoReferenceError as error:
                return Call(name, sample, error)
            except TargetError as error:
                return Call(name, sample, NoReferenceError("reference", str(error)))
            return Call(name, sample, reference)

        if len(self.samples or ()) < 2:
            again = call_on(target.sample, AGAIN) if kind.carries_state else Call(AGAIN, target.sample, like)
            if isinstance(again.reference, Reference):
                yield again
        if index not in self._changes and not self.request.keeps_inputs:
            found = changes_of(
                target,
                lambda sample: self.outputs_on(replace(target, sample=sample)),
                self.request.seed,
                self.request.ranges,
            )
            self._changes[index] = list(found)
        for change in self._changes.get(index, ()):
            if change.sample and (kind.takes_constants or not change.is_constant):
                call = call_on(change.sample, change.name)
            else:
                reason = (
                    "it is a Python value, which this cannot be given"
                    if change.sample
                    else "the model accepts no other value that was tried"
                )
                call = Call(change.name, target.sample, NoReferenceError("reference", reason))
            yield replace(call, inputs=change.inputs)

    def alone(self, like: Reference, sample: Sample, traces: bool) -> Reference:
        """That of one more call, from the state that the model was given in.

        With `traces`, a graph that is made anew is traced, in a tenth of the time of an export.
        """
        traces = traces and not isinstance(self.target.model, ExportedProgram)
        return self._beside(
            like, replace(self.target, sample=sample), True, "none was made" if traces else None
        )

    def _beside(
        self, like: Reference, target: Target, recaptures: bool, refusal: str | None = None
    ) -> Reference:
        """From the state that the model was given in, and on the programs of `like` if they hold."""
        if like.source.is_saved_graph:
            return like.following(target)
        eager = self._eager_run(target)
        if not (target.gradients or (like.source.rejection and recaptures)):
            with contextlib.suppress(*([NoReferenceError] if recaptures else [])):
                if like.serves or like.sample.shapes == target.sample.shapes:
                    return Reference(
                        like.source.at(target, eager), quietly, self.request.memos, None, like.serves
                    )
        if refusal := refusal or like.source.rejection:
            with contextlib.suppress(CaptureError, NoReferenceError):
                source = Source(target, self.request.precision, self.request.seed, eager, refusal)
                return Reference(source, memos=self.request.memos)
        return Reference.open(target, self.request, eager)

    def _eager_run(self, target: Target) -> EagerRun:
        try:
            return run_eagerly(target, self.request.seed)
        except CaptureError as error:
            raise NoReferenceError("capture", str(error)) from error

    def outputs_on(self, target: Target) -> Mapping[str, Tensor] | None:
        """What the uncast model gives and writes to its inputs. None if it refuses the sample."""
        try:
            if isinstance(target.model, SavedGraph):
                outputs = call_op(target.model, target.sample.tensors, {})  # type: ignore[arg-type]
            else:
                effects = run_eagerly(replace(target, gradients=None), self.request.seed).effects
                outputs = {**effects.outputs, **effects.written}
        except (OpError, TargetError, CaptureError):
            return None
        return {name: value for name, value in outputs.items() if isinstance(value, Tensor)}

    def _after(self, last: Reference | None, sample: Sample, index: int | None) -> Target:
        """The target on this sample, with the model as the last call left it."""
        if self.samples and self.samples.targets:
            return replace(self.samples.targets[-1 if index is None else index], sample=sample)
        target = replace(self.target, sample=sample)
        if last is None or isinstance(target.model, ExportedProgram) or not (source := last.source).eager:
            return target
        is_cast = source.narrowed is not source.original and not source.is_saved_graph
        carried = (
            carried_by(source.target, source.eager, self.request.precision, source.seed) if is_cast else ()
        )
        return replace(target, model=source.eager.model, carried=carried)

    def _reference(self, target: Target, last: Reference | None, index: int | None) -> Reference:
        """Use the last programs, or the family's, if they hold for this call. Else capture it by itself."""
        request = self.request
        if index == 0 and (len(self.samples or ()) < 2 or isinstance(target.model, SavedGraph)):
            return Reference.open(target, request)
        if index != 0 and self._own_first.source.is_saved_graph:
            return (last or self._own_first).following(target)
        eager = self._eager_run(target)
        for source, previous, serves in self._reusable(target, eager, last, index):
            with contextlib.suppress(NoReferenceError):
                return Reference(source.at(target, eager), quietly, request.memos, previous, serves)
        return Reference.open(target, request, eager)

    def _reusable(
        self, target: Target, eager: EagerRun, last: Reference | None, index: int | None
    ) -> Iterator[tuple[Source, Reference | None, Sequence[Sample]]]:
        """Sources that may hold for the call, each with the call that it last served and its range."""
        if target.gradients:
            return
        if index is None or self.samples is None:
            known = last or self._own_first
            is_alike = known.serves or known.sample.shapes == target.sample.shapes
            if is_alike and not (last and last.source.rejection):  # A traced graph holds for one path.
                yield known.source, last, known.serves
            return
        if last and last.source.rejection:
            return
        family = self.samples.families[index]
        is_next = last is not None and family is self.samples.families[index - 1]
        if last and is_next and (last.serves or last.sample.shapes == target.sample.shapes):
            yield last.source, last, last.serves
        if family not in self._open:
            span = self.samples.spanning(family)
            largest = self._after(None, span[0], family.largest)
            largest = largest if self.samples.targets else replace(target, sample=span[0])
            self._open[family] = self._with_open_sizes(largest, eager, span), span
            self._open = dict(list(self._open.items())[-_FAMILIES:])
        source, serves = self._open[family]
        if source and not (last and is_next and last.serves):
            yield source, None, serves

    def _with_open_sizes(self, target: Target, eager: EagerRun, serves: Sequence[Sample]) -> Source | None:
        if not any(varying := varying_dims(serves)):
            return None
        self.request.progress("capturing the graph with open sizes")
        try:
            return Source(replace(target, varying=varying), self.request.precision, self.request.seed, eager)
        except CaptureError as error:
            LOG.debug("each shape is captured by itself: %s", error)
            self.fixed_sizes = str(error)
            return None
