"""A model on one sample: its programs, its truth, and what is expected of each backend."""

import contextlib
import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from numerics._support.errors import OpError, is_out_of_memory, summarize
from numerics._support.logs import Progress, quietly
from numerics._support.tensors import identical, tensors_in
from numerics._support.time_limits import is_out_of_time
from numerics.comparison.reads import misreads_in_float64
from numerics.comparison.request import Request
from numerics.model.capture.capture import CaptureError
from numerics.model.capture.drawing import SharedDraws
from numerics.model.capture.eager import EagerRun
from numerics.model.casts.kept_ops import uncast_weight
from numerics.model.drawing_source import with_shared_draws
from numerics.model.program.interpreter import Interpreter
from numerics.model.program.nodes import float_dtypes, info
from numerics.model.program.outputs import is_gradient, is_returned, is_state, is_weighed, is_write
from numerics.model.program.program import Program, random_ops, with_state
from numerics.model.program.sample import Sample
from numerics.model.program.state import seeded
from numerics.model.runs import Stopped
from numerics.model.sizing import holding, sizing_decisions
from numerics.model.source import Rewritten, Source, open_source
from numerics.model.target import Target
from numerics.policy.lookup import Policy
from numerics.reference.baseline import overflows
from numerics.reference.expectation import Expectation
from numerics.reference.held import HeldDecision, held_decisions
from numerics.reference.judge.measure import measure
from numerics.reference.lifted import lifted_outputs
from numerics.reference.memo import Memo, Memos
from numerics.reference.truth import Expected, Truth
from numerics.runners.backends.base import CallableBackend
from numerics.runners.runner import Runner

_FAITHFUL = 1e-5
"""A truth this close to eager's outputs is that of the same function: float32 errs by 1e-7 in each op."""
_SAME = 1e-6
"""A graph that was made for another call must come this close. Making it again only costs time."""
_SMALL_BYTES = 1 << 23
_MOST_PENDING = 16
"""After so many calls that nobody judged, a sound run goes on from the truth's state."""
PASS_THE_NOISE = "Call model.eval(), or pass the noise in as an input"
_Key = tuple[int, Hashable]


class NoReferenceError(Exception):
    """There is nothing to hold a backend against."""

    def __init__(self, stage: str, reason: str, is_unfaithful: bool = False) -> None:
        super().__init__(reason)
        self.stage, self._is_unfaithful = stage, is_unfaithful

    @property
    def stopped(self) -> Stopped:
        at_limit = self.__cause__ is not None and is_out_of_time(self.__cause__)
        return Stopped(self.stage, str(self), at_limit, is_unfaithful=self._is_unfaithful)


class WrongCaptureError(NoReferenceError):
    """The captured graph is not that of the model."""

    def __init__(self, output: str) -> None:
        self.difference = f"the exported graph does not give the model's own {output}"
        remedy = "Look for code that behaves differently while it is traced, or for outside state"
        super().__init__("capture", f"{self.difference}. {remedy}")


def refuse_random(program: Program) -> None:
    if drawn := ", ".join(random_ops(program)):
        reason = f"the graph draws random numbers ({drawn}), so no two runs agree. {PASS_THE_NOISE}"
        raise NoReferenceError("capture", reason)


@dataclass(frozen=True)
class Prepared:
    """What one backend runs under one policy, and what is expected of it."""

    rewritten: Rewritten
    expectation: Expectation


def _overflowed_weights(program: Program, original: Program) -> dict[fx.Node, Tensor]:
    """Those that the cast overflows, as they were before it. A large one may not have been cast yet."""
    nodes = (node for node in program.nodes if node.op == "get_attr" and info(node).size <= _SMALL_BYTES)
    pairs = (
        (node, uncast_weight(str(node.target), program, original))
        for node in nodes
        if float_dtypes(node) == ["float16"]
    )
    return {node: whole for node, whole in pairs if whole is not None and overflows(whole.half(), whole)}


