"""What went into each output of a program."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn

from numerics._support.formats.floats import FLOATS, FORMATS
from numerics.model.capture.trace import READ
from numerics.model.program.nodes import float_dtypes, info, is_op, op_of, site_of
from numerics.model.program.program import Program
from numerics.model.sizing import sizes_by_data
from numerics.policy.lookup import Policy
from numerics.policy.ops import EXACT_CLASSES, families, family
from numerics.reference.decisions import selects
from numerics.reference.truth import COPYING, REORDERING

_KEEPS_INDICES = (None, "movement", "cast", "pointwise", "integer")
"""After these classes an index still names something. After a comparison or a sum it is an amount."""


_EXPONENTIAL = families("softmax _softmax _safe_softmax exp")
_NONNEGATIVE = families("sigmoid relu abs sqrt")


@dataclass(frozen=True)
class Lineage:
    """What went into one output of the program that runs."""

    dtype: torch.dtype
    gate: str
    """The narrowest dtype that it was computed in."""
    exact: bool
    """Whether no op on its way does arithmetic."""
    indices: bool = False
    """Whether it is made of indices that were picked by score, whose order as numbers means nothing."""
    chained: bool = False
    """Whether one pick on its way depends on another, as each token of a generated text does."""
    unchecked: bool = False
    """Whether it comes from code that the graph does not show, so that its truth is that code's result."""
    may_truncate: bool = False
    """Whether the policy gives the op that rounded it a tolerance of its own."""
    sized_by_data: bool = False
    """Whether its shape may depend on the values of the inputs."""
    is_amount: bool = False
    """Whether it is an integer that measures something, as a pixel or a count does."""
    is_nonnegative: bool = False
    is_exponential: bool = False
    """Whether its last op is a softmax or an exponential, whose small results are exact too."""


def lineages(
    program: Program, policy: Policy, backend: str | None, unlifted: Collection[str]
) -> dict[str, Lineage]:
    """`unlifted` are the ops that the truth could not run in float64."""

    def kind(node: fx.Node) -> str | None:
        return policy.class_of(op_of(node)) if is_op(node) else None

    def computes(node: fx.Node) -> bool:
        return is_op(node) and kind(node) not in EXACT_CLASSES and bool(float_dtypes(node))

    def is_lenient(node: fx.Node) -> bool:
        return is_op(node) and policy.tolerance_at(site_of(node, backend)).may_truncate

    gates: dict[fx.Node, str] = {}
    stored = program.stored_dtype or program.dtype
    for node in program.nodes[:-1]:
        own = float_dtypes(node) if computes(node) else []
        gates[node] = _narrowest([stored, *own, *(gates[source] for source in node.all_input_nodes)])
    inexact, picked = _downstream(program, computes), _downstream(program, selects)
    chained = _downstream(program, lambda n: selects(n) and not picked.isdisjoint(n.all_input_nodes))
    indices = _downstream(program, selects, lambda n: not float_dtypes(n) and kind(n) in _KEEPS_INDICES)
    lenient = _downstream(program, is_lenient, lambda node: not computes(node))
    unchecked = _unchecked(program, unlifted)
    sized = (
        set(program.nodes)
        if any(READ in node.meta for node in program.nodes)
        else _downstream(program, sizes_by_data)
    )

    def ending_in(names: Collection[str]) -> set[fx.Node]:
        return _downstream(
            program, lambda node: family(op_of(node)) in names and node in inexact, _only_reorders
        )

    def gives_amounts(node: fx.Node) -> bool:
        is_integer = not float_dtypes(node) and info(node).dtypes != (torch.bool,)
        sources = node.all_input_nodes[:1]
        counts = (
            kind(node) in ("reduction", "scan") and not any(map(float_dtypes, sources)) and node in inexact
        )
        return is_integer and (counts or (kind(node) == "cast" and any(map(float_dtypes, sources))))

    levels = _downstream(program, gives_amounts, lambda node: kind(node) in _KEEPS_INDICES) - indices
    nonnegative, exponential = ending_in((*_EXPONENTIAL, *_NONNEGATIVE)), ending_in(_EXPONENTIAL)
    return {
        name: Lineage(
            info(node).dtypes[0] or torch.float64,
            _narrowest([gates[node], *float_dtypes(node)]),
            exact=node not in inexact,
            indices=node in indices,
            chained=node in chained,
            unchecked=node in unchecked,
            may_truncate=node in lenient,
            sized_by_data=node in sized,
            is_amount=node in levels and not float_dtypes(node) and info(node).dtypes != (torch.bool,),
            is_nonnegative=node in nonnegative
            and bool(float_dtypes(node))
            and not any(d and d.is_complex for d in info(node).dtypes),
            is_exponential=node in exponential,
        )
        for name, node in zip(program.output_names, program.outputs, strict=True)
    }


def _only_reorders(node: fx.Node) -> bool:
    return len(node.all_input_nodes) == 1 and family(op_of(node)) in REORDERING | COPYING


def _narrowest(names: list[str]) -> str:
    name = min(names, key=lambda text: FORMATS[text].precision)
    return name if name in FLOATS else "bfloat16"


def _downstream(
    program: Program, starts: Callable[[fx.Node], bool], passes: Callable[[fx.Node], bool] = lambda _: True
) -> set[fx.Node]:
    """The nodes that `starts` holds for, and those that they reach through nodes that `passes` holds for."""
    found: set[fx.Node] = set()
    for node in program.nodes[:-1]:
        if starts(node) or (not found.isdisjoint(node.all_input_nodes) and passes(node)):
            found.add(node)
    return found


def _unchecked(program: Program, unlifted: Collection[str]) -> set[fx.Node]:
    """The nodes that follow from an opaque result, with no layer of the model's own after it.

    An opaque result is that of a custom op with no float64 form, or a constant that turned up in a traced
    run after Python took floating data out of a tensor.
    """

    def weight(node: fx.Node) -> object:
        return program.weights[str(node.target)] if node.op == "get_attr" else None

    def is_constant(node: fx.Node) -> bool:
        return type(weight(node)) is Tensor and "lifted_tensor" in str(node.target)

    reads = [node for node in program.nodes if READ in node.meta and not node.meta[READ].shape_only]
    taken = [node for node in reads if float_dtypes(node) and node.meta[READ].value.numel() > 1]

    def is_opaque(node: fx.Node) -> bool:
        if is_op(node):
            return op_of(node) in unlifted and not op_of(node).startswith("aten.")
        value = weight(node)
        is_data = isinstance(value, Tensor) and value.is_floating_point() and value.numel() > 1
        return is_data and is_constant(node) and bool(taken) and taken[0] < node

    fed = _downstream(program, lambda node: node.op == "placeholder")
    parameters = _downstream(program, lambda node: isinstance(weight(node), nn.Parameter))
    parameters -= fed | _downstream(program, is_opaque)
    opaque = _downstream(program, is_opaque, lambda node: parameters.isdisjoint(node.all_input_nodes))
    # A constant of any kind is suspect where nothing else goes into an output, and inputs went elsewhere.
    known = fed | _downstream(program, lambda node: node.op == "get_attr" and not is_constant(node))
    ignores_inputs = bool(program.placeholders) and known.isdisjoint(program.outputs)
    replayed = _downstream(
        program, lambda n: is_constant(n) and (ignores_inputs or (bool(reads) and reads[0] < n))
    )
    return opaque | (replayed - known)
