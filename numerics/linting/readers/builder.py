"""Adding nodes to a graph, in the forms that the rules expect."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from numerics._support.formats.floats import FLOATS
from numerics.linting.spans import span_of_number
from numerics.linting.view import NOWHERE, Graph, Node, Place


def nodes_in(value: Any) -> Iterator[Node]:
    """The nodes in a value, which may be a list of them."""
    if isinstance(value, Node):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from nodes_in(item)


class GraphBuilder:
    """Collects the nodes that a reader makes."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.notes: list[str] = []

    def add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    def finish(self, reader: str, outputs: Any) -> Graph:
        return Graph(reader, self.nodes, list(nodes_in(outputs)), tuple(dict.fromkeys(self.notes)))

    def literal(self, value: float, dtype: str | None = None) -> Node:
        """A Python number, with the dtype of the op that takes it."""
        node = Node("", "constant", "constant", [], dtype, (), options={"literal": True}, scalar=True)
        node.span = span_of_number(float(value))
        return self.add(node)

    def derived(self, like: Node, kind: str, inputs: list[Node], aten: str = "") -> Node:
        """One more step of the op `like`, which is not in the graph yet or already is."""
        step = Node(like.name, like.op, kind, inputs, like.dtype, like.shape, like.place, aten or like.aten)
        step.scalar = like.scalar
        return self.add(step)

    def clamp(self, like: Node, value: Node, low: Node | None, high: Node | None) -> Node:
        for kind, bound in (("maximum", low), ("minimum", high)):
            value = self.derived(like, kind, [value, bound]) if bound else value
        return value

    def either(self, op: str, values: Sequence[Any], place: Place = NOWHERE) -> Any:
        """The result of a branch, given what each arm returns."""
        first = values[0]
        if all(isinstance(value, list | tuple) and len(value) == len(first) for value in values):
            return [self.either(op, column, place) for column in zip(*values, strict=True)]
        nodes = list(dict.fromkeys(nodes_in(values)))
        if not nodes:
            same = all(value == first for value in values)
            return first if same else self.add(Node("", op, "branch", [], None, (), place, scalar=True))
        if len(nodes) == 1 and all(isinstance(value, Node) for value in values):
            return nodes[0]
        # Where the arms differ, float64 would make the narrow arm look widened.
        dtype = min((node.dtype for node in nodes), key=lambda name: (name is None, name == "float64"))
        shape = nodes[0].shape if all(node.shape == nodes[0].shape for node in nodes) else None
        kind = "join" if all(node.dtype == dtype for node in nodes) else "branch"
        scalar = all(node.scalar for node in nodes)
        return self.add(Node(nodes[0].name, op, kind, nodes, dtype, shape, place, scalar=scalar))

    def carried(self, op: str, first: Any) -> Any:
        """What a loop's body gets in place of `first`, whose values hold for one step only."""
        if isinstance(first, int | float):
            return self.add(Node("", op, "carry", [], None, (), scalar=True))
        if not isinstance(first, Node):
            return first
        return self.add(Node(first.name, op, "carry", [first], first.dtype, first.shape, scalar=first.scalar))

    def close_loop(
        self, start: int, given: Sequence[Any], returned: Sequence[Any], trips: int | None
    ) -> None:
        """Mark the running totals of the body whose nodes begin at `start`."""
        readers = Counter(other for node in self.nodes[start:] for other in set(node.inputs))
        for before, after in zip(given, returned, strict=False):
            while isinstance(after, Node) and after.kind == "view":
                after = after.inputs[0]
            adds = isinstance(after, Node) and after.kind in ("add", "sub") and before in after.inputs
            if adds and readers[before] == 1 and not after.scalar:
                mark_total(after, "aten.sum.default", trips)


def mark_total(node: Node, aten: str, terms: int | None) -> None:
    node.accumulator, node.aten, node.terms = node.dtype, aten, terms


def main_dtype(nodes: Sequence[Node]) -> str | None:
    """The floating dtype of most of the weights, or else of the inputs."""
    for kind in ("constant", "input"):
        sizes: Counter[str | None] = Counter()
        for node in nodes:
            if (
                node.kind == kind
                and node.dtype in FLOATS
                and not node.scalar
                and (kind == "input" or node.shape)
            ):
                sizes[node.dtype] += node.size or 1
        if sizes:
            return sizes.most_common(1)[0][0]
    return None


def retype(graph: Graph, dtype: str) -> None:
    """Make a saved graph what a converter would: each mention of its own dtype becomes `dtype`."""
    old = main_dtype(graph.nodes) or "float32"
    for node in graph.nodes:
        if node.dtype == old:
            node.dtype = dtype
            if node.accumulator == old and "stash_type" not in node.options:
                node.accumulator = dtype


def plain_options(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if isinstance(value, bool | int | float | str)}
