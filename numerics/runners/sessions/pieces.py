"""Running a program in pieces: some ops in eager PyTorch, and the rest on a backend."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from numerics._support.errors import OpError
from numerics.model.program.interpreter import Interpreter
from numerics.model.program.nodes import info, is_op, is_tensor, op_of, source_of
from numerics.model.program.program import Program, is_number
from numerics.model.program.sample import Sample
from numerics.model.runs import Run, Stopped
from numerics.runners.sessions.session import Session


def run_piece(
    program: Program,
    nodes: list[fx.Node],
    wanted: list[fx.Node],
    values: dict[fx.Node, Any],
    run: Callable[[Program, Sample], Run | Stopped],
) -> Run | Stopped | None:
    """Add the values of `wanted` to `values`. None if no tensor is wanted."""
    numbers = [node for node in nodes if is_number(node) and node.users]
    inside = set(nodes)
    wanted = [*wanted, *(source for node in numbers for source in node.all_input_nodes if source in inside)]
    tensors, outcome = list(dict.fromkeys(filter(is_tensor, wanted))), None
    if tensors:
        outcome = run(*program.piece(nodes, tensors, values))
        if isinstance(outcome, Stopped):
            return outcome
        if len(outcome.outputs) != len(tensors) or not all(
            isinstance(output, Tensor) for output in outcome.outputs
        ):
            return Stopped("run", f"{len(tensors)} tensors were asked for, and others came back")
        values.update(zip(tensors, outcome.outputs, strict=True))
    for node in numbers:  # Sizes and other numbers are no backend's work, and follow from the tensors.
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = Interpreter().call(node, args, kwargs)
    return outcome


@dataclass
class PiecewiseSession(Session):
    """A program with ops that a policy sends to eager PyTorch. Each call builds the pieces between them."""

    program: Program
    open: Callable[[Program, Sample], Session]

    def run(self, sample: Sample, timed: bool = False) -> Run | Stopped:
        def on_backend(piece: Program, inputs: Sample) -> Run | Stopped:
            with self.open(piece, inputs) as session:
                return session.run(inputs, timed)

        program = self.program
        values, left = program.leaves(sample), Counter[str]()
        compiled: list[Run] = []
        refusal = None
        for in_eager, nodes in _groups(program):
            inside = set(nodes)
            leaving = [node for node in nodes if not inside.issuperset(node.users)]
            outcome = run_piece(program, nodes, leaving, values, _eagerly if in_eager else on_backend)
            if isinstance(outcome, Stopped) and outcome.uncompiled:
                refusal, in_eager = outcome, True  # As the backend does with such a part of a larger graph.
                outcome = run_piece(program, nodes, leaving, values, _eagerly)
            if isinstance(outcome, Stopped):
                return outcome
            if in_eager:
                left.update(op_of(node) for node in nodes if is_op(node))
            elif outcome:
                compiled.append(outcome)
        if refusal and not compiled:
            return refusal
        last = compiled[-1] if compiled else Run(())
        return Run(
            tuple(values[node] for node in program.outputs),
            last.ran_dtype,
            {**last.details, **_totals([other.details for other in compiled], left)},
            {key: sum(other.seconds[key] for other in compiled) for key in last.seconds},
            tuple(index for other in compiled for index in other.changed_inputs),
            tuple(dict.fromkeys(op for other in compiled for op in other.unmodelled)),
            max((other.compiles for other in compiled), default=0),
        )


def _groups(program: Program) -> Iterator[tuple[bool, list[fx.Node]]]:
    """Runs of nodes, each with whether it is eager. An op's several results are picked where it runs."""
    place = {node: index for index, node in enumerate(program.nodes)}
    computed = sorted(
        (node for node in program.nodes if node.op == "call_function"), key=lambda n: place[source_of(n)]
    )
    for in_eager, group in itertools.groupby(computed, key=lambda node: info(source_of(node)).eager):
        yield in_eager, list(group)


def _eagerly(piece: Program, inputs: Sample) -> Run | Stopped:
    try:
        return Run(tuple(Interpreter().run(piece, inputs.tensors)))
    except OpError as error:
        return Stopped("run", f"in eager PyTorch: {error}")


def _totals(pieces: Sequence[Mapping[str, Any]], left: Counter[str]) -> dict[str, Any]:
    """The details that add up over the compiled pieces. `left` counts the ops between them."""
    segments, boundaries = 0, []
    for piece in pieces:
        boundaries += [
            {**value, "segment": value["segment"] + segments} for value in piece.get("boundaries", ())
        ]
        segments += piece.get("segments", 1)
    totals: dict[str, Any] = {"segments": segments}
    if pieces and all("total_ops" in piece for piece in pieces):
        totals |= {
            "compiled_ops": sum(piece["compiled_ops"] for piece in pieces),
            "total_ops": sum(piece["total_ops"] for piece in pieces) + left.total(),
            "fallback": dict(sum((Counter(piece["fallback"]) for piece in pieces), left)),
            "boundaries": boundaries,
        }
    return totals
