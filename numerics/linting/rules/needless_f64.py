from collections.abc import Iterator

from numerics._support.formats.floats import HALVES
from numerics.linting.patterns import float64_regions, is_float64, narrowest_sources
from numerics.linting.registry import rule
from numerics.linting.scope import Hit, Scope
from numerics.linting.view import Node
from numerics.policy.ops import EXACT_CLASSES


@rule("needless-f64")
def needless_f64(scope: Scope) -> Iterator[Hit]:
    """A computation that detours through float64 and comes back.

    No input of the detour is float64, and no result stays float64. Inductor does this for
    `arange(0., 5., .5)`. It is a warning where the detour holds a sum, which float64 does make more
    accurate. A detour of half-precision data is left to `f64-upcast`, and one that the policy asks for with
    `accumulate` or `compute` is no finding.

    **Why:** the result is rounded to the narrow dtype anyway, and the detour is slow on most GPUs.

    **Instead:** compute in float32. `lint --fix` does so for ranges and sums.

    **Allow it** where the steps in between cancel, or pass float32's range.
    """
    if not (regions := float64_regions(scope)):
        return
    outputs, sources = set(scope.graph.outputs), narrowest_sources(scope)
    for region in regions:
        if any(
            node.kind == "input" or node in outputs or sources.get(node, set()) & {*HALVES} for node in region
        ):
            continue
        entry = next(filter(_starts_float64, region), None)
        exits = [
            user for node in region for user in scope.users[node] if user.format and not is_float64(user)
        ]
        back = next((node for node in exits if not node.scalar and node.kind != "branch"), None)
        if entry and back and not any(_is_asked_for(scope, node, str(back.dtype)) for node in region):
            classes = {scope.class_of(node) for node in region if node.kind != "constant"}
            sums = bool(classes - {None, "pointwise", "range", *EXACT_CLASSES})
            message = f"the computation goes into float64 here, and comes back as {back.dtype}."
            yield Hit(entry, message, "Compute in float32.", mild=sums, related=tuple(region))


def _starts_float64(node: Node) -> bool:
    if node.kind in ("arange", "linspace", "logspace"):
        return True
    return any(
        not (is_float64(other) or other.scalar or other.dtype in ("bool", None)) for other in node.inputs
    )


def _is_asked_for(scope: Scope, node: Node, dtype: str) -> bool:
    asked = scope.required("accumulate", node, dtype), scope.required("compute", node, dtype, "apply")
    return any(decision.value == "float64" for decision in asked)
