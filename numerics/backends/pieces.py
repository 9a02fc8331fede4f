"""Running a program in pieces: some ops in eager PyTorch, and the rest on a backend."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, fx

from numerics.backends.stages import Ran, Stopped
from numerics.program.graph import Program, info, is_op, op_of, source_of
from numerics.program.running import Runner


class NotCompiledError(RuntimeError):
    """A backend that may fall back has left a whole program to PyTorch."""


def is_tensor(node: fx.Node) -> bool:
    return not info(node).several and any(info(node).dtypes)


def leaves_of(program: Program) -> dict[fx.Node, Any]:
    inputs = dict(
        zip((node for node in program.nodes if node.op == "placeholder"), program.inputs, strict=True)
    )
    return inputs | {
        node: program.attributes[str(node.target)] for node in program.nodes if node.op == "get_attr"
    }


def run_piece(
    program: Program,
    nodes: list[fx.Node],
    wanted: list[fx.Node],
    values: dict[fx.Node, Any],
    run: Callable[[Program], Ran | Stopped],
) -> Ran | Stopped | None:
    """Add the values of `wanted` to `values`. None if no tensor is wanted."""
    numbers = [node for node in nodes if not any(info(node).dtypes) and not info(node).several and node.users]
    inside = set(nodes)
    wanted = [*wanted, *(each for node in numbers for each in node.all_input_nodes if each in inside)]
    tensors, outcome = list(dict.fromkeys(filter(is_tensor, wanted))), None
    if tensors:
        outcome = run(program.piece(nodes, tensors, values))
        if isinstance(outcome, Stopped):
            return outcome
        if len(outcome.outputs) != len(tensors) or not all(
            isinstance(each, Tensor) for each in outcome.outputs
        ):
            return Stopped("run", f"{len(tensors)} tensors were asked for, and others came back")
        values.update(zip(tensors, outcome.outputs, strict=True))
    for node in numbers:  # Sizes and other numbers are no backend's work, and follow from the tensors.
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = Runner().call(node, args, kwargs)
    return outcome


def run_in_pieces(program: Program, run: Callable[[Program], Ran | Stopped]) -> Ran | Stopped:
    def eagerly(piece: Program) -> Ran | Stopped:
        try:
            return Ran((tuple(Runner().run(piece)),), None, {})
        except (RuntimeError, IndexError) as error:
            return Stopped("run", f"in eager PyTorch: {error}")

    # An op's several results are picked in the piece that makes them.
    place = {node: index for index, node in enumerate(program.nodes)}
    computed = sorted(
        (node for node in program.nodes if node.op == "call_function"), key=lambda n: place[source_of(n)]
    )
    values, left = leaves_of(program), Counter[str]()
    compiled: list[Ran] = []
    refusal = None
    for in_eager, group in itertools.groupby(computed, key=lambda node: info(source_of(node)).eager):
        nodes = list(group)
        inside = set(nodes)
        leaving = [node for node in nodes if not inside.issuperset(node.users)]
        outcome = run_piece(program, nodes, leaving, values, eagerly if in_eager else run)
        if isinstance(outcome, Stopped) and outcome.reason.startswith(NotCompiledError.__name__):
            refusal, in_eager = outcome, True  # As the backend does with such a part of a larger graph.
            outcome = run_piece(program, nodes, leaving, values, eagerly)
        if isinstance(outcome, Stopped):
            return outcome
        if in_eager:
            left.update(op_of(node) for node in nodes if is_op(node))
        elif outcome:
            compiled.append(outcome)
    if refusal and not compiled:
        return refusal
    outputs = tuple(values[node] for node in program.outputs)
    last = compiled[-1] if compiled else Ran((), None, {})
    totals = _totals([each.details for each in compiled], left)
    return replace(last, runs=(outputs,), details={**last.details, **totals})


def _totals(pieces: Sequence[Mapping[str, Any]], left: Counter[str]) -> dict[str, Any]:
    """The details that add up over the compiled pieces. `left` counts the ops between them."""
    segments, boundaries = 0, []
    for piece in pieces:
        boundaries += [
            {**each, "segment": each["segment"] + segments} for each in piece.get("boundaries", ())
        ]
        segments += piece.get("segments", 1)
    totals: dict[str, Any] = {"segments": segments}
    if changed := [index for piece in pieces for index in piece.get("changed_inputs", ())]:
        totals["changed_inputs"] = changed
    if unmodelled := {op: None for piece in pieces for op in piece.get("unmodelled", ())}:
        totals["unmodelled"] = list(unmodelled)
    if pieces and all("total_ops" in piece for piece in pieces):
        totals |= {
            "compiled_ops": sum(piece["compiled_ops"] for piece in pieces),
            "total_ops": sum(piece["total_ops"] for piece in pieces) + left.total(),
            "fallback": dict(sum((Counter(piece["fallback"]) for piece in pieces), left)),
            "boundaries": boundaries,
        }
    return totals
