"""Shapes of graph that several rules look for."""

from collections.abc import Callable, Iterator

from numerics._support.formats.floats import Format
from numerics.linting.scope import Scope
from numerics.linting.spans import MASKING, Span, overflows, vanishes
from numerics.linting.view import MOVES_VALUES, Node

_LAYS_A_MASK = MOVES_VALUES | {"add", "sub", "mul", "div", "neg", "where", "minimum", "maximum"}
_WEIGHS = frozenset({"softmax", "log_softmax", "scaled_dot_product_attention", "logsumexp", "exp"})
_GUARDS = frozenset({"add", "maximum", "lt", "ge"})


def first_misfits(
    scope: Scope, misfits: Callable[[Span, Format], bool]
) -> Iterator[tuple[Node, Span, Format]]:
    """Each node whose dtype cannot hold its values, unless an input had already lost them."""
    lost: set[Node] = set()
    for node in scope.nodes:
        if not node.span:
            continue
        if any(other in lost for other in node.inputs):
            lost.add(node)
        elif (form := node.format) and misfits(node.span, form):
            lost.add(node)
            yield node, node.span, form


def too_large(span: Span, form: Format) -> bool:
    return overflows(span.largest, form)


def too_small(span: Span, form: Format) -> bool:
    return bool(span.magnitudes) and vanishes(span.magnitudes[0], form)


def before_softmax(scope: Scope) -> set[Node]:
    """The nodes whose values reach a softmax with no more than a mask and a scale laid on them."""
    found: set[Node] = set()
    for node in reversed(scope.nodes):
        if node.kind in _WEIGHS or (node in found and node.kind in _LAYS_A_MASK):
            found.update(node.inputs)
    return found


def is_mask(scope: Scope, node: Node, scores: set[Node]) -> bool:
    """Whether the node holds a huge value whose only purpose is to lose against every other."""
    span = node.span
    if span is None or span.largest < MASKING:
        return False
    if span.extreme > 0:  # As in scores - 1e9 * masked.
        return node in scores and span.single is not None and not _only_scales(scope, node)
    fills = scope.root(node).kind == "where" or any(user.kind == "where" for user, _ in scope.uses(node))
    return span.high <= 0 and (fills or node in scores)


def is_lost_fill(node: Node, scores: set[Node]) -> bool:
    """Whether the node is a mask's fill that is infinite already."""
    return node in scores and node.span is not None and bool(node.span.infinities) and not node.span.largest


def _only_scales(scope: Scope, node: Node) -> bool:
    return not any(
        user.kind == "mul" and any(after.kind == "sub" for after, _ in scope.uses(user))
        for user, _ in scope.uses(node)
    )


def guarded_ops(scope: Scope, node: Node) -> list[Node]:
    """The ops in which a small positive number keeps data away from zero."""
    is_positive = node.value is not None and node.value > 0
    return [user for user, _ in scope.uses(node) if user.kind in _GUARDS] if is_positive else []


def squared(scope: Scope, node: Node) -> Node | None:
    """The value that the node is the square of."""
    if len(node.inputs) != 2:
        return None
    left, right = node.inputs
    is_square = node.kind == "mul" and scope.root(left) is scope.root(right)
    return scope.root(left) if is_square or (node.kind == "pow" and right.value == 2) else None


def is_float64(node: Node) -> bool:
    """Python's own floats are left out: every graph has them, and they cost nothing."""
    return node.dtype in ("float64", "complex128") and not node.scalar


def float64_regions(scope: Scope) -> list[list[Node]]:
    """The connected parts of the graph that are in float64, each in the graph's order.

    A lone number belongs to none, since unrelated parts may share it. Nor does a total that nothing reads.
    """
    members = [
        node
        for node in scope.nodes
        if is_float64(node) and node.value is None and (node.kind != "carry" or scope.users[node])
    ]
    region_of: dict[Node, int | None] = dict.fromkeys(members)
    for index, start in enumerate(members):
        pending = [start]
        while pending:
            if region_of.get(node := pending.pop(), index) is None:
                region_of[node] = index
                pending += (*node.inputs, *scope.users[node])
    regions: dict[int | None, list[Node]] = {}
    for node in members:
        regions.setdefault(region_of[node], []).append(node)
    return list(regions.values())


def narrowest_sources(scope: Scope) -> dict[Node, frozenset[str]]:
    """For each floating tensor, the formats that its data has been in on the way."""
    sources: dict[Node, frozenset[str]] = {}
    for node in scope.nodes:
        if (form := node.format) and not node.scalar and node.value is None:
            sources[node] = frozenset({form.name}).union(*(sources.get(other, ()) for other in node.inputs))
    return sources


def describe(scope: Scope, node: Node) -> str:
    """A weight by its name, and any other known value by its number."""
    root = scope.root(node)
    if root.label and root.value is None:
        return root.label
    if node.value is not None:
        return f"the constant {node.value:g}" + (f" ({root.label})" if root.label else "")
    return "a constant" if root.kind == "constant" else "a value made from constants"


def is_kept_wide(scope: Scope, node: Node) -> bool:
    """Whether it is a Python factor or divisor, which eager PyTorch does not round to the tensor's dtype."""
    return bool(node.options.get("literal")) and all(
        user.kind in ("mul", "div") for user in scope.users[node]
    )
