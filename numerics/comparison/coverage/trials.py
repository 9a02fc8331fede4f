"""Finding what a backend cannot compile by giving it parts of the graph. Any backend can be asked so."""

import bisect
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, fx

from numerics._support.errors import OpError, summarize
from numerics._support.halving import failing_items, halves
from numerics._support.logs import quietly
from numerics.comparison.coverage.node_trials import try_nodes
from numerics.model.capture.capture import capture
from numerics.model.program.interpreter import Interpreter
from numerics.model.program.nodes import info, is_op, is_tensor, is_work, op_of, source_of
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.model.program.weights import Weights
from numerics.model.runs import Stopped
from numerics.model.target import Target
from numerics.runners.backends.base import Job
from numerics.runners.backends.survey import (
    MEASURED,
    BlankCall,
    NoSurveyError,
    Survey,
    UnavailableError,
    steps_of,
)
from numerics.runners.runner import Runner

T = TypeVar("T")
_MOST_IN_CONTEXT = 4
"""How many ops are searched for that fail only beside others. Each costs several large compiles."""


def survey_of(runner: Runner, program: Program, sample: Sample, serves: Sequence[Sample] = ()) -> Survey:
    """Ask the backend about each op: by its own survey or by trials, and by an estimate if it is missing.

    Trials build for the range of sizes that `serves` spans.
    """
    backend, job = runner.backend, Job(program, sample, runner.options(program))
    try:
        if program.file and backend.facts.reads_onnx:
            return try_nodes(runner, program, sample, _Search(program, sample, runner).failure)
        if backend.survey is None:
            return _try_ops(runner, program, sample, serves)
        if isinstance(found := _answered(runner.ask(backend.survey, job)), Stopped):
            raise NoSurveyError(f"its dry run failed: {found.reason}")
        return found
    except UnavailableError:
        if guess := backend.estimate(job):
            return guess
        raise


def _answered(outcome: T) -> T:
    """The outcome, unless it says nothing about the graph."""
    if isinstance(outcome, Stopped) and (outcome.stage == "load" or outcome.at_limit):
        raise (UnavailableError if outcome.stage == "load" else NoSurveyError)(outcome.reason)
    return outcome


def _try_ops(runner: Runner, program: Program, sample: Sample, serves: Sequence[Sample]) -> Survey:
    """Try the whole graph, and if that fails, search for the ops without which it works."""
    search = _Search(program, sample, runner, serves)
    if reason := search.failure(program, sample):
        search.explain(reason)
    steps = steps_of(program.nodes, search.refusals.get, search.calls.get, lambda node: node.name)
    return Survey(steps, MEASURED, runner.backend.trial, falls_back=False)


class _Census:
    """Sorts the ops into kinds that a compiler cannot tell apart, and keeps the inputs of one of each."""

    def __init__(self, program: Program, sample: Sample, also_kept: Collection[fx.Node] = ()) -> None:
        self.constants: set[fx.Node] = set()
        self.kinds: dict[str, list[fx.Node]] = {}
        self.calls: dict[fx.Node, BlankCall | None] = {}
        self.values: dict[fx.Node, Any] = {}
        try:
            for node, values in Interpreter().steps(program, sample.tensors):
                if node.op != "placeholder" and self.constants.issuperset(node.all_input_nodes):
                    self.constants.add(node)
                is_measured = any(op_of(user).startswith("aten.sym_") for user in node.users)
                if node.op == "placeholder" or node in also_kept or is_measured:
                    self.values[node] = values[node]
                if is_op(node) and any(info(node).dtypes):
                    self._sort(node, values)
        except OpError as error:
            raise NoSurveyError(f"the graph does not run in eager PyTorch: {summarize(error)}") from error

    def _sort(self, node: fx.Node, values: dict[fx.Node, Any]) -> None:
        self.calls[node] = target = BlankCall.of(node, values.__getitem__)
        fixed = [source in self.constants for source in node.all_input_nodes]
        used = [user.args[1] for user in node.users] if info(node).several else []
        kind = self.kinds.setdefault(repr((op_of(node), target or node.name, fixed, used)), [])
        if not kind:
            self.values |= {source: values[source] for source in node.all_input_nodes}
        kind.append(node)


