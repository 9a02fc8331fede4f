"""Getting a backend's own intermediate values, a window of the graph at a time."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import fx

from numerics.model.program.nodes import info, is_op, is_tensor, origin_of, parts_of
from numerics.model.program.observations import Observation
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.model.runs import Stopped
from numerics.runners.runner import Runner
from numerics.runners.sessions.inner_steps import fill_inner_steps, has_name, is_inner, with_inner_inputs
from numerics.runners.sessions.pieces import run_piece

DEFAULT_BUDGET = 1 << 30
_SMALL_WINDOW = 1 << 26


class ObservationError(Exception):
    """The backend could not run the graph with its intermediate values exposed."""

    def __init__(self, stopped: Stopped) -> None:
        super().__init__(f"with its intermediate values exposed, {stopped.stage} failed: {stopped.reason}")
        self.stage = stopped.stage


def observe(
    program: Program,
    sample: Sample,
    runner: Runner,
    budget: int = DEFAULT_BUDGET,
    only: Collection[fx.Node] | None = None,
    finished: Callable[[tuple[Any, ...]], None] = lambda outputs: None,
) -> Iterator[Observation]:
    """Each op, or each of `only`, in order. One compile serves about `budget` bytes of values.

    `finished` gets the program's outputs as this run gave them.
    """
    values: dict[fx.Node, Any] = program.leaves(sample)
    wanted = {node for node in program.nodes if is_op(node) and (only is None or node in only)}
    shown = {other for node in wanted for other in (node, *node.all_input_nodes, *parts_of(node))}
    by_name = runner.runs_the_file(program)
    shown = with_inner_inputs(shown) if by_name else shown
    done: set[fx.Node] = set()
    # A backend with no compile to pay for gains nothing from a large window.
    for window in _windows(
        program, shown, budget if runner.backend.facts.fuses else min(budget, _SMALL_WINDOW)
    ):
        inside = set(window)
        leaving = {node for node in window if any(user not in inside for user in node.users)}
        exposed = [node for node in window if node in shown or node in leaving]
        asked = list(filter(has_name, exposed)) if by_name else exposed
        if isinstance(outcome := run_piece(program, window, asked, values, runner.run), Stopped):
            raise ObservationError(outcome)
        slack = fill_inner_steps(exposed, values) if by_name else {}
        for node in filter(wanted.__contains__, window):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            inferred = by_name and is_inner(node)
            yield Observation(node, args, kwargs, _results(node, values), inferred, slack.get(node, ()))
        done |= inside
        values = {
            node: value
            for node, value in values.items()
            if node not in done or not done.issuperset(node.users)
        }
    finished(tuple(values[node] for node in program.outputs))


def _results(node: fx.Node, values: dict[fx.Node, Any]) -> tuple[Any, ...]:
    if not info(node).several:
        return (values.get(node),)
    parts = {part.args[1]: values.get(part) for part in parts_of(node)}
    return tuple(parts.get(index) for index in range(len(info(node).dtypes)))


def _windows(program: Program, shown: set[fx.Node], budget: int) -> Iterator[list[fx.Node]]:
    """Runs of nodes whose exposed values fit the budget. An op's results and a node's steps stay whole."""
    computed = [node for node in program.nodes if node.op == "call_function"]
    window: list[fx.Node] = []
    size = 0
    open_parts: set[fx.Node] = set()
    for node in computed:
        cost = info(node).size if node in shown and is_tensor(node) else 0
        continues = open_parts or (window and origin_of(node).outer == (origin_of(window[-1]).outer or None))
        if window and not continues and size + info(node).size * (node in shown) > budget:
            yield window
            window, size = [], 0
        window.append(node)
        size += cost
        open_parts = (open_parts - {node}) | set(parts_of(node))
    if window:
        yield window
