from collections.abc import Iterator

from numerics._support.formats.floats import HALVES
from numerics.linting.patterns import squared
from numerics.linting.registry import rule
from numerics.linting.scope import Hit, Scope
from numerics.linting.view import Node

_AVERAGES = ("sum", "mean", "nansum", "nanmean", "cumsum", "convolution")
_CDIST_ROWS = 25
"""Past this many rows, cdist uses the matmul expansion unless told otherwise."""


@rule("cancelling-variance")
def cancelling_variance(scope: Scope) -> Iterator[Hit]:
    """A variance computed as E[x^2] - E[x]^2.

    The means may be sums, pools or convolutions, with any scaling. It is an error in half precision and a
    warning in float32. The rule also finds `cdist` in half precision where it expands the square in the
    same way, and ops that the device's policy says use this formula.

    **Why:** where the mean is large beside the spread, the two terms agree in every bit that the dtype
    holds. The result is noise, and often negative.

    **Instead:** use `var`, or subtract the mean before squaring.

    **Allow it** where the data is known to be centred.
    """
    for node in scope.of_kind("sub", "add", "addcmul"):
        if node.format and (dtypes := _formula(scope, node)):
            dtype = next((name for name in dtypes if name in HALVES), None) or str(node.dtype)
            if dtype != "float64":
                message = f"a variance is computed as E[x^2] - E[x]^2 in {dtype}."
                yield Hit(node, message, "Subtract the mean before squaring.", mild=dtype not in HALVES)
    for node in scope.of_kind("cdist"):
        if node.dtype in HALVES and _expands(node):
            message = f"distances are computed as |x|^2 - 2 x.y + |y|^2 in {node.dtype}."
            yield Hit(
                node, message, 'Compute in float32, or pass compute_mode="donot_use_mm_for_euclid_dist".'
            )
    for node in scope.nodes:
        if node.dtype and node.dtype != "float64" and scope.class_of(node) in ("norm", "reduction"):
            used = scope.modelled("variance", node, node.dtype)
            if used.value == "mean_of_squares":
                message = f"by {used.origin}, the device computes this variance as E[x^2] - E[x]^2."
                yield Hit(node, message, "Centre the data first.", mild=True, by_device=True)


def _formula(scope: Scope, node: Node) -> list[str | None]:
    """The dtypes of the steps, where the node is the formula's subtraction."""
    for mean, product, factors in _differences(scope, node):
        square = _averaged(scope, mean)
        data = square and squared(scope, square)
        if square and data and factors:
            means = [_unscaled(scope, factor) for factor in factors]
            is_alike = len({other.terms for other in (mean, *means)} - {None}) <= 1
            if is_alike and {_averaged(scope, other) for other in means} == {_unscaled(scope, data)}:
                return [other.dtype for other in (node, mean, square, product)]
    return []


def _differences(scope: Scope, node: Node) -> Iterator[tuple[Node, Node, list[Node]]]:
    """Each way to read the node as the difference of a term and a product, with the product's factors."""
    subtracts = (
        node.kind == "sub"
        or node.options.get("value" if node.kind == "addcmul" else "alpha", 1) < 0
        or any(_is_negated(scope, other) for other in node.inputs)
    )
    if subtracts and node.kind == "addcmul" and len(node.inputs) >= 3:
        yield _unscaled(scope, node.inputs[0]), node, node.inputs[1:3]
    elif subtracts and len(node.inputs) == 2:
        first, second = (_unscaled(scope, other) for other in node.inputs)
        for term, product in ((first, second), (second, first)):
            base = squared(scope, product)
            yield term, product, [base, base] if base else product.inputs if product.kind == "mul" else []


def _is_negated(scope: Scope, node: Node) -> bool:
    node = scope.root(node)
    return node.kind == "neg" or (node.kind == "mul" and any((other.value or 0) < 0 for other in node.inputs))


def _is_number(scope: Scope, node: Node) -> bool:
    root = scope.root(node)
    return node.value is not None or root.scalar or root.is_integer


def _unscaled(scope: Scope, node: Node) -> Node:
    for _ in range(4):
        node = scope.root(node)
        data = [other for other in node.inputs if not _is_number(scope, other)]
        scales = node.kind in ("mul", "neg") or (node.kind == "div" and data == node.inputs[:1])
        if not scales or len(data) != 1:
            break
        node = data[0]
    return scope.root(node)


def _averaged(scope: Scope, node: Node) -> Node | None:
    averages = node.inputs and (node.kind in _AVERAGES or scope.class_of(node) == "pooling")
    return _unscaled(scope, node.inputs[0]) if averages else None


def _expands(node: Node) -> bool:
    mode = node.options.get("compute_mode") or 0
    rows = [other.shape[-2] or 0 for other in node.inputs if other.shape and len(other.shape) > 1]
    return node.options.get("p", 2) == 2 and (mode == 1 or (mode == 0 and max(rows, default=0) > _CDIST_ROWS))
