"""Values that fit their dtype on this sample, and may not on the next."""

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence

from torch import fx

from numerics._support.errors import OpError
from numerics._support.formats.floats import FORMATS
from numerics.comparison.reference import Reference
from numerics.diagnosis.locate.hazards import first_float
from numerics.diagnosis.locate.scan import Scan
from numerics.diagnosis.locate.suspects import computes, consumers, origins
from numerics.diagnosis.records import NearLimit
from numerics.diagnosis.search.plans import FixRule
from numerics.diagnosis.search.structures import Structures
from numerics.model.program.interpreter import Interpreter
from numerics.model.program.nodes import info, op_of, origin_of
from numerics.model.program.program import Program, fed_by_inputs
from numerics.model.program.state import default_dtype
from numerics.policy.ops import PRODUCTS, op_class

_NEAR = 0.5
"""The share of a dtype's largest number from which a value is too close to it."""


Peaks = Mapping[tuple[FixRule | str, str], Sequence[float]]
"""The largest magnitude of each op's result, on each of some samples."""


def peaks_of(subjects: Iterable[Reference]) -> Peaks:
    """From a plain run of the uncast model, which is exact enough for this."""
    found: dict[tuple[FixRule | str, str], list[float]] = {}
    for reference in subjects:
        program = reference.source.original
        with contextlib.suppress(OpError), default_dtype(program.default_dtype):
            for node, values in Interpreter().steps(program, reference.sample.tensors):
                if computes(node) and (value := first_float(values[node])) is not None and value.numel():
                    found.setdefault(_place(node), []).append(float(value.detach().float().abs().max()))
    return found


def _place(node: fx.Node) -> tuple[FixRule | str, str]:
    return origin_of(node).name or FixRule.of(node, ""), op_of(node)


def near_the_limit(program: Program, scan: Scan, elsewhere: Peaks) -> dict[fx.Node, NearLimit]:
    return _reaching(program, scan, _NEAR, 1, elsewhere)


def in_overflowing_streams(program: Program, scan: Scan, structures: Structures) -> list[fx.Node]:
    """The ops through which values past the limit go from one repeated block into the next.

    Which block such a value starts in depends on the input: Flan-T5's starts in the third or the seventh.
    """
    left, found = set(_reaching(program, scan, 1, math.inf, {})), []
    while left:
        stream, pending = [], [min(left)]
        while pending:
            if (node := pending.pop()) in left:
                left.remove(node)
                stream.append(node)
                pending += (*consumers(node), *origins(node), *node.users, *node.all_input_nodes)
        rules_for = {FixRule.of(node, "") for node in stream if computes(node)}
        found += (
            stream if any(len({e.module for e in unit}) > 1 for unit in structures.units(rules_for)) else []
        )
    return found


def _reaching(
    program: Program, scan: Scan, low: float, high: float, elsewhere: Peaks
) -> dict[fx.Node, NearLimit]:
    """The ops whose largest value lies between these shares of their dtype's.

    Masks and bounds are put at the limit on purpose, and what no input reaches cannot grow.
    """
    nodes, found = {node.name: node for node in fed_by_inputs(program)}, {}
    for step in (other for other in scan.steps if other.node in nodes and other.dtype in FORMATS):
        node, limit = nodes[step.node], FORMATS[step.dtype].max
        peaks = step.largest, *elsewhere.get(_place(node), ())
        largest = max((peak for peak in peaks if peak <= high * limit), default=0)
        if largest >= low * limit and step.largest <= high * limit and step.smallest != step.largest:
            at = info(node)
            found[node] = NearLimit(step.op, at.module, at.file, at.line, largest, limit)
    masked: set[fx.Node] = set()
    for node in reversed(found):
        weighs = any(n in masked or op_class(op_of(n)) in ("softmax", "attention") for n in consumers(node))
        if weighs and op_class(op_of(node)) not in PRODUCTS:
            masked.add(node)
    return {node: other for node, other in found.items() if node not in masked}
