"""A candidate that is the target's function in float64, held against that in its own dtypes."""

from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.formats.floats import name_of
from numerics._support.formats.rounding import roundoff
from numerics.diagnosis.locate.parting.blame import run_watched
from numerics.diagnosis.locate.parting.differences import DIVERGENCE, Difference
from numerics.diagnosis.locate.parting.index import is_real
from numerics.diagnosis.locate.parting.layouts import distance, plain, put_in
from numerics.diagnosis.locate.parting.values import Values, ancestors
from numerics.diagnosis.locate.parting.walk import MATCHED, Walk
from numerics.diagnosis.locate.suspects import computes
from numerics.diagnosis.records import Step
from numerics.model.program.nodes import info, op_of

_ROUNDINGS, _JUMP = 4, 6
"""A piece is suspect if it errs by more roundoffs than the first, and so many times more than its inputs."""


def is_checkpoint(walk: Walk, node: fx.Node) -> bool:
    """Whether the walk knows the true value of this op's result."""
    is_matched = node in walk.standings and walk.standings[node].status == MATCHED
    return is_matched and node in walk.own.shapes and is_real(node)


def rounding_faults(walk: Walk) -> tuple[list[Difference], dict[fx.Node, Tensor]]:
    """The pieces whose error leaps as the candidate computes them, and its outputs with those mended."""
    program, found, errors = walk.own.program, list[Difference](), dict[fx.Node, float]()
    narrowed: dict[fx.Node, fx.Node] = {}

    def watch(node: fx.Node, value: Any) -> Any:
        sources = node.all_input_nodes
        errors[node] = inherited = max((errors[source] for source in sources), default=0.0)
        if isinstance(value, Tensor) and value.is_floating_point() and node in walk.own.shapes:
            first = next((narrowed[source] for source in sources if source in narrowed), None)
            if first or (node.op == "call_function" and _overflows(value, walk.own[node])):
                narrowed[node] = first or node
        if not is_checkpoint(walk, node):
            return value
        errors[node], true = distance(value, walk.own[node]), walk.own[node]
        origin = narrowed.pop(node, None)
        if errors[node] <= max(_ROUNDINGS * roundoff(program.dtype), _JUMP * inherited) and not origin:
            return value
        if origin and _overflows(true.to(value.dtype), true):  # Only a later value can be put in.
            narrowed[node] = origin
            return value
        found.append(_difference(walk, node, origin, errors[node], inherited))
        errors[node] = 0.0
        return put_in(value, true)

    outputs = run_watched(program, walk.own.inputs, watch, wide=False)
    return found, dict(zip(program.outputs, outputs.values(), strict=True))


def _overflows(value: Tensor, true: Tensor) -> bool:
    return value.itemsize > 1 and bool((value.isinf() & true.isfinite() & (true > -1e8)).any())


def _difference(
    walk: Walk, node: fx.Node, origin: fx.Node | None, error: float, inherited: float
) -> Difference:
    other = next(iter(walk.standings[node].anchors), None) or walk.target.program.outputs[0]
    if origin:
        largest, dtype = float(plain(walk.own[origin])[0].abs().max()), name_of(info(origin).dtypes[0])
        return Difference(
            origin, "overflow", f"its result reaches {largest:.4g}, which {dtype} cannot hold", other
        )
    piece = ancestors(node, lambda earlier: is_checkpoint(walk, earlier), 8)
    blamed = next((n for n in piece if computes(n) and (n is node or not is_checkpoint(walk, n))), node)
    text = (
        f"it is the target's function, but in {name_of(info(blamed).dtypes[0])} it errs by {error:.2g} "
        f"on inputs that err by {inherited:.2g}"
    )
    return Difference(blamed, DIVERGENCE, text, other)


def sound_errors(values: Values, nodes: set[fx.Node], dtype: str) -> dict[fx.Node, float]:
    """The error at these nodes if each op rounds its result to the dtype, and nothing overflows."""
    errors = {}

    def round_off(node: fx.Node, value: Any) -> Any:
        if computes(node) and node in values.fed and isinstance(value, Tensor) and value.is_floating_point():
            rounded = value.to(getattr(torch, dtype))
            value = torch.where(rounded.isinf(), value, rounded)
        if node in nodes:
            errors[node] = distance(value, values[node])
        return value

    run_watched(values.program, values.inputs, round_off, wide=True)
    return errors


def side_by_side(walk: Walk) -> list[Step]:
    """At each value that both have: the candidate's error as it runs, and the target's at that dtype."""
    steps: list[Step] = []
    own_errors = {parting.node: parting.error for parting in walk.partings}
    shown = {
        node: walk.standings[node].anchors[-1]
        for node in walk.own.program.nodes
        if is_checkpoint(walk, node)
        and walk.standings[node].anchors
        and (computes(node) or node in own_errors)
    }
    sound = sound_errors(walk.target, set(shown.values()), walk.own.program.dtype)

    def note(node: fx.Node, value: Any) -> Any:
        if other := shown.get(node):
            sizes = plain(true := walk.own[node])[0].abs()
            extremes = float(sizes.max()), float(sizes.masked_fill(sizes == 0, torch.inf).min())
            place = node.name, op_of(node), info(node).module, name_of(value.dtype)
            errors = distance(value, true), own_errors.get(node, 0.0)
            steps.append(
                Step(*place, *errors, *extremes, counterpart=info(other).module, target_error=sound[other])
            )
        return value

    run_watched(walk.own.program, walk.own.inputs, note, wide=False)
    return steps
