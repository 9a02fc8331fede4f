"""An ONNX file as a candidate: its own programs, held against the target's truth."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from numerics._support.errors import OpError, counted, is_out_of_memory, summarize
from numerics.comparison.reference import PASS_THE_NOISE, NoReferenceError, Reference
from numerics.model.capture.capture import CaptureError
from numerics.model.capture.flat import input_names
from numerics.model.inputs.input_files import in_declared_order
from numerics.model.program.nodes import origin_of
from numerics.model.program.outputs import is_returned
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.model.quantised.float_weights import FloatWeights
from numerics.model.saved_graph import SavedGraph
from numerics.model.sizing import sizing_decisions
from numerics.model.target import Target
from numerics.onnx.candidate import CandidateFile, CandidateSource
from numerics.onnx.cut import traced_of
from numerics.onnx.decoders import with_blank_past
from numerics.onnx.model import OnnxModel, sizes_of
from numerics.onnx.quantised.graph import QuantisedGraph
from numerics.onnx.quantised.trials import GraphTrials
from numerics.onnx.tracing import NodeError
from numerics.policy.lookup import Policy
from numerics.reference.expectation import CandidateGraph, Expectation, Unquantised
from numerics.reference.held import held_decisions
from numerics.reference.judge.measure import measure
from numerics.reference.memo import Memo
from numerics.reference.truth import Expected, Truth
from numerics.runners.candidates.matching import matched, mismatch
from numerics.runners.sessions.quantised_files import feeds_of


class FileReference(Reference):
    """A file on one sample. Its `truth` is the target's, in the types of the file's outputs."""

    source: CandidateSource

    def __init__(self, source: CandidateSource, target: Reference, view: "FileView") -> None:
        self.target, self._unrounded, self._view, self.held = target, Memo(), view, target.held
        super().__init__(source)

    @property
    def model(self) -> Reference:
        return self.target

    def as_taken(self, sample: Sample) -> Sample:
        return with_blank_past(replace(self.target.source.target, sample=sample), self.source.model).sample

    @functools.cached_property
    def holding(self) -> Reference:
        target = self.target.holding
        source = self.source.following([decision.outcome for decision in target.held])
        return FileReference(source, target, self._view)

    def _find_truth(self, previous: Reference | None) -> Truth:
        truth, decided = self.target.truth, [*traced_of(self.source.narrowed).decided.values()]
        if decided and not self.held:
            true = [decision.outcome for decision in self.target.decisions]
            self.has_flipped = len(true) == len(decided) and not (
                _agree(decided, true) and _agree(self._own_outcomes, true)
            )
        if self.has_flipped:  # It will be judged with that held, so its own truth may never be needed.
            return replace(truth, outcomes={})
        outputs = {**truth.outputs, **_alike(truth.outputs, self._own.outputs)}
        return replace(self._own, first_nan=truth.first_nan, outputs=outputs)

    @functools.cached_property
    def _own(self) -> Truth:
        """The file's graph in float64, where it may take other sizes than its trace did."""
        source = self.source
        if not self.held and traced_of(source.narrowed).decided:
            with contextlib.suppress(CaptureError):
                source = source.following(self._own_outcomes)
        return self._truth_of(source.narrowed)

    @functools.cached_property
    def _own_outcomes(self) -> list[Tensor]:
        """Those of the file's sizing decisions in float64. None of them if it cannot get that far."""
        program = self.source.narrowed
        with contextlib.suppress(OpError):
            return [held.outcome for held in held_decisions(program, program.feed(self.source.target.sample))]
        return []

    def _truth_of(self, program: Program, sample: Sample | None = None) -> Truth:
        try:
            return Truth.of(self.hold(program), sample or program.feed(self.source.target.sample))
        except OpError as error:
            raise NoReferenceError("reference", f"the file failed in float64: {summarize(error)}") from error

    def expectation(self, program: Program, policy: Policy, backend: str | None) -> Expectation:
        is_unchanged = program.weights is self.source.narrowed.weights
        program = self.hold(program)
        model = functools.cache(lambda: self.target.expectation(self.target.source.original, policy, None))
        own = functools.cache(lambda: self._own if is_unchanged else self._truth_of(program))
        sample, graph = (
            program.feed(self.source.target.sample),
            CandidateGraph(
                own,
                self.unrounded,
                _step(self.target),
                model,
                functools.cache(lambda: self._view.unquantised(self)),
            ),
        )
        return Expectation(
            program,
            sample,
            self.truth,
            policy,
            self.source.seed,
            backend,
            Memo(),
            graph,
            self._overflowed(program, sample),
        )

    def unrounded(self, draw: int) -> Truth:
        return self._unrounded.kept(draw, lambda: self._truth_of(*self.source.unrounded(draw)))


def _step(target: Reference) -> str:
    return "conversion" if isinstance(target.source.target.model, OnnxModel) else "export"


