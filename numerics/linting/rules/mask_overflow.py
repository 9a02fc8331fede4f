from collections.abc import Iterator

from numerics.linting.patterns import before_softmax, first_misfits, is_lost_fill, is_mask, too_large
from numerics.linting.registry import rule
from numerics.linting.scope import Hit, Scope
from numerics.linting.spans import MASKING, overflows
from numerics.linting.view import Node

_SCORE = 64
"""An attention score of this size is ordinary."""
_INSTEAD = "Fill with finfo(dtype).min / 2, or add the mask and take the softmax in float32."


@rule("mask-overflow")
def mask_overflow(scope: Scope) -> Iterator[Hit]:
    """A finite mask fill that becomes -inf.

    It is an error where the fill does not fit the dtype, as -1e9 does not fit float16. It is a warning
    where the fill fits and then overflows: `finfo(float16).min` plus a score below -16, or two masks
    added together. That too is an error where a constant mask covers a whole row. A fill of `-inf` is
    taken as meant, unless the mask is multiplied by it.

    **Why:** a row that is all -inf gives NaN in a softmax, where the finite fill gives a uniform row.

    **Instead:** fill with `finfo(dtype).min / 2`, or mask the scores with `masked_fill` and do not add to
    them.

    **Allow it** where no row is ever wholly masked.
    """
    scores = before_softmax(scope)
    reported: set[Node] = set()
    for node, span, form in first_misfits(scope, too_large):
        if is_mask(scope, node, scores):
            what = "two masks add up to" if node.kind == "add" else "the mask fill is"
            message = f"{what} {span.extreme:g}, which overflows {form.name}."
            users = tuple(user for user, _ in scope.uses(node))
            yield Hit(node, message, _INSTEAD, mild=node.kind == "add", related=users)
    for node in scope.of_kind("constant"):
        if is_lost_fill(node, scores) and any(user.kind == "mul" for user, _ in scope.uses(node)):
            yield Hit(node, "a mask is multiplied by an infinite fill, and 0 * inf is NaN.", _INSTEAD)
    for node in scope.nodes:
        if not reported.isdisjoint(node.inputs) and node.span:
            reported.add(node)
        elif node.kind == "add" and node in scores and (top := node.format) and node.span:
            mask = next((other for other in node.inputs if other.span and other.span.low <= -MASKING), None)
            meets_data = any(other.span is None or other.span.partial for other in node.inputs)
            low = node.span.low
            if mask and meets_data and not overflows(low, top) and overflows(low - _SCORE, top):
                reported.add(node)
                covered = _covers_a_row(scope, mask)
                message = f"the mask fill {low:g} plus a negative score overflows {top.name} to -inf"
                message += ", and the mask covers a whole row." if covered else "."
                yield Hit(node, message, _INSTEAD, mild=not covered)


def _covers_a_row(scope: Scope, mask: Node) -> bool:
    mask = scope.root(mask)
    if mask.kind != "where":
        return mask.span is not None and mask.span.low in mask.span.full_rows
    condition, chosen = scope.root(mask.inputs[0]), (mask.inputs[1].value or 0) <= -MASKING
    while condition.kind in ("logical_not", "bitwise_not"):
        condition, chosen = scope.root(condition.inputs[0]), not chosen
    return condition.span is not None and chosen in condition.span.full_rows
