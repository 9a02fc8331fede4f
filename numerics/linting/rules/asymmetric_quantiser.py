import re
from collections.abc import Iterator

from numerics.linting.registry import rule
from numerics.linting.scope import Hit, Scope, each_op_once
from numerics.linting.spans import span_of_number
from numerics.linting.view import Node

_QUANTISER = re.compile(r"\.((Q|Deq)uantizeLinear$|(fake_|de)?quantize_per_(tensor|channel))")


@rule("asymmetric-quantiser")
def asymmetric_quantiser(scope: Scope) -> Iterator[Hit]:
    """A quantiser for TensorRT whose zero point is not 0, or whose scale is not positive.

    The rule reads ONNX's Q and DQ nodes, and torch's fake quantisers. Each op is reported once for a graph.

    **Why:** every scheme that TensorRT has is symmetric, so it refuses the model. ONNX Runtime's and torch's
    quantisers give activations a zero point unless told otherwise.

    **Instead:** quantise symmetrically to int8. In ONNX Runtime, that is the extra option
    `ActivationSymmetric`. In torch, it is `qscheme=torch.per_tensor_symmetric` with `dtype=torch.qint8`.

    **Allow it** where the node runs outside the engine.
    """
    if scope.destination.is_tensorrt:
        faults = ((node, _fault(scope, node)) for node in scope.nodes if _QUANTISER.search(node.op))
        remedy = "Quantise symmetrically to int8."
        yield from each_op_once(Hit(node, text, remedy, by_device=True) for node, text in faults if text)


def _fault(scope: Scope, node: Node) -> str | None:
    numbers = (span_of_number(node.options[key]) for key in ("scale", "zero_point") if key in node.options)
    scale, zero = [*(scope.root(other).span for other in node.inputs[1:3]), *numbers, None, None][:2]
    if zero and zero.largest:
        return f"the zero point is {zero.extreme:g}, and TensorRT takes only 0."
    if scale and scale.low <= 0:
        return f"the scale is {scale.low:g}, and TensorRT takes only positive ones."
    return None
