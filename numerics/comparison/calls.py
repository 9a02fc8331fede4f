"""The calls of a comparison in order, each with the model in the state that the calls before left it in."""

import contextlib
import copy
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from torch.export import ExportedProgram

from numerics._support.errors import TargetError
from numerics._support.logs import LOG, quietly
from numerics.comparison.changed_inputs import changed_samples
from numerics.comparison.reference import NoReferenceError, Subject
from numerics.comparison.request import Request
from numerics.comparison.samples import Family, Samples
from numerics.model.capture.capture import CaptureError
from numerics.model.capture.carried import carried_by
from numerics.model.capture.eager import EagerRun, run_eagerly
from numerics.model.program.sample import Sample, varying_dims
from numerics.model.saved_graph import SavedGraph
from numerics.model.source import Source
from numerics.model.target import Call

AGAIN, CHANGED = "a second call with the same inputs", "a call with changed inputs"
HELD_CALLS = 16
"""How many calls may be held in memory, each with its truth."""
_FAMILIES = 4
"""How many graphs with open sizes are held at once, each with a cast of the weights."""


@dataclass(frozen=True)
class Turn:
    name: str
    sample: Sample
    subject: Subject | NoReferenceError
    index: int | None = None
    """Its place among the given samples. None for a call that we made up."""


class Turns:
    def __init__(self, call: Call, samples: Samples | None, request: Request) -> None:
        """Open the first sample. Raises `NoReferenceError` where that has no truth."""
        self.call, self.samples, self.request = call, samples, request
        self._open: dict[Family, tuple[Source | None, Sequence[Sample]]] = {}
        self._kept: list[Turn] | None = None
        self._made_up: dict[bool, list[Turn]] = {}
        self.first = self._subject(call, None, 0)

    def __len__(self) -> int:
        return len(self._kept or self.samples or [self.first])

    def given(self) -> Iterator[Turn]:
        if self._kept:
            yield from self._kept
            return
        yield Turn("sample 0", self.call.sample, self.first, 0)
        last = self.first
        for index in range(1, len(self)):
            assert self.samples is not None
            self.request.progress(f"sample {index + 1} of {len(self)}")
            call = self._after(last, self.samples[index])
            try:
                last = self._subject(call, last, index)
                yield Turn(f"sample {index}", call.sample, last, index)
            except NoReferenceError as error:
                yield Turn(f"sample {index}", call.sample, error, index)

    def seen(self, turn: Turn) -> Turn:
        """One of the target's calls, as what is judged takes it."""
        return turn

    def only(self, indices: Collection[int]) -> "Turns":
        """Just these of the given calls, held in memory so that making them again costs no truth."""
        fewer, turns = copy.copy(self), itertools.islice(self.given(), max(indices) + 1)
        fewer._kept = [turn for turn in turns if turn.index in indices]
        return fewer

    def up_to(self, turn: Turn) -> Iterator["Turns"]:
        """Ever longer runs of calls that end in this one, for finding a short one that shows its fault."""
        if turn.index is None or len(self) == 1:
            yield self
            return
        for indices in dict.fromkeys([(*range(min(turn.index, n)), turn.index) for n in (1, turn.index)]):
            yield self.only(indices)

    def made_up(self, carries_state: bool) -> list[Turn]:
        """The first sample again, and then changed. A built graph is pure, and so carries no state."""
        if len(self.samples or ()) > 1:
            return []
        if carries_state not in self._made_up:
            self._made_up[carries_state] = list(self._make_up(carries_state))
        return self._made_up[carries_state]

    def _make_up(self, carries_state: bool) -> Iterator[Turn]:
        last, sample = self.first, self.call.sample

        def following(sample: Sample) -> Subject | None:
            with contextlib.suppress(NoReferenceError, TargetError, RuntimeError, IndexError):
                if carries_state:
                    return self._subject(self._after(last, sample), last, None)
                call = replace(self.call, sample=sample)
                if call.gradients or isinstance(call.model, SavedGraph):
                    return self._subject(call, self.first, None)
                eager = run_eagerly(call, self.request.seed)
                return Subject(self.first.source.at(call, eager), memos=self.request.memos)
            return None

        if again := following(sample) if carries_state else self.first:
            yield Turn(AGAIN, sample, last := again)
        for changed in () if self.request.keeps_inputs else changed_samples(sample, self.request.seed):
            if (subject := following(changed)) and not _has_new_nans(subject, self.first):
                yield Turn(CHANGED, changed, subject)
                break

    def _after(self, last: Subject, sample: Sample) -> Call:
        source, call = last.source, replace(self.call, sample=sample)
        if isinstance(call.model, ExportedProgram | SavedGraph) or not source.eager:
            return call
        is_cast, precision = source.narrowed is not source.original, self.request.precision
        carried = carried_by(source.call, source.eager, precision, source.seed) if is_cast else ()
        return replace(call, model=source.eager.model, carried=carried)

    def _subject(self, call: Call, last: Subject | None, index: int | None) -> Subject:
        """Use the last programs, or the family's, if they hold for this call. Else capture it by itself."""
        request = self.request
        if isinstance(call.model, SavedGraph):
            return last.following(call) if last else Subject.open(call, request)
        if last is None and len(self.samples or ()) < 2:
            return Subject.open(call, request)
        try:
            eager = run_eagerly(call, request.seed)
        except TargetError as error:
            raise TargetError(f"sample {index}: {error}") from error
        for source, previous, serves in self._reusable(call, eager, last, index):
            with contextlib.suppress(NoReferenceError):
                return Subject(source.at(call, eager), quietly, request.memos, previous, serves)
        return Subject.open(call, request, eager)

    def _reusable(
        self, call: Call, eager: EagerRun, last: Subject | None, index: int | None
    ) -> Iterator[tuple[Source, Subject | None, Sequence[Sample]]]:
        """Sources that may hold for the call, each with the call that it last served and its range."""
        if call.gradients or (last and last.source.rejection):  # A traced graph holds for one path.
            return
        if index is None or self.samples is None:
            yield from [(last.source, last, ())] if last else []
            return
        family = self.samples.families[index]
        is_next = last is not None and family is self.samples.families[index - 1]
        if last and is_next and (last.serves or last.sample.shapes == call.sample.shapes):
            yield last.source, last, last.serves
        if family not in self._open:
            span = self.samples.spanning(family)
            self._open[family] = self._with_open_sizes(replace(call, sample=span[0]), eager, span), span
            self._open = dict(list(self._open.items())[-_FAMILIES:])
        source, serves = self._open[family]
        if source and not (last and is_next and last.serves):
            yield source, None, serves

    def _with_open_sizes(self, call: Call, eager: EagerRun, serves: Sequence[Sample]) -> Source | None:
        if not any(varying_dims(serves)):
            return None
        self.request.progress("capturing the graph with open sizes")
        try:
            return Source(
                replace(call, varying=varying_dims(serves)),
                self.request.precision,
                self.request.seed,
                eager,
            )
        except CaptureError as error:
            LOG.debug("each shape is captured by itself: %s", error)
            return None


def _has_new_nans(changed: Subject, first: Subject) -> bool:
    """Whether the change has left the model's domain."""

    def count(subject: Subject) -> int:
        return sum(int((~each.value.isfinite()).sum()) for each in subject.truth.outputs.values())

    return count(changed) > count(first)
