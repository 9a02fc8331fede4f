"""The calls of a comparison as an ONNX candidate takes them, each held against the target's truth."""

import copy
import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from torch import Tensor

from numerics._support.errors import is_out_of_memory, summarize
from numerics.comparison.calls import Turn, Turns
from numerics.comparison.reference import BrokenFileError, NoReferenceError, Subject
from numerics.model.capture.capture import CaptureError
from numerics.model.capture.flat import input_names
from numerics.model.inputs.input_files import in_declared_order
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.model.saved_graph import SavedGraph
from numerics.onnx.candidate import ShippedFile, ShippedSource
from numerics.onnx.cut import traced_of
from numerics.onnx.model import OnnxModel, sizes_of
from numerics.onnx.tracing import NodeError
from numerics.policy.lookup import Policy
from numerics.reference.expectation import Expectation, FileTruth
from numerics.reference.memo import Memo
from numerics.reference.truth import Expected, Truth
from numerics.runners.candidates.matching import matched, mismatch


class FileSubject(Subject):
    """A file on one sample. Its `truth` is the target's, for the outputs that the file has."""

    source: ShippedSource

    def __init__(self, source: ShippedSource, target: Subject) -> None:
        self.source, self.target, self._unrounded = source, target, Memo()
        self.serves, self._memos, self._prepared, self._states = (), None, {}, {}
        self.sample = source.original.feed(source.call.sample)
        self._own = self._truth_of(source.narrowed)
        self.truth = replace(self._own, outputs=_alike(target.truth.outputs, self._own.outputs))

    def _truth_of(self, program: Program, sample: Sample | None = None) -> Truth:
        try:
            return Truth.of(program, sample or program.feed(self.source.call.sample))
        except (RuntimeError, IndexError, TypeError, ValueError, ArithmeticError) as error:
            raise NoReferenceError("reference", f"the file failed in float64: {summarize(error)}") from error

    def expectation(self, program: Program, policy: Policy, backend: str | None) -> Expectation:
        is_shipped = program.weights is self.source.narrowed.weights
        own = functools.cache(lambda: self._own if is_shipped else self._truth_of(program))
        unrounded = None if self.source.model.is_quantised else self.unrounded
        sample, file = program.feed(self.source.call.sample), FileTruth(own, unrounded, _step(self.target))
        return Expectation(program, sample, self.truth, policy, self.source.seed, backend, Memo(), file)

    def unrounded(self, draw: int) -> Truth:
        return self._unrounded.kept(draw, lambda: self._truth_of(*self.source.unrounded(draw)))


def _step(target: Subject) -> str:
    return "conversion" if isinstance(target.source.call.model, OnnxModel) else "export"


def _alike(target: Mapping[str, Expected], own: Mapping[str, Expected]) -> dict[str, Expected]:
    """The target's values in the file's types, as an int32 or a 0 and 1 may stand for an int64 or a bool."""

    def converted(expected: Expected, like: Tensor) -> Expected:
        value = expected.value.to(like.dtype) if like.is_complex() == expected.value.is_complex() else like
        is_whole = value.to(expected.value.dtype).equal(expected.value) if value is not like else False
        return replace(expected, value=value) if is_whole else expected

    return {name: converted(target[name], each.value) for name, each in own.items()}


class FileTurns(Turns):
    def __init__(self, base: Turns, model: SavedGraph) -> None:
        precision = model.precision
        assert isinstance(model, OnnxModel)
        self.base, self.call, self.samples, self.request = base, base.call, base.samples, base.request
        self._file = ShippedFile(model, base.first.source, precision)
        self._last: ShippedSource | None = None
        self._made_up = {}
        self._opening = self._on_file(base.first)
        self._latest = base.first, self._opening
        self.first = self._opening if isinstance(self._opening, Subject) else base.first

    def __len__(self) -> int:
        return len(self.base)

    def given(self) -> Iterator[Turn]:
        return map(self.seen, self.base.given())

    def only(self, indices: Collection[int]) -> Turns:
        fewer = copy.copy(self)
        fewer.base = self.base.only(indices)
        return fewer

    def made_up(self, carries_state: bool) -> list[Turn]:
        if carries_state not in self._made_up:
            self._made_up[carries_state] = list(map(self.seen, self.base.made_up(carries_state)))
        return self._made_up[carries_state]

    def seen(self, turn: Turn) -> Turn:
        if not isinstance(turn.subject, Subject) or isinstance(turn.subject, FileSubject):
            return turn
        if turn.subject is not self._latest[0]:
            is_first = turn.subject is self.base.first
            self._latest = turn.subject, self._opening if is_first else self._on_file(turn.subject)
        return replace(turn, subject=self._latest[1])

    def _on_file(self, target: Subject) -> Subject | NoReferenceError:
        call, last = replace(target.source.call, model=self._file.model), self._last
        try:
            if last and last.holds_for(call):
                source = last.at(call, last.eager)
            else:
                choose = functools.partial(self._outputs, target, last)
                source = ShippedSource(self._file, call.sample, self._ports(target), choose, last)
            assert isinstance(source, ShippedSource)
            self._last = source
            return FileSubject(source, target)
        except NodeError as error:
            return BrokenFileError(
                "run", f"the {_step(target)} is wrong: the model takes these inputs, and in the file {error}"
            )
        except CaptureError as error:
            if is_out_of_memory(error):
                raise
            return NoReferenceError("capture", str(error))
        except NoReferenceError as error:
            return error

    def _ports(self, target: Subject) -> list[tuple[str, str | None]]:
        model, call = self._file.model, target.source.call
        ours = {name: each.shape for name, each in in_declared_order(call).items()}
        theirs = {name: sizes_of(each) for name, each in model.inputs.items()}
        pairs = matched(ours, theirs, f"inputs of {model.name}") if theirs else {}
        if len(pairs) < len(theirs):
            raise mismatch(ours, theirs, f"inputs of {model.name}")
        return [(name, pairs.get(name)) for name in input_names(call)]

    def _outputs(
        self, target: Subject, last: ShippedSource | None, given: dict[str, Tensor]
    ) -> Mapping[str, str]:
        """The first call decides, so that a wrong shape on a later one is a failure, and no other match."""
        truths, program = target.truth.outputs, target.source.original
        if last and set(last.narrowed.output_names) <= truths.keys():
            return dict(zip(last.narrowed.output_names, traced_of(last.narrowed).outputs, strict=True))
        ours = {name: each.value.shape for name, each in truths.items() if name.startswith("output")}
        nodes = {name: node.name for name, node in zip(program.output_names, program.outputs, strict=True)}
        if program.file:
            nodes = dict(zip(program.output_names, traced_of(program).outputs, strict=True))
        theirs = {name: each.shape for name, each in given.items()}
        pairs = matched(ours, theirs, f"outputs of {self._file.model.name}", nodes)
        return {name: pairs[name] for name in ours if name in pairs}
