"""What a backend says of each op in a graph. Every way of asking gives a `Survey`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.torch_internals import Args, Kwargs, OpOverload
from numerics.model.program.nodes import NodeInfo, is_work, op_of

MEASURED, ESTIMATED = "measured", "estimated"
_ORIGIN = "numerics_origin"


class NoSurveyError(Exception):
    """The backend could not be asked, or failed for a reason that is no op's."""


class UnavailableError(NoSurveyError):
    """The backend cannot be loaded here."""


@dataclass(frozen=True)
class Blank:
    """A tensor, without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class BlankCall:
    """The arguments of one call of an op, with a `Blank` for each tensor."""

    args: Args
    kwargs: Kwargs

    @classmethod
    def of(cls, node: fx.Node, value_of: Callable[[fx.Node], Any]) -> "BlankCall | None":
        """None where the call cannot be made on its own, as when a size depends on data."""
        blanks: dict[fx.Node, Any] = {}
        for source in node.all_input_nodes:
            value = value_of(source)
            if isinstance(value, Tensor) and all(isinstance(size, int) for size in value.shape):
                blanks[source] = Blank(tuple(value.shape), value.dtype)
            elif isinstance(value, int | float):
                blanks[source] = value
        if not isinstance(node.target, OpOverload) or len(blanks) < len(node.all_input_nodes):
            return None
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), blanks.__getitem__)
        return cls(args, {key: "cpu" if key == "device" else value for key, value in kwargs.items()})


@dataclass(frozen=True)
class SurveyedOp:
    """One op of the graph as the backend sees it, which may be after its lowering."""

    name: str
    op: str
    inputs: tuple[str, ...]
    """The names of the steps that it reads."""
    origin: str | None
    """The name of the program's node that it comes from."""
    refusal: str | None = None
    """Why the backend does not compile it."""
    call: BlankCall | None = None
    by_policy: bool = False
    """Whether a policy sends it to eager PyTorch, which cuts the graph in two at its place."""
    place: NodeInfo | None = None
    """For a node of a file that has no origin in a program, where it was exported from."""


@dataclass(frozen=True)
class Survey:
    """Which ops of a graph a backend takes, and how that is known."""

    steps: Sequence[SurveyedOp]
    """Each after those that it reads."""
    basis: str
    method: str
    falls_back: bool
    """Whether PyTorch runs the ops that are refused. Otherwise one of them stops the whole compile."""
    segments: int | None = None
    """The backend's own count, where it has a partitioner."""
    notes: tuple[str, ...] = ()


def mark_origins(graph: fx.Graph) -> None:
    """Give each node its own name, in the one field that export and decomposition hand down."""
    for node in graph.nodes:
        node.meta["custom"] = {_ORIGIN: node.name}


def origin_of(node: fx.Node) -> str | None:
    """The name of the marked node that this one was lowered from."""
    name: str | None = node.meta.get("custom", {}).get(_ORIGIN)
    return name


def steps_of(
    nodes: Sequence[fx.Node],
    refusal: Callable[[fx.Node], str | None],
    call: Callable[[fx.Node], BlankCall | None] = lambda node: BlankCall.of(
        node, lambda n: n.meta.get("val")
    ),
    origin: Callable[[fx.Node], str | None] = origin_of,
) -> list[SurveyedOp]:
    """A step for each op among `nodes`. One that a lowering pass made up has its last input's origin."""
    steps: list[SurveyedOp] = []
    reads: dict[fx.Node, set[int]] = {}
    for node in nodes:
        read = {index for source in node.all_input_nodes for index in reads.get(source, ())}
        if not is_work(node):
            reads[node] = read
            continue
        home = origin(node) or (steps[max(read)].origin if read else None)
        inputs, reason = tuple(steps[index].name for index in sorted(read)), refusal(node)
        reads[node] = {len(steps)}
        steps.append(SurveyedOp(node.name, op_of(node), inputs, home, reason, call(node) if reason else None))
    return steps