class Reference:
    """A target on one sample: its float64 truth, and the expectation for each of its programs."""

    held: Sequence[HeldDecision] = ()
    """The decisions that every expectation holds as the truth took them. `holding` has these."""
    has_flipped = False
    """Whether a candidate's own graph is known to take a sizing decision otherwise than the truth."""

    def __init__(
        self,
        source: Source,
        progress: Progress = quietly,
        memos: Memos | None = None,
        previous: "Reference | None" = None,
        serves: Sequence[Sample] = (),
    ) -> None:
        """Compute the truth. Raises `NoReferenceError` where there is none.

        `previous` is the call before, if the source's programs were made for that. `serves` spans the
        sizes that they leave open.
        """
        self.source, self.serves, self._memos = source, serves, memos
        self.sample = source.original.feed(source.target.sample)
        """As the uncast program takes it."""
        self._prepared: dict[_Key, Prepared] = {}
        self._states = previous._sound_states() if previous else {}
        self._true_state = previous._true_writes() if previous else {}
        self._pending: list[Reference] = []
        """The calls just before, where they were not yet judged, as made-up calls are not."""
        if (
            previous
            and self._true_state
            and not previous._prepared
            and len(previous._pending) < _MOST_PENDING
        ):
            self._pending = [*previous._pending, previous]
        progress("computing the float64 truth")
        self.truth: Truth = self._find_truth(previous)

    def _find_truth(self, previous: "Reference | None") -> Truth:
        original, written = self.source.original, self._true_state
        if not previous:
            refuse_random(original)
        try:
            misreads = misreads_in_float64(original, self.sample)
            if misreads and self.source.is_saved_graph:  # Its trace's own arithmetic flipped a decision.
                self.source = self.source.following([decision.outcome for decision in self.decisions])
                misreads = misreads_in_float64(original := self.source.original, self.sample)
            program = with_state(original, written, cast=False)
            truth: Truth = self._memo(program, self.sample).kept(
                "truth", lambda: Truth.of(program, self.sample)
            )
            self._check_capture(
                truth, with_state(original, written, cast=True), bool(previous or self.serves)
            )
        except OpError as error:
            raise NoReferenceError("reference", f"the float64 truth failed: {summarize(error)}") from error
        return self._truth_of_the_code(truth) if misreads else truth

    @cached_property
    def decisions(self) -> list[HeldDecision]:
        """Those on which a length depends."""
        return held_decisions(self.source.original, self.sample)

    @cached_property
    def holding(self) -> "Reference":
        """The same call with its sizing decisions held. What they weigh is among its outputs."""
        other = copy.copy(self)
        other.held, other._prepared = self.decisions, {}
        other.source = self.source.following([decision.outcome for decision in other.held])
        weighed = {name: Expected(value) for held in other.held for name, value in held.weighed.items()}
        other.truth = replace(self.truth, outputs={**self.truth.outputs, **weighed})
        return other

    def hold(self, program: Program, shows: bool = False) -> Program:
        """One of the source's programs, with the `held` decisions. It `shows` its own outcomes if asked."""
        if not self.held or any(map(is_weighed, program.output_names)):
            return program
        counts = [len(weighed) for weighed in program.derived(sizing_decisions).values()]
        if counts != [len(decision.weighed) for decision in self.held]:
            raise NoReferenceError("capture", "other decisions than the model's give it its sizes")
        names = [name for decision in self.held for name in decision.weighed]
        return holding(program, [decision.outcome for decision in self.held], names, shows)

    @property
    def model(self) -> "Reference":
        """The target's own, where this is that of a candidate's graph."""
        return self

    def as_taken(self, sample: Sample) -> Sample:
        """One of the target's samples, with whatever else the programs take."""
        return sample

    @property
    def has_state(self) -> bool:
        """Whether the call writes to the model's weights."""
        return any(map(is_state, self.truth.outputs))

    def _true_writes(self) -> dict[str, Tensor]:
        return {name: expected.value for name, expected in self.truth.outputs.items() if is_state(name)}

    def _sound_states(self) -> dict[_Key, Mapping[str, Tensor]]:
        """What sound arithmetic left in each program's weights, so that its drift is allowed for."""
        if not self.has_state:
            return {}
        return {key: prepared.expectation.baseline() for key, prepared in self._prepared.items()}

    @classmethod
    def open(cls, target: Target, request: Request, eager: EagerRun | None = None) -> "Reference":
        try:
            source = open_source(target, request.precision, request.seed, request.progress, eager=eager)
            source = with_shared_draws(source, request.precision)
            try:
                return cls(source, request.progress, request.memos)
            except WrongCaptureError as error:
                if isinstance(target.model, ExportedProgram) or not request.ships:
                    raise
                # No backend needs the export, so trace one eager run instead.
                reason, literal = error.difference, replace(target, keeps_memory=True)
                traced = Source(literal, request.precision, request.seed, source.eager, reason)
                return cls(with_shared_draws(traced, request.precision), request.progress, request.memos)
        except CaptureError as error:
            if is_out_of_memory(error):
                raise
            raise NoReferenceError("capture", str(error)) from error

    def following(self, target: Target) -> "Reference":
        """Another call of the same ONNX file."""
        try:
            return Reference(self.source.at(target, self.source.eager), memos=self._memos)
        except CaptureError as error:
            raise NoReferenceError("capture", str(error)) from error

    def prepared(self, policy: Policy, backend: str) -> Prepared:
        """What a backend of this name runs under the policy, and what is expected of it."""
        key = id(policy), backend if self.source.has_autocast else policy.rules_naming(backend)
        name = backend if key[1] else None
        if key not in self._prepared:
            try:
                rewritten = self.source.prepared(policy, name)
            except CaptureError as error:
                raise NoReferenceError("capture", str(error)) from error
            if self._pending:
                self._states[key] = self._pending[-1].prepared(policy, backend).expectation.baseline()
            program = with_state(rewritten.program, self._states.get(key, self._true_state), cast=True)
            self._prepared[key] = Prepared(rewritten, self.expectation(program, policy, name))
        return self._prepared[key]

    def prepared_for(self, runner: Runner) -> Prepared:
        if self.source.rejection and runner.backend.facts.exports:
            reason = f"it needs an export, and torch.export failed: {self.source.rejection}"
            raise NoReferenceError("capture", reason)
        backend = runner.backend
        is_closed = isinstance(backend, CallableBackend) and (
            (runner.is_black_box or backend.keeps_compiles) and not backend.shares_draws
        )
        if is_closed and self.depends_on_draws:
            reason = f"the model draws random numbers, which {backend.name} cannot be given. {PASS_THE_NOISE}"
            raise NoReferenceError("capture", reason)
        return self.prepared(runner.policy, runner.policy_name)

    @cached_property
    def depends_on_draws(self) -> bool:
        """Whether random numbers reach an output. A file's inputs may scale them to zero."""
        source = self.source
        if not (source.original.draws and source.is_saved_graph):
            return bool(source.original.draws)

        def outputs(seed: int) -> list[Tensor]:
            with seeded(seed):
                return tensors_in(source.target.model(*self.sample.tensors))

        return not all(map(identical, outputs(source.seed), outputs(source.seed + 1)))

    def expectation(self, program: Program, policy: Policy, backend: str | None) -> Expectation:
        """For any of the source's programs."""
        program = self.hold(program)
        if set(program.output_names) != set(self.truth.outputs):
            reason = f"the model has other outputs in {self.source.dtype} than before the cast"
            raise NoReferenceError("capture", reason)
        sample, seed = program.feed(self.source.target.sample), self.source.seed
        memo = self._memo(program, sample, policy, backend, seed)
        return Expectation(
            program, sample, self.truth, policy, seed, backend, memo, uncast=self._overflowed(program, sample)
        )

    def _overflowed(self, program: Program, sample: Sample) -> dict[fx.Node, Tensor]:
        """The inputs and small weights that the cast makes infinite, as they were before it."""
        whole = dict(zip(program.placeholders, self.source.target.sample.tensors, strict=True))
        whole |= program.derived(_overflowed_weights, self.source.original)
        leaves = program.leaves(sample)
        return {node: value.cpu() for node, value in whole.items() if overflows(leaves[node], value.cpu())}

    def programs(self) -> list[Program]:
        """Those that backends have been given."""
        return [prepared.rewritten.program for prepared in self._prepared.values()]

    def _memo(self, program: Program, sample: Sample, *context: Any) -> Memo:
        return self._memos.of(program, sample, *context) if self._memos else Memo()

    def _check_capture(self, truth: Truth, original: Program, strictly: bool) -> None:
        """Raise unless the graph gives the model's own outputs, since the truth is that of the graph."""
        run = self.source.eager
        written = run.effects.written if run else {}
        eager = (
            {**run.outputs, **{name: tensor for name, tensor in written.items() if not is_state(name)}}
            if run
            else {}
        )
        # One that is zero in truth is all rounding, which follows the layout.
        eager = {name: tensor for name, tensor in eager.items() if not is_gradient(name)}
        if isinstance(self.source.target.model, ExportedProgram):  # Its inputs go by other names.
            eager = {name: tensor for name, tensor in eager.items() if is_returned(name)}

        def differing(values: dict[str, Tensor], limit: float) -> list[str]:
            return [
                name
                for name, value in eager.items()
                if name not in values
                or values[name].shape != value.shape
                or not measure(values[name], value).relative_l2 <= limit
            ]

        truths = {name: output.value for name, output in truth.outputs.items()}
        if differing(truths, _SAME if strictly else _FAITHFUL):
            # Eager may take a fused path that the graph spells out, so they need not be equal.
            limit = max(100 * _FAITHFUL, 8 * torch.finfo(getattr(torch, original.dtype)).eps)
            values = dict(
                zip(original.output_names, Interpreter().run(original, self.sample.tensors), strict=True)
            )
            if names := differing(values, _SAME if strictly else limit):
                raise WrongCaptureError(names[0])

    def _truth_of_the_code(self, truth: Truth) -> Truth:
        """The truth with the outputs of the model's own code in float64."""
        try:
            seed, draws = self.source.seed, self.source.original.draws
            with seeded(seed), SharedDraws(seed) if draws else contextlib.nullcontext():
                values = lifted_outputs(self.source.target)
        except Exception as error:
            raise NoReferenceError(
                "reference", f"the model does not run in float64: {summarize(error)}"
            ) from error
        if set(values) != {name for name in truth.outputs if not is_write(name)}:
            raise NoReferenceError("reference", "the model has other outputs in float64")
        lifted = {name: Expected(value) for name, value in values.items()}
        return replace(truth, outputs={**truth.outputs, **lifted})
