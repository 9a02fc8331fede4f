from collections.abc import Iterator
from typing import Any

from numerics._support.formats.floats import FLOATS, HALVES, is_wider
from numerics.linting.registry import rule
from numerics.linting.scope import Hit, Scope
from numerics.linting.view import MOVES_VALUES, Node
from numerics.policy.rules import Decision

_CHAIN = 16
_LONG = 256
_ORDERING = ("amax", "amin", "max", "min", "none")


@rule("narrow-accumulation")
def narrow_accumulation(scope: Scope) -> Iterator[Hit]:
    """An accumulator narrower than the policy's `accumulate`, in the graph or on the device.

    A graph states an accumulator in a linalg reduction, a loop that adds, a chain of 16 or more adds, a
    `dtype=` narrower than the data, or ONNX's `stash_type`. For other ops the `model` rules of the
    backend's policy decide, and what the device may choose to do counts. With no backend, a model is
    held against `pytorch-cpu`, and a half-precision reduction of more than 256 terms in an ONNX or MLIR
    file is a warning, since the runtime will decide.

    **Why:** a float16 total stops growing at 2,048 times its terms, and a bfloat16 total at 256 times.

    **Instead:** cast to float32 before the op and back after it. `lint --fix` does so.

    **Allow it** where the sum is short, with `accumulate` in a rule for that op or module.
    """
    for node in scope.nodes:
        if (
            node.aten
            and node.kind not in MOVES_VALUES
            and (dtype := node.dtype) in FLOATS
            and _sums(scope, node)
        ):
            assert dtype is not None
            if hit := _stated(scope, node, dtype) or _left_open(scope, node, dtype):
                yield hit
    yield from _chains(scope)


def _sums(scope: Scope, node: Node) -> bool:
    if node.terms is not None and node.terms <= 2:
        return False
    if node.kind in ("index_put", "put"):
        return bool(node.options.get("accumulate", True))
    return node.options.get("reduce") not in _ORDERING and scope.class_of(node) != "pointwise"


def _falls_short(accumulator: str, required: Decision[str | None]) -> bool:
    return required.value in FLOATS and is_wider(str(required.value), accumulator)


def _hit(node: Node, what: str, required: Decision[str | None], **details: bool) -> Hit:
    terms = f" over {node.terms:,} terms" if node.terms else ""
    message = f"{what}{terms}; {required.origin} asks for {required.value}."
    return Hit(node, message, f"Cast to {required.value} before the op, and back after it.", **details)  # type: ignore[arg-type]


def _stated(scope: Scope, node: Node, dtype: str) -> Hit | None:
    data = next((other.dtype for other in node.inputs if other.dtype in FLOATS), None) or dtype
    accumulator = node.accumulator
    if node.options.get("dtype") and is_wider(data, dtype) and scope.class_of(node) in ("reduction", "scan"):
        accumulator = dtype
    if accumulator in FLOATS and _falls_short(
        accumulator, required := scope.required("accumulate", node, data)
    ):
        return _hit(node, f"the graph accumulates in {accumulator}", required)
    return None


def _left_open(scope: Scope, node: Node, dtype: str) -> Hit | None:
    required = scope.required("accumulate", node, dtype)
    if node.accumulator or not _falls_short("bfloat16", required):
        return None
    used = scope.modelled("accumulate", node, dtype)
    if used.origin and not scope.modelled("narrow_to", node, dtype).value:
        accumulator = dtype if used.value == "input" else used.value
        if _falls_short(accumulator, required):
            what = f"by {used.origin}, the device may accumulate in {accumulator}"
            return _hit(node, what, required, by_device=True)
    is_open = scope.graph.reader in ("onnx", "mlir") and not (scope.destination.backend or used.origin)
    is_long = scope.class_of(node) in ("reduction", "scan") and (node.terms is None or node.terms > _LONG)
    if is_open and is_long and dtype in HALVES and _falls_short(dtype, required):
        return _hit(node, f"the graph lets the runtime accumulate in {dtype}", required, mild=True)
    return None


def _chains(scope: Scope) -> Iterator[Hit]:
    """A residual stream is no such chain, since other ops read each of its steps."""
    lengths: dict[Any, int] = {}
    for node in scope.of_kind("add"):
        if (
            node.dtype in HALVES
            and not node.accumulator
            and all(other.value is None for other in node.inputs)
        ):
            steps = [
                other for other in (_only_read(scope, other) for other in node.inputs) if other in lengths
            ]
            lengths[node] = 1 + max((lengths.pop(step) for step in dict.fromkeys(steps)), default=1)
    for node, length in lengths.items():
        if length >= _CHAIN:
            total = Node(node.name, node.op, "sum", [], node.dtype, place=node.place, aten="aten.sum.default")
            required = scope.required("accumulate", total, str(node.dtype))
            if _falls_short(str(node.dtype), required):
                yield _hit(
                    node, f"a chain of adds keeps the total of {length:,} terms in {node.dtype}", required
                )


def _only_read(scope: Scope, node: Node) -> Node | None:
    """The node behind any views, if nothing else reads it."""
    while len(scope.users[node]) == 1:
        if node.kind != "view":
            return node
        node = node.inputs[0]
    return None
