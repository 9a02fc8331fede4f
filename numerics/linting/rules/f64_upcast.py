from collections.abc import Iterator

from numerics._formats import is_wider
from numerics.linting.patterns import narrowest_sources
from numerics.linting.registry import rule
from numerics.linting.scope import Hit, Scope


@rule("f64-upcast", severity="error")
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
    for node, formats in sources.items():
        form = node.format
        assert form is not None
        if len(formats) == 1 or all(each.dtype == node.dtype for each in node.inputs):
            continue
        narrower = (each for each in node.inputs if each.format and is_wider(form.name, each.format.name))
        for source in sorted(
            formats.intersection(name for each in narrower for name in sources.get(each, ()))
        ):
            limit = scope.required("widest", node, source)
            if limit.value and is_wider(form.name, limit.value):
                message = f"{source} data is widened to {form.name}; {limit.origin} allows {limit.value}."
                yield Hit(node, message, f"Compute in {limit.value}.")
                break