def _agree(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(
        a.double().flatten().equal(b.double().flatten()) for a, b in pairs
    )


def _refuse_other_draws(source: CandidateSource, target: Reference) -> None:
    """Draws are paired in order. A file that has none is wrong, unless the model was left in training."""
    model = target.source
    ours, theirs = (sorted(side.original.draws, key=lambda draw: draw[0]) for side in (model, source))
    if not ours or not (theirs or model.target.in_training()):
        return
    # A flipped decision changes how many numbers are drawn.
    width = 1 if model.original.derived(sizing_decisions) else 2
    if [draw[:width] for draw in ours] != [draw[:width] for draw in theirs] and target.depends_on_draws:
        raise CaptureError(
            f"the model makes {counted(len(ours), 'random draw')} and the file {len(theirs)}, which cannot "
            f"be paired by their kinds and sizes. {PASS_THE_NOISE}"
        )


def _alike(target: Mapping[str, Expected], own: Mapping[str, Expected]) -> dict[str, Expected]:
    """The target's values in the file's types, as an int32 or a 0 and 1 may stand for an int64 or a bool."""

    def converted(expected: Expected, like: Tensor) -> Expected:
        value = expected.value.to(like.dtype) if like.is_complex() == expected.value.is_complex() else like
        is_whole = value.to(expected.value.dtype).equal(expected.value) if value is not like else False
        return replace(expected, value=value) if is_whole else expected

    return {name: converted(target[name], expected.value) for name, expected in own.items()}


class FileView:
    """Gives the file's reference for each of the target's."""

    def __init__(self, model: SavedGraph, first: Reference) -> None:
        precision = model.precision
        assert isinstance(model, OnnxModel)
        self._file = CandidateFile(model, first.source, precision)
        self._last: CandidateSource | None = None
        self._trials: GraphTrials | None = None
        self._is_settled = False
        self._opening = first, self._on_file(first)
        self._latest = self._opening

    def __call__(self, target: Reference) -> Reference | NoReferenceError:
        for known, own in (self._opening, self._latest):
            if known is target:
                return own
        own = self._on_file(target)
        self._latest = target, own
        return own

    def unquantised(self, reference: FileReference) -> Unquantised | None:
        """None for a file with no quantiser, or with an integer kernel that has no float form."""
        program, truths = reference.source.narrowed, reference.truth.outputs
        feeds = feeds_of(program, program.feed(reference.source.target.sample))
        names = dict(zip(program.output_names, traced_of(program).outputs, strict=True))
        weighed = [
            str(origin_of(n).value) for nodes in program.derived(sizing_decisions).values() for n in nodes
        ]
        names |= zip((name for held in reference.held for name in held.weighed), weighed, strict=False)

        def outputs() -> dict[str, Tensor]:
            assert self._trials is not None
            given = self._trials.unquantised(feeds)
            return {name: given[theirs] for name, theirs in names.items() if theirs in given}

        def error() -> float:
            alike = ((value, truths[name].value) for name, value in outputs().items())
            return max((measure(a, b).relative_l2 for a, b in alike if a.shape == b.shape), default=0.0)

        if self._trials is None:
            if not self._file.model.is_quantised or (graph := QuantisedGraph(self._file.model)).closed():
                return None
            self._trials = GraphTrials(graph, FloatWeights(reference.target.source.original), weighed)
        if self._trials.bounds and not self._is_settled:
            self._trials.settle_activations(error)
        self._is_settled = True
        return Unquantised(outputs(), not (self._trials.lost or self._trials.altered))

    def _on_file(self, target: Reference) -> Reference | NoReferenceError:
        fed = with_blank_past(target.source.target, self._file.model)
        call, last = replace(fed, model=self._file.model), self._last
        try:
            if last and last.holds_for(call):
                source = last.at(call, last.eager)
            else:
                choose = functools.partial(self._outputs, target, last)
                source = CandidateSource(self._file, call.sample, self._ports(fed), choose, last)
            assert isinstance(source, CandidateSource)
            self._last = source
            _refuse_other_draws(source, target)
            return FileReference(source, target, self)
        except NodeError as error:
            return NoReferenceError(
                "run",
                f"the {_step(target)} is wrong: the model takes these inputs, and in the file {error}",
                is_unfaithful=True,
            )
        except CaptureError as error:
            if is_out_of_memory(error):
                raise
            return NoReferenceError("capture", str(error))
        except NoReferenceError as error:
            return error

    def _ports(self, call: Target) -> list[tuple[str, str | None]]:
        model = self._file.model
        ours = {name: tensor.shape for name, tensor in in_declared_order(call).items()}
        theirs = {name: sizes_of(value) for name, value in model.inputs.items()}
        pairs = matched(ours, theirs, f"inputs of {model.name}") if theirs else {}
        if len(pairs) < len(theirs):
            raise mismatch(ours, theirs, f"inputs of {model.name}")
        return [(name, pairs.get(name)) for name in input_names(call)]

    def _outputs(
        self, target: Reference, last: CandidateSource | None, given: dict[str, Tensor]
    ) -> Mapping[str, str]:
        """The first call decides, so that a wrong shape on a later one is a failure, and no other match."""
        truths, program = target.truth.outputs, target.source.original
        if last and set(last.narrowed.output_names) <= truths.keys():
            return dict(zip(last.narrowed.output_names, traced_of(last.narrowed).outputs, strict=True))
        ours = {name: truth.value.shape for name, truth in truths.items() if is_returned(name)}
        nodes = {name: node.name for name, node in zip(program.output_names, program.outputs, strict=True)}
        if program.file:
            nodes = dict(zip(program.output_names, traced_of(program).outputs, strict=True))
        theirs = {name: tensor.shape for name, tensor in given.items()}
        pairs = matched(ours, theirs, f"outputs of {self._file.model.name}", nodes)
        return {name: pairs[name] for name in ours if name in pairs}