class _Search:
    def __init__(
        self, program: Program, sample: Sample, runner: Runner, serves: Sequence[Sample] = ()
    ) -> None:
        self._serves = serves
        self._program, self._sample, self._runner, self._tried = program, sample, runner, 0
        self.refusals: dict[fx.Node, str] = {}
        self.calls: dict[fx.Node, BlankCall | None] = {}

    def failure(self, program: Program, sample: Sample) -> str | None:
        """Why the backend does not take `program`, or None if it does."""
        self._tried += 1
        self._runner.progress(f"{self._runner.backend.name}: trial {self._tried}")
        runner, check = replace(self._runner, progress=quietly), self._runner.backend.check
        serves = [self._inputs_of(program, call) for call in self._serves] if program.has_open_sizes else []
        if isinstance(job := runner.job(program, sample, serves), Stopped):
            raise NoSurveyError(job.reason)
        outcome: Any
        if check:
            outcome = runner.ask(check, job)
        else:
            with runner.open(program, sample, serves) as session:
                outcome = session.run(sample)
        return outcome.reason if isinstance(_answered(outcome), Stopped) else None

    def _inputs_of(self, piece: Program, call: Sample) -> Sample:
        """What a piece reads during this call of the whole."""
        if piece is self._program:
            return call
        names = [node.name for node in piece.placeholders]
        steps = Interpreter().steps(self._program, call.tensors)
        values = {node.name: held[node] for node, held in steps if node.name in names}
        return Sample(tuple(values[name] for name in names))

    def explain(self, reason: str) -> None:
        """Add refusals until the rest of the graph compiles."""
        census = _Census(self._program, self._sample)
        self.calls = census.calls
        # A compiler may take complex tensors inside a graph and not at its edge, so they are suspected last.
        for in_complex in (False, True):
            kinds = [kind for kind in census.kinds.values() if _touches_complex(kind[0]) == in_complex]
            by_op: dict[str, list[list[fx.Node]]] = {}
            for kind in kinds:
                by_op.setdefault(op_of(kind[0]), []).append(kind)
            before = len(self.refusals)
            self._narrow(by_op, census)
            if len(self.refusals) > before and not self._failure_of_rest():
                self._check_backend_works()
                return
        for _ in range(_MOST_IN_CONTEXT):
            self._blame_first_failing(reason)
            if not self._failure_of_rest():
                self._check_backend_works()
                return
        raise NoSurveyError(f"it fails on this graph for a reason that no single op explains: {reason}")

    def _narrow(self, by_op: dict[str, list[list[fx.Node]]], census: _Census) -> None:
        """Halve a set of ops until each that fails is alone, then try each kind of its calls."""
        reason = None

        def compile_together(ops: Sequence[str]) -> bool:
            nonlocal reason
            reason = self._failure_of([kind[0] for op in ops for kind in by_op[op]], census)
            return reason is None

        def named_first(ops: Sequence[str]) -> Sequence[Sequence[str]]:
            named = [op for op in ops if re.search(rf"[.:]{re.escape(op.split('.')[1])}\b", str(reason))]
            return (
                (named, [op for op in ops if op not in named]) if 0 < len(named) < len(ops) else halves(ops)
            )

        for op in failing_items(list(by_op), compile_together, named_first):
            for kind in by_op[op]:
                if own := reason if len(by_op[op]) == 1 else self._failure_of(kind[:1], census):
                    self.refusals |= dict.fromkeys(kind, own)

    def _failure_of(self, ops: Collection[fx.Node], census: _Census, each_exposed: bool = True) -> str | None:
        chosen = set(ops)
        nodes = [node for node in self._program.nodes if source_of(node) in chosen]
        inside = set(nodes)
        outputs = [n for n in nodes if is_tensor(n) and (each_exposed or not inside.issuperset(n.users))]
        if not outputs:
            return None
        piece, inputs = self._program.piece(nodes, outputs, census.values)
        return self.failure(*_with_constants(piece, inputs, {node.name for node in census.constants}))

    def _rest(self) -> tuple[Sequence[fx.Node], _Census]:
        """The ops that are not refused, and the values that they read from the others."""
        kept = {node for node in self._program.nodes if source_of(node) in self.refusals}
        rest = [node for node in self._program.nodes if is_work(node) and node not in kept]
        return rest, _Census(self._program, self._sample, kept)

    def _failure_of_rest(self) -> str | None:
        return self._failure_of(*self._rest(), each_exposed=False)

    def _blame_first_failing(self, reason: str) -> None:
        """Refuse the op with which the start of the graph stops compiling."""
        rest, census = self._rest()
        reasons: dict[int, str | None] = {}

        def fails(last: int) -> bool:
            reasons[last] = self._failure_of(rest[: last + 1], census, each_exposed=False)
            return reasons[last] is not None

        if (index := bisect.bisect_left(range(len(rest)), True, key=fails)) == len(rest):
            raise NoSurveyError(f"it takes the ops of this graph, and fails on the whole: {reason}")
        self.refusals[rest[index]] = f"after the ops before it, {reasons[index]}"

    def _check_backend_works(self) -> None:
        """A backend that takes nothing at all is broken, and its failures say nothing about ops."""
        ones = Sample((torch.ones(2),))
        if all(node in self.refusals for node in self.calls) and (
            reason := self.failure(capture(Target(lambda x: x + x, ones)), ones)
        ):
            raise NoSurveyError(f"it does not even compile an addition: {reason}")


def _touches_complex(node: fx.Node) -> bool:
    return any(d is not None and d.is_complex for n in (node, *node.all_input_nodes) for d in info(n).dtypes)


def _with_constants(piece: Program, sample: Sample, names: Collection[str]) -> tuple[Program, Sample]:
    """`piece` with the inputs called `names` as weights, since compilers take some arguments only so.

    No input keeps the name of the op that made it, or a backend that goes by names would see that op again.
    """
    weights = Weights(piece.weights)
    inputs: list[Tensor] = []
    for node, value in zip(piece.graph.find_nodes(op="placeholder"), sample.tensors, strict=True):
        if node.name not in names:
            node.target = f"trial_input_{len(inputs)}"
            inputs.append(value)
            continue
        name = f"folded_{len(weights)}"
        weights[name] = value.contiguous()
        with piece.graph.inserting_before(next(n for n in piece.graph.nodes if n.op != "placeholder")):
            weight = piece.graph.create_node("get_attr", name)
        node.replace_all_uses_with(weight, propagate_meta=True)
        piece.graph.erase_node(node)
    return replace(piece, weights=weights), Sample(tuple(inputs))
