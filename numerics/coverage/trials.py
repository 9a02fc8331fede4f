"""Finding what a backend cannot compile by giving it parts of the graph. Any backend can be asked so."""

import bisect
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from numerics._errors import summarize
from numerics.backends.execution import Executor
from numerics.backends.partitions import is_work
from numerics.backends.pieces import is_tensor
from numerics.backends.stages import Stopped
from numerics.coverage.asking import Question, ask
from numerics.coverage.surveys import MEASURED, NoAnswerError, Sample, Survey, steps_of
from numerics.program.capture import Call, capture
from numerics.program.graph import Program, info, is_op, op_of, source_of
from numerics.program.running import Runner

_MOST_IN_CONTEXT = 4
"""How many ops are searched for that fail only beside others. Each costs several large compiles."""


def try_ops(
    program: Program,
    executor: Executor,
    question: Question | None = None,
    method: str = "by compiling and running the graph, and parts of it where that fails",
) -> Survey:
    """Try the whole graph, and if that fails, search for the ops without which it works.

    `question` is a cheaper trial than compiling and running, which raises on a graph that is refused.
    """
    search = _Search(program, executor, question)
    if reason := search.failure(program):
        search.explain(reason)
    steps = steps_of(program.nodes, search.refusals.get, search.samples.get, lambda node: node.name)
    return Survey(steps, MEASURED, method, falls_back=False)


class _Census(Runner):
    """Sorts the ops into kinds that a compiler cannot tell apart, and keeps the inputs of one of each."""

    def __init__(self, program: Program, also_kept: Collection[fx.Node] = ()) -> None:
        self._own, self._also_kept = set(program.nodes), also_kept
        self.constants: set[fx.Node] = set()
        self.kinds: dict[str, list[fx.Node]] = {}
        self.samples: dict[fx.Node, Sample | None] = {}
        self.values: dict[fx.Node, Any] = {}

    def seen(self, node: fx.Node, value: Any) -> Any:
        if node.op != "placeholder" and self.constants.issuperset(node.all_input_nodes):
            self.constants.add(node)
        if node.op == "placeholder" or node in self._also_kept:
            self.values[node] = value
        return value

    def call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if node in self._own and is_op(node) and any(info(node).dtypes):
            given = dict(_paired((node.args, node.kwargs), (args, kwargs)))
            self.samples[node] = sample = Sample.of(node, given.__getitem__)
            fixed = [each in self.constants for each in node.all_input_nodes]
            used = [user.args[1] for user in node.users] if info(node).several else []
            kind = self.kinds.setdefault(repr((op_of(node), sample or node.name, fixed, used)), [])
            if not kind:
                self.values |= given
            kind.append(node)
        return super().call(node, args, kwargs)


def _paired(nodes: Any, values: Any) -> Iterable[tuple[fx.Node, Any]]:
    """Each node in a call's arguments, with the value in its place."""
    if isinstance(nodes, fx.Node):
        yield nodes, values
    elif isinstance(nodes, dict):
        yield from _paired(list(nodes.values()), list(values.values()))
    elif isinstance(nodes, list | tuple):
        for node, value in zip(nodes, values, strict=True):
            yield from _paired(node, value)


