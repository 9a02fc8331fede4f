"""Carrying spans from the constants through the graph."""

import math
import operator
from collections.abc import Callable

from numerics.linting.spans import MASKING, Span, span_of_number, unit_of
from numerics.linting.view import KEEPS_VALUES, Node

_BOOLEAN = Span(0, 1, 1, 2, loose=True)
_ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "floor_divide": operator.floordiv,
    "maximum": max,
    "minimum": min,
}


def span_from_inputs(node: Node) -> Span | None:
    kind, spans = node.kind, [other.span for other in node.inputs]
    first = spans[0] if spans else None
    if node.dtype == "bool":
        return first if kind in KEEPS_VALUES and first and first.largest <= 1 else _BOOLEAN
    if kind == "argmax":
        return Span(0, node.terms - 1, 1, node.terms) if node.terms else None
    if not any(spans):
        return None
    if kind in KEEPS_VALUES or kind == "item":
        return _truncated(first) if first and node.is_integer else first
    if kind == "select" and first:
        if first.single is not None or (node.size and node.size == node.inputs[0].size):
            return first
        distinct = min(first.distinct, node.size or 1)
        return first._replace(loose=True, distinct=distinct, full_rows=frozenset())
    if kind in ("join", "where"):
        return _union(spans[kind == "where" :])
    if kind == "arange":
        return _ramp(node)
    if kind in ("remainder", "fmod") and first and (modulus := node.inputs[-1].value):
        return _remainder(first, modulus)
    if kind in _ARITHMETIC and len(spans) == 2 and node.options.get("alpha", 1) == 1:
        kind = "floor_divide" if kind == "div" and node.is_integer else kind
        return _combined(kind, *spans)
    if first is None or first.infinities:
        return None
    if kind == "neg":
        return first._replace(low=-first.high, high=-first.low, full_rows=frozenset())
    if kind == "abs" and not first.partial:
        return first._replace(low=max(first.low, -first.high, 0), high=first.largest)
    if kind == "cumsum" and node.terms and first.unit and (first.low, first.high) in ((0, 1), (1, 1)):
        return Span(first.low, node.terms, 1, node.terms, loose=first.low == 0)
    return None


def _truncated(span: Span) -> Span | None:
    if span.unit or span.partial:
        return span
    low, high = math.trunc(span.low), math.trunc(span.high)
    return Span(low, high, 1, high - low + 1, loose=span.loose)


def _ramp(node: Node) -> Span | None:
    start, end, step = (other.value for other in node.inputs)
    if start is None or not step:
        return None
    steps = node.size if end is None else (end - start) / step
    if steps is None or not 0 < steps < 2**63:
        return None
    count = math.ceil(steps)
    last = start + step * (count - 1)
    return Span(min(start, last), max(start, last), min(unit_of(start), unit_of(step)), count)


def _remainder(span: Span, modulus: float) -> Span | None:
    if span.partial or not span.unit or not unit_of(modulus) or modulus < 0 or span.low < 0:
        return None
    if span.high < modulus:
        return span
    unit = min(span.unit, unit_of(modulus))
    return Span(0, modulus - unit, unit, min(span.distinct, int(modulus)), loose=True)


def _union(spans: list[Span | None]) -> Span | None:
    known = [span for span in spans if span]
    if not known:
        return None
    united = Span(
        min(entry.low for entry in known),
        max(entry.high for entry in known),
        min(entry.unit for entry in known),
        sum(entry.distinct for entry in known),
        partial=len(known) < len(spans) or any(entry.partial for entry in known),
        loose=any(entry.loose for entry in known),
        infinities=frozenset().union(*(entry.infinities for entry in known)),
    )
    return _unless_swamped(united)


def _unless_swamped(span: Span) -> Span | None:
    """Among unknown data, only a huge value can still be followed."""
    return None if span.partial and span.largest < MASKING else span


def _combined(kind: str, left: Span | None, right: Span | None) -> Span | None:
    if left is None or right is None:
        return _with_unknown(kind, left, right)
    if left.infinities or right.infinities:
        return None
    if kind in ("div", "floor_divide") and (right.partial or right.low <= 0 <= right.high):
        return None
    if kind in ("maximum", "minimum") and (left.partial or right.partial):
        return None
    function = _ARITHMETIC[kind]
    corners = [function(a, b) for a in (left.low, left.high) for b in (right.low, right.high)]
    if not all(map(math.isfinite, corners)):
        return None
    if left.single is not None and right.single is not None:
        return span_of_number(corners[0])
    units = {"mul": left.unit * right.unit, "div": 0, "floor_divide": 1}
    unit, low, high = units.get(kind, min(left.unit, right.unit)), min(corners), max(corners)
    distinct = min(left.distinct * right.distinct, int(min((high - low) / (unit or 1), 2**62)) + 1)
    loose = left.loose or right.loose or (left.single is None and right.single is None)
    return _unless_swamped(Span(low, high, unit, distinct, None, left.partial or right.partial, loose))


def _with_unknown(kind: str, left: Span | None, right: Span | None) -> Span | None:
    known = left or right
    if known is None or known.largest < MASKING:
        return None
    if kind == "mul" and known.single is not None and known.low < 0:  # As in (1 - mask) * -1e9.
        return Span(known.low, 0, partial=True)
    if kind == "add" or (kind == "sub" and left):
        return Span(known.low, known.high, partial=True, loose=known.loose)
    return Span(-known.high, -known.low, partial=True, loose=known.loose) if kind == "sub" else None
