"""Error that enters between ops, where a backend hands values from one segment to the next."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.formats.floats import FLOATS, is_wider, name_of
from numerics._support.formats.rounding import roundoff
from numerics.diagnosis.locate.suspects import Suspect
from numerics.model.program.nodes import info, op_of, source_of
from numerics.model.program.observations import Observation
from numerics.reference.exact_op import ExactOp
from numerics.reference.judge.measure import measure
from numerics.reference.judge.ops import check_op

CAUSE = "segment_boundary"


def _narrower(tensor: Any) -> Iterator[torch.dtype]:
    """The dtypes that a floating tensor may be narrowed to, coarsest first."""
    if isinstance(tensor, Tensor) and name_of(tensor.dtype) in FLOATS and tensor.dtype.itemsize > 2:
        for name in ("bfloat16", "float16", "float32"):
            if is_wider(name_of(tensor.dtype), name):
                yield getattr(torch, name)


def _through(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype).to(tensor.dtype)


def held_in(tensor: Any) -> torch.dtype | None:
    """The coarsest narrower dtype that holds every value of the tensor."""
    for dtype in _narrower(tensor):
        parts = tensor.flatten()[:64], tensor  # Most tensors are ruled out by their first few values.
        if all(bool(((_through(part, dtype) == part) | part.isnan()).all()) for part in parts):
            return dtype
    return None


def narrowing(seen: Observation, exact_op: ExactOp, actual: Tensor, exact: Tensor) -> Suspect | None:
    """A wrong op whose arithmetic is right, on inputs or with a result that were narrowed on the way."""
    inputs = {node: value for node, value in seen.inputs().items() if any(_narrower(value))}
    leaves = held_in(actual)
    error = measure(actual, exact).relative_l2

    def explains(changed: ExactOp, dtype: torch.dtype | None) -> bool:
        wanted = next(
            result for result, old in zip(changed.results, exact_op.results, strict=True) if old is exact
        )
        if dtype is not None:
            return measure(actual, _through(wanted, dtype)).relative_l2 <= roundoff(dtype) / 8
        if not measure(actual, wanted).relative_l2 < error / 8:
            return False
        found = check_op(seen, changed, fused=False)
        return not isinstance(found, str) and not found.over

    def suspect(text: str) -> Suspect:
        return Suspect(
            seen.node, CAUSE, f"{text}, which costs a relative L2 of {error:.2g}", error, wrong=True
        )

    if leaves and explains(exact_op, leaves):
        return suspect(f"the op is right, but its result is handed on in {name_of(leaves)}")
    # Both factors of a product in 10 bits is TF32, which is the kernel's own doing.
    together = exact_op.tolerance.op_class not in ("matmul", "convolution", "attention") and len(inputs) > 1
    for dtype in dict.fromkeys(kind for value in inputs.values() for kind in _narrower(value)):
        for sources in [*([node] for node in inputs), *([list(inputs)] if together else [])]:
            changed = exact_op
            for node in sources:
                changed = changed.with_input(inputs[node], _through(inputs[node], dtype))
            if explains(changed, dtype if leaves == dtype else None):
                makers = ", ".join(info(node).label or op_of(source_of(node)) for node in sources)
                return suspect(f"the op is right, but its input from {makers} arrives in {name_of(dtype)}")
    # Exposing its inputs may have made them cross a boundary too, so that they are not those that it read.
    computed = [value for node, value in inputs.items() if node.op == "call_function"]
    if leaves and computed and all(map(held_in, computed)):
        return suspect(f"its result is handed on in {name_of(leaves)}")
    return None


def at_edges(suspects: Sequence[Suspect], narrowed: set[fx.Node]) -> list[Suspect]:
    """A backend that narrows what leaves a segment also narrows every value that is exposed.

    Of a run of such values, only the last ones leave the segment in the real graph.
    """
    found = {
        suspect.node: suspect for suspect in suspects if suspect.cause == CAUSE and suspect.node in narrowed
    }
    inner: dict[fx.Node, list[fx.Node]] = {}
    for node in found:
        if edge := _edge_after(node, found, narrowed):
            inner.setdefault(edge, []).append(node)
    hidden = {node for nodes in inner.values() for node in nodes}
    return [
        replace(suspect, others=(*suspect.others, *inner.get(suspect.node, ())))
        if suspect.cause == CAUSE
        else suspect
        for suspect in suspects
        if suspect.node not in hidden or suspect.cause != CAUSE
    ]


def _edge_after(start: fx.Node, found: Mapping[fx.Node, Suspect], narrowed: set[fx.Node]) -> fx.Node | None:
    """The last suspect of the run that `start` lies inside. None if `start` is at an edge itself."""
    last, node = None, start
    while node.users and all(source_of(user) in narrowed for user in node.users):
        node = max(node.users)
        last = node if node in found else last
    return last


def declared_narrowings(details: Mapping[str, Any]) -> list[str]:
    """What a backend itself says that it narrows at the boundaries of its segments."""
    changes = Counter(
        (value["dtype"], value["carried_as"])
        for value in details.get("boundaries", ())
        if value["carried_as"] != value["dtype"]
    )
    return [
        f"the backend narrows {dtype} to {narrow} at segment boundaries, in {count} of its tensors."
        for (dtype, narrow), count in changes.items()
    ]