class _Search:
    def __init__(self, program: Program, executor: Executor, question: Question | None) -> None:
        self._program, self._executor, self._question, self._tried = program, executor, question, 0
        self.refusals: dict[fx.Node, str] = {}
        self.samples: dict[fx.Node, Sample | None] = {}

    def failure(self, program: Program) -> str | None:
        """Why the backend does not take `program`, or None if it does."""
        self._tried += 1
        self._executor.progress(f"{self._executor.backend.name}: trial {self._tried}")
        outcome = ask(self._executor, program, self._question)
        return outcome.reason if isinstance(outcome, Stopped) else None

    def explain(self, reason: str) -> None:
        """Add refusals until the rest of the graph compiles."""
        census = self._census()
        self.samples = census.samples
        # A compiler may take complex tensors inside a graph and not at its edge, so they are suspected last.
        for in_complex in (False, True):
            kinds = [kind for kind in census.kinds.values() if _touches_complex(kind[0]) == in_complex]
            by_op: dict[str, list[list[fx.Node]]] = {}
            for kind in kinds:
                by_op.setdefault(op_of(kind[0]), []).append(kind)
            before = len(self.refusals)
            if by_op:
                self._narrow(by_op, census)
            if len(self.refusals) > before and not self._failure_of_rest():
                self._check_backend_works()
                return
        for _ in range(_MOST_IN_CONTEXT):
            self._blame_first_failing(reason)
            if not self._failure_of_rest():
                self._check_backend_works()
                return
        raise NoAnswerError(f"it fails on this graph for a reason that no single op explains: {reason}")

    def _census(self, also_kept: Collection[fx.Node] = ()) -> _Census:
        census = _Census(self._program, also_kept)
        try:
            with torch.no_grad():
                census.run(self._program)
        except (RuntimeError, IndexError) as error:
            raise NoAnswerError(f"the graph does not run in eager PyTorch: {summarize(error)}") from error
        return census

    def _narrow(self, by_op: dict[str, list[list[fx.Node]]], census: _Census) -> None:
        """Halve a set of ops until each that fails is alone, then try each kind of its calls."""
        examples = [kind[0] for kinds in by_op.values() for kind in kinds]
        if not (reason := self._failure_of(examples, census)):
            return
        if len(by_op) == 1:
            (kinds,) = by_op.values()
            for kind in kinds:
                if own := reason if len(kinds) == 1 else self._failure_of(kind[:1], census):
                    self.refusals |= dict.fromkeys(kind, own)
            return
        named = [op for op in by_op if re.search(rf"[.:]{re.escape(op.split('.')[1])}\b", reason)]
        first = named if 0 < len(named) < len(by_op) else list(by_op)[: len(by_op) // 2]
        self._narrow({op: kinds for op, kinds in by_op.items() if op in first}, census)
        self._narrow({op: kinds for op, kinds in by_op.items() if op not in first}, census)

    def _failure_of(self, ops: Collection[fx.Node], census: _Census, each_exposed: bool = True) -> str | None:
        chosen = set(ops)
        nodes = [node for node in self._program.nodes if source_of(node) in chosen]
        inside = set(nodes)
        outputs = [n for n in nodes if is_tensor(n) and (each_exposed or not inside.issuperset(n.users))]
        if not outputs:
            return None
        piece = self._program.piece(nodes, outputs, census.values)
        return self.failure(_with_constants(piece, {node.name for node in census.constants}))

    def _rest(self) -> tuple[Sequence[fx.Node], _Census]:
        """The ops that are not refused, and the values that they read from the others."""
        kept = {node for node in self._program.nodes if source_of(node) in self.refusals}
        return [node for node in self._program.nodes if is_work(node) and node not in kept], self._census(
            kept
        )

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
            raise NoAnswerError(f"it takes the ops of this graph, and fails on the whole: {reason}")
        self.refusals[rest[index]] = f"after the ops before it, {reasons[index]}"

    def _check_backend_works(self) -> None:
        """A backend that takes nothing at all is broken, and its failures say nothing about ops."""
        if all(node in self.refusals for node in self.samples) and (
            reason := self.failure(capture(Call(lambda x: x + x, (torch.ones(2),))))
        ):
            raise NoAnswerError(f"it does not even compile an addition: {reason}")


def _touches_complex(node: fx.Node) -> bool:
    return any(d is not None and d.is_complex for n in (node, *node.all_input_nodes) for d in info(n).dtypes)


def _with_constants(piece: Program, names: Collection[str]) -> Program:
    """`piece` with the inputs called `names` as weights, since compilers take some arguments only so.

    No input keeps the name of the op that made it, or a backend that goes by names would see that op again.
    """
    attributes: dict[str, Any] = dict(piece.attributes)
    inputs: list[Tensor] = []
    for node, value in zip(piece.graph.find_nodes(op="placeholder"), piece.inputs, strict=True):
        if node.name not in names:
            node.target = f"trial_input_{len(inputs)}"
            inputs.append(value)
            continue
        name = f"folded_{len(attributes)}"
        attributes[name] = value.contiguous()
        with piece.graph.inserting_before(next(n for n in piece.graph.nodes if n.op != "placeholder")):
            weight = piece.graph.create_node("get_attr", name)
        node.replace_all_uses_with(weight, propagate_meta=True)
        piece.graph.erase_node(node)
    return replace(piece, attributes=attributes, inputs=tuple(inputs))
