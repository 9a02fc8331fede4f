"""Getting a backend's own intermediate values, a window of the graph at a time."""

import operator
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from numerics._torch import Args, Kwargs
from numerics.backends.execution import Executor
from numerics.backends.stages import Stopped
from numerics.program.graph import Program, info, is_op
from numerics.program.running import Runner

DEFAULT_BUDGET = 1 << 30


class ObservationError(Exception):
    """The backend could not run the graph with its intermediate values exposed."""

    def __init__(self, stopped: Stopped) -> None:
        super().__init__(f"with its intermediate values exposed, {stopped.stage} failed: {stopped.reason}")
        self.stage = stopped.stage


@dataclass(frozen=True)
class Observation:
    """One op as the backend ran it."""

    node: fx.Node
    args: Args
    kwargs: Kwargs
    results: tuple[Any, ...]
    """None for a result that nothing uses."""


def observe(
    program: Program,
    executor: Executor,
    budget: int = DEFAULT_BUDGET,
    only: Collection[fx.Node] | None = None,
    finished: Callable[[tuple[Any, ...]], None] = lambda outputs: None,
) -> Iterator[Observation]:
    """Each op, or each of `only`, in order. One compile serves about `budget` bytes of values.

    `finished` gets the program's outputs as this run gave them.
    """
    values: dict[fx.Node, Any] = _leaves(program)
    wanted = {node for node in program.nodes if is_op(node) and (only is None or node in only)}
    shown = {each for node in wanted for each in (node, *node.all_input_nodes, *_parts(node))}
    shown.update(
        each for node in program.nodes[:-1] if not any(info(node).dtypes) for each in node.all_input_nodes
    )
    done: set[fx.Node] = set()
    for window in _windows(program, shown, budget):
        inside = set(window)
        leaving = {node for node in window if any(user not in inside for user in node.users)}
        _run_window(
            program, executor, window, [node for node in window if node in shown or node in leaving], values
        )
        for node in filter(wanted.__contains__, window):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            yield Observation(node, args, kwargs, _results(node, values))
        done |= inside
        values = {
            node: value
            for node, value in values.items()
            if node not in done or not done.issuperset(node.users)
        }
    finished(tuple(values[node] for node in program.outputs))


def _leaves(program: Program) -> dict[fx.Node, Any]:
    inputs = dict(
        zip((node for node in program.nodes if node.op == "placeholder"), program.inputs, strict=True)
    )
    return inputs | {
        node: program.attributes[str(node.target)] for node in program.nodes if node.op == "get_attr"
    }


def _parts(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if user.target is operator.getitem] if info(node).several else []


def _results(node: fx.Node, values: dict[fx.Node, Any]) -> tuple[Any, ...]:
    if not info(node).several:
        return (values.get(node),)
    parts = {part.args[1]: values.get(part) for part in _parts(node)}
    return tuple(parts.get(index) for index in range(len(info(node).dtypes)))


def _is_tensor(node: fx.Node) -> bool:
    return not info(node).several and isinstance(next(iter(info(node).dtypes), None), torch.dtype)


def _run_window(
    program: Program,
    executor: Executor,
    window: list[fx.Node],
    needed: list[fx.Node],
    values: dict[fx.Node, Any],
) -> None:
    exposed = list(filter(_is_tensor, needed))
    if exposed:
        outcome = executor.run(program.piece(window, exposed, values))
        if isinstance(outcome, Stopped):
            raise ObservationError(outcome)
        if len(outcome.outputs) != len(exposed) or not all(
            isinstance(each, Tensor) for each in outcome.outputs
        ):
            raise ObservationError(
                Stopped("run", f"{len(exposed)} tensors were asked for, and others came back")
            )
        values.update(zip(exposed, outcome.outputs, strict=True))
    # Sizes and other numbers are no backend's work, and follow from the tensors.
    for node in window:
        numeric = not any(info(node).dtypes) and node.users and not info(node).several
        if numeric and all(each in values for each in node.all_input_nodes):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = Runner().call(node, args, kwargs)


def _windows(program: Program, shown: set[fx.Node], budget: int) -> Iterator[list[fx.Node]]:
    """Runs of nodes whose exposed values fit the budget. An op's results are never split from it."""
    computed = [node for node in program.nodes if node.op == "call_function"]
    window: list[fx.Node] = []
    size = 0
    open_parts: set[fx.Node] = set()
    for node in computed:
        cost = info(node).size if node in shown and _is_tensor(node) else 0
        if window and not open_parts and size + info(node).size * (node in shown) > budget:
            yield window
            window, size = [], 0
        window.append(node)
        size += cost
        open_parts = (open_parts - {node}) | set(_parts(node))
    if window:
        yield window
