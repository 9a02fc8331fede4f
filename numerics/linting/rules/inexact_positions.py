import re
from collections.abc import Iterator

from numerics._support.formats.floats import Format
from numerics.linting.patterns import first_misfits
from numerics.linting.registry import rule
from numerics.linting.scope import Hit, Scope
from numerics.linting.spans import Span
from numerics.linting.view import Node

_COUNTS = frozenset({"to", "arange", "linspace", "constant", "add", "sub", "cumsum"})
_FEW = 16
"""A floating constant with no more values than this holds magnitudes, even if they are whole."""


@rule("inexact-positions")
def inexact_positions(scope: Scope) -> Iterator[Hit]:
    """Positions or indices that their dtype cannot hold.

    The numbers come from `arange`, `argmax` and the like, a constant or an integer example input. They
    reach the dtype through a cast or through type promotion. A cast to too small an integer counts too.

    **Why:** bfloat16 counts exactly to 256 and float16 to 2,048. Past that, neighbouring positions
    become equal, and rotary embeddings give two tokens one angle.

    **Instead:** make the positions, and the angles from them, in float32. Cast the sines and cosines.

    **Allow it** where the numbers are magnitudes, and not identities.
    """
    for node, span, form in first_misfits(scope, _is_inexact):
        is_ramp = node.kind in _COUNTS and (span.bits is None or span.distinct > _FEW)
        if is_ramp or any(other.is_integer for other in node.inputs):
            yield _hit(scope, node, span, form)
    for node in scope.nodes:
        if (target := node.format) and not (node.span and _is_inexact(node.span, target)):
            promoted = (other.span for other in node.inputs if other.is_integer and not other.scalar)
            found = next((entry for entry in promoted if entry and _is_inexact(entry, target)), None)
            if found and scope.class_of(node) == "pointwise":
                yield _hit(scope, node, found, target)
    for node in scope.of_kind("arange"):
        step, ramp, top = node.inputs[-1].value, node.span, node.format
        if step and ramp and top and not ramp.unit and abs(step) < ramp.largest * top.roundoff:
            message = f"steps of {step:g} up to {ramp.extreme:g} are finer than {top.name} can tell apart."
            yield Hit(node, message, "Make the range in a wider dtype.")
    for node in scope.of_kind("to", "arange"):
        before = node.inputs[0].span if node.kind == "to" else node.span
        if before and not before.partial and (width := re.fullmatch(r"(u?)int(8|16|32)", node.dtype or "")):
            count = 2 ** int(width[2])
            # MLIR's integers have no sign, so there a value may use either half of the range.
            signless = node.op.startswith("arith.")
            low, high = (0 if width[1] else -count // 2), (count if width[1] or signless else count // 2) - 1
            if before.low <= low - 1 or before.high >= high + 1:
                message = f"values reach {before.extreme:,.0f}, and {node.dtype} holds {low:,} to {high:,}."
                yield Hit(node, message, "Use a wider integer.", mild=before.loose)


def _is_inexact(span: Span, form: Format) -> bool:
    exact = 2**form.precision
    if not span.unit or span.partial or span.largest <= exact * span.unit:
        return False
    if span.distinct > exact and span.unit == 1:
        return True
    is_mask = span.distinct == 2 and span.low <= 0
    return span.distinct > 1 and not (span.loose or is_mask) and (span.bits or exact) > form.precision


def _hit(scope: Scope, node: Node, span: Span, form: Format) -> Hit:
    message = (
        f"whole numbers up to {span.largest:,.0f} are put in {form.name}, "
        f"which counts exactly to {2**form.precision:,}."
    )
    related = tuple(user for user, _ in scope.uses(node))
    return Hit(node, message, "Keep the positions in a wider dtype.", related=related)
