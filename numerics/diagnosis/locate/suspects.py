"""An op under suspicion, and moving about the graph around it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import fx

from numerics.model.casts.kept_ops import only_carries
from numerics.model.program.nodes import is_op


@dataclass(frozen=True)
class Suspect:
    """An op at which error may enter, before any trial has confirmed it."""

    node: fx.Node
    cause: str
    evidence: str
    size: float
    """The relative error that it brings in, which ranks suspects until their effect is measured."""
    wrong: bool = False
    """Whether the backend computed it wrongly. If not, the dtype is too narrow for it."""
    others: tuple[fx.Node, ...] = ()
    """Ops that are part of the same fault, such as the one that amplifies this one's rounding."""

    out_of_range: bool = False
    """Whether its result, or a weight that it reads, overflows the dtype."""

    @property
    def nodes(self) -> tuple[fx.Node, ...]:
        return self.node, *self.others


def computes(node: fx.Node) -> bool:
    return is_op(node) and not only_carries(node)


def reached(
    starts: Iterable[fx.Node], goes_on: Callable[[fx.Node], bool] = bool, way: str = "all_input_nodes"
) -> list[fx.Node]:
    """The inputs or the `users` of the starts, and in turn those of each that `goes_on`."""
    found, pending = dict[fx.Node, None](), list(starts)
    while pending:
        new = [node for node in getattr(pending.pop(), way) if node not in found]
        found.update(dict.fromkeys(new))
        pending += filter(goes_on, new)
    return list(found)


def consumers(node: fx.Node) -> list[fx.Node]:
    """The ops that compute with the node's value, looking through views and casts."""
    return list(filter(computes, reached([node], only_carries, "users")))


def origins(node: fx.Node) -> list[fx.Node]:
    """The ops, weights and inputs whose values the node reads, looking through views and casts."""
    return [other for other in reached([node], only_carries) if not only_carries(other)]


def carried_to(node: fx.Node) -> set[fx.Node]:
    """The node's inputs, and the views and casts that their values have come through."""
    return {*node.all_input_nodes, *filter(only_carries, reached([node], only_carries))}


def upstream(nodes: Iterable[fx.Node], depth: int) -> set[fx.Node]:
    """The ops, with those that feed them from up to `depth` ops away."""
    found = set(nodes)
    edge = found
    for _ in range(depth):
        edge = {origin for node in edge for origin in origins(node) if computes(origin)} - found
        found = found | edge
    return found
