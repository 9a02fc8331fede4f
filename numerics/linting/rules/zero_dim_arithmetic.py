from collections.abc import Iterator

from numerics.linting.registry import rule
from numerics.linting.scope import Hit, Scope
from numerics.linting.view import KEEPS_VALUES, Node

_ARITHMETIC = frozenset(
    {"add", "sub", "mul", "div", "floor_divide", "remainder", "fmod", "neg", "pow", "maximum", "minimum"}
)
_ROUNDING = frozenset({"floor", "ceil", "trunc"})


@rule("zero-dim-arithmetic")
def zero_dim_arithmetic(scope: Scope) -> Iterator[Hit]:
    """Integer shape arithmetic that is done on 0-D tensors and read back as an int.

    The read is `item`, or `aten::Int.Tensor` in TorchScript, and the chain starts from sizes, constants or
    ints. A chain that starts from data, such as `mask.sum() * 2`, is left alone. It is a warning unless
    the backend is TensorRT. Where sizes are fixed, torch.export itself resolves a chain that starts from
    `torch.tensor(size)`, and leaves no read to report. Lint an export with dynamic shapes to see those.

    **Why:** TensorRT cannot turn a tensor into an int, so the graph is split at each read.

    **Instead:** do the arithmetic on Python ints. `lint --fix` resolves the chain.

    **Allow it** where the model never goes through TensorRT.
    """
    if not (reads := scope.of_kind("item")):
        return
    computed: dict[Node, bool] = {}  # The numbers that come from shapes, and whether tensor ops made each.
    for node in scope.nodes:
        if node.scalar or _is_start(node):
            computed[node] = False
        elif node.shape in (None, ()) and node.inputs and all(other in computed for other in node.inputs):
            if node.kind in _ARITHMETIC:
                computed[node] = True
            elif node.kind in KEEPS_VALUES | _ROUNDING and (node.kind != "full" or node.shape == ()):
                computed[node] = computed[node.inputs[0]]
    for node in reads:
        if node.inputs and computed.get(node.inputs[0]) and (node.is_integer or node.inputs[0].is_integer):
            op = scope.root(node.inputs[0]).op
            message = f"{op} computes a size on 0-D tensors, which is read back as an int."
            yield Hit(
                node, message, "Do the arithmetic on Python ints.", mild=not scope.destination.is_tensorrt
            )


def _is_start(node: Node) -> bool:
    if node.kind == "select":
        return node.shape == () and node.inputs[0].kind == "size"
    return node.shape == () and (node.kind == "constant" or (node.kind == "input" and node.is_integer))
