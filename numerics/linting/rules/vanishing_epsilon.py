import math
from collections.abc import Iterator

from numerics._support.formats.floats import FORMATS, HALVES, Format
from numerics.linting.patterns import first_misfits, guarded_ops, too_small
from numerics.linting.registry import rule
from numerics.linting.scope import Hit, Scope
from numerics.linting.spans import vanishes
from numerics.linting.view import Node

_TINY = 1e-6
_SINGULAR = frozenset({"log", "log2", "log10", "rsqrt", "reciprocal"})


@rule("vanishing-epsilon")
def vanishing_epsilon(scope: Scope) -> Iterator[Hit]:
    """An epsilon that rounds to zero, or that a lowering deletes.

    This covers an epsilon that is added, clamped to or compared with, an op's `eps`, and an upper bound
    of `1 - eps` before a logarithm. A norm's `eps` counts only where the norm computes in half precision,
    which PyTorch's own do not. The ONNX exporter deletes `+ 1e-8` even in float32.

    **Why:** the guard is gone, so a zero gives inf or NaN, but only on the input that needed the guard.

    **Instead:** compute the guarded part in float32, or use an epsilon of 1e-6 or more.

    **Allow it** where the guarded value cannot be zero.
    """
    for node, span, form in first_misfits(scope, too_small):
        for guard in guarded_ops(scope, node):
            yield _hit(guard, span.high, form)
    for node in scope.nodes:
        if isinstance(eps := node.options.get("eps"), float) and (inner := _computes_in(scope, node)):
            by_device = scope.class_of(node) == "norm" and not node.accumulator
            yield from [_hit(node, eps, inner, by_device)] if vanishes(eps, inner) else ()
    for node in scope.of_kind("add", "maximum"):
        stored = (scope.root(other) for other in node.inputs if other.value == 0)
        is_flushed = any(other.dtype == "float16" and not other.options.get("literal") for other in stored)
        if is_flushed and node.dtype == "float16" and _is_singular_at_zero(scope, node):
            message = "a float16 0 guards a division or logarithm, as when a cast has flushed the epsilon."
            yield Hit(node, message, "Convert the model again, and keep this part in float32.")
    for node in scope.of_kind("minimum"):
        bound, top = node.inputs[-1].value, node.format
        if top and bound is not None and 0 < 1 - bound <= top.roundoff / 2 and _feeds_logarithm(scope, node):
            yield Hit(
                node, f"the bound 1 - {1 - bound:.2g} rounds to 1 in {top.name}.", "Clamp in a wider dtype."
            )
    if scope.model and scope.graph.reader == "onnx":
        yield from _deleted(scope, scope.model)


def _hit(node: Node, eps: float, form: Format, by_device: bool = False) -> Hit:
    message = f"the epsilon {eps:g} rounds to 0 in {form.name}, which ends at {form.smallest:.2g}."
    return Hit(
        node, message, "Compute this part in a wider dtype, or raise the epsilon.", by_device=by_device
    )


def _computes_in(scope: Scope, node: Node) -> Format | None:
    if scope.class_of(node) != "norm" or node.dtype not in HALVES:
        return node.format
    inner = node.accumulator or scope.modelled("accumulate", node, str(node.dtype)).value
    return node.format if inner == "input" else FORMATS.get(inner)


def _is_singular_at_zero(scope: Scope, node: Node, depth: int = 1) -> bool:
    return any(
        user.kind in _SINGULAR
        or (user.kind == "div" and operand is user.inputs[-1])
        or (user.kind == "sqrt" and depth and _is_singular_at_zero(scope, user, depth - 1))
        for user, operand in scope.uses(node)
    )


def _feeds_logarithm(scope: Scope, node: Node) -> bool:
    return any(
        user.kind in ("logit", "atanh")
        or (user.kind == "sub" and _is_singular_at_zero(scope, user))
        or (user.kind == "neg" and any(after.kind == "log1p" for after, _ in scope.uses(user)))
        for user, _ in scope.uses(node)
    )


def _deleted(lowered: Scope, model: Scope) -> Iterator[Hit]:
    """An exporter also merges equal adds and folds those of constants, and neither is a deletion."""
    kept = {_rounded(other.value) for node in lowered.of_kind("add") for other in node.inputs if other.value}
    kept |= {_rounded(eps) for node in lowered.nodes if (eps := node.options.get("eps"))}
    varying: set[Node] = set()
    for node in model.nodes:
        if node.kind == "input" or not varying.isdisjoint(node.inputs):
            varying.add(node)
            eps = next((other.value for other in node.inputs if other.value), 0) if node.kind == "add" else 0
            if 0 < eps < _TINY and node.dtype != "float16" and _rounded(eps) not in kept:
                message = f"the epsilon {eps:g} is missing from the ONNX graph: the exporter took it for 0."
                yield Hit(node, message, "Use clamp(min=eps), or export with optimize=False.")


def _rounded(value: float) -> int:
    """Equal for one number in any two dtypes, or nearly always so."""
    return round(math.log2(abs(value)))
