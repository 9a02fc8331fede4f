from collections.abc import Iterator

from numerics._support.formats.floats import Format, is_wider
from numerics.linting.patterns import narrowest_sources
from numerics.linting.registry import rule
from numerics.linting.scope import Hit, Scope
from numerics.linting.view import Node


@rule("f64-upcast")
def f64_upcast(scope: Scope) -> Iterator[Hit]:
    """float16 or bfloat16 data widened to float64.

    The limit is the policy's `widest`. A cast counts, as do type promotion and a `dtype=` argument, and
    so does data that stops in float32 on the way. Torch-MLIR does this for `var` of a float16 tensor.

    **Why:** float64 runs far slower on most GPUs, and some devices lack it. The outputs are right, so no
    comparison sees it.

    **Instead:** widen to float32.

    **Allow it** where the op needs the range or the precision, with `widest = "float64"` in a rule for
    that op.
    """
    sources = narrowest_sources(scope)
    for node in scope.nodes:
        if all(other.dtype == node.dtype for other in node.inputs) or not (form := _computes_in(node)):
            continue
        narrower = (other for other in node.inputs if other.format and is_wider(form.name, other.format.name))
        for source in sorted({name for other in narrower for name in sources.get(other, ())}):
            limit = scope.required("widest", node, source)
            if limit.value and is_wider(form.name, limit.value):
                message = f"{source} data is widened to {form.name}; {limit.origin} allows {limit.value}."
                yield Hit(node, message, f"Compute in {limit.value}.")
                break


def _computes_in(node: Node) -> Format | None:
    """A comparison promotes its operands, though not to the dtype of one that is 0-D."""
    if node.scalar or node.kind not in ("eq", "ne", "lt", "le", "gt", "ge"):
        return None if node.scalar else node.format
    formats = (other.format for other in node.inputs if other.format and other.shape != ())
    return max(formats, key=lambda other: other.precision, default=None)
