from collections.abc import Iterator

from numerics._support.formats.floats import FORMATS
from numerics.linting.patterns import float64_regions, too_large
from numerics.linting.registry import rule
from numerics.linting.scope import Hit, Scope
from numerics.linting.view import Node

_INT32 = 2**31
_ANY_OP = Node("", "", "add", [], "float64", aten="aten.add.Tensor")


@rule("backend-narrowing")
def backend_narrowing(scope: Scope) -> Iterator[Hit]:
    """int64 and float64 values that the backend will narrow.

    TensorRT and OpenVINO run float64 as float32, as does any device whose policy has `narrow_to`. OpenVINO
    runs int64 as int32, and divides integers inexactly past 2**24. Integers are reported only where a
    constant or an example input shows that they are too large. TensorRT has int64 for some ops only, so
    there such a value is a warning.

    **Why:** the backend gives no error. Large integers wrap or saturate, and float64's precision is lost.

    **Instead:** rewrite the part in narrower types, or keep it out of the compiled graph.

    **Allow it** where float32 would have done, though it is better to write float32.
    """
    yield from _floats(scope)
    if scope.destination.facts.narrows_64_bits or scope.destination.is_tensorrt:
        yield from _integers(scope)


def _floats(scope: Scope) -> Iterator[Hit]:
    for region in float64_regions(scope):
        narrowed = (scope.modelled("narrow_to", node, "float64").value for node in (*region, _ANY_OP))
        if (
            dtype := "float32"
            if scope.destination.facts.narrows_64_bits
            else next(filter(None, narrowed), None)
        ):
            message = f"{scope.destination.backend or 'the device'} runs float64 as {dtype}"
            operands = (other for node in region for other in (node, *node.inputs))
            spans = (node.span for node in operands if node.span and too_large(node.span, FORMATS[dtype]))
            message += next((f", which cannot hold {span.extreme:g}." for span in spans), ".")
            first = next((node for node in region if node.inputs), region[0])
            yield Hit(first, message, f"Write this part in {dtype}.", by_device=True, related=tuple(region))


def _integers(scope: Scope) -> Iterator[Hit]:
    destination, lost = scope.destination, set[Node]()
    name = destination.backend or "the device"
    for node in scope.nodes:
        if not node.is_integer:
            continue
        if not lost.isdisjoint(node.inputs):
            lost.add(node)
        elif node.span and not -_INT32 <= node.span.low <= node.span.high < _INT32:
            users = tuple(user for user, _ in scope.uses(node))
            if node.value is not None and all(user.kind in ("minimum", "maximum") for user in users):
                continue  # A bound that stands for "none", or a number that no op computes with.
            lost.add(node)
            verb = "runs" if destination.facts.narrows_64_bits else "may run"
            message = f"values reach {node.span.extreme:,.0f}, and {name} {verb} int64 as int32."
            mild = node.span.loose or not destination.facts.narrows_64_bits
            yield Hit(node, message, "Keep the values within int32.", mild, by_device=True, related=users)
        elif node.kind in ("div", "floor_divide") and (span := node.inputs[0].span):
            limit = destination.facts.exact_division or _INT32
            if span.largest > limit:
                message = f"values reach {span.extreme:,.0f}, and {name} divides exactly only to {limit:,}."
                yield Hit(node, message, "Subtract the offset before dividing.", span.loose, by_device=True)
