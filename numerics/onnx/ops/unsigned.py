"""torch stores unsigned integers of 16 bits and more, but has few kernels for them. So ops get int64."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from numerics.onnx.ops.refusals import Unsupported
from numerics.onnx.ops.registry import NodeCall, single
from numerics.onnx.ops.schemas import schema_of

_WIDE = (torch.uint16, torch.uint32, torch.uint64)
_AS_THEY_ARE = frozenset(
    "BitCast Cast CastLike DequantizeLinear Identity If Loop Optional OptionalGetElement QuantizeLinear Scan "  # noqa: SIM905
    "SequenceConstruct SequenceInsert SequenceMap SplitToSequence EyeLike".split()
)
_BLIND_TO_SIGN = frozenset(
    "Add Sub Mul Equal BitwiseAnd BitwiseOr BitwiseXor BitwiseNot Where Reshape Concat Gather Slice "  # noqa: SIM905
    "Transpose Squeeze Unsqueeze Expand Shape".split()
)


def with_signed(
    compute: Callable[..., tuple[Any, ...]], inputs: Sequence[Any], at: NodeCall
) -> tuple[Any, ...]:
    wide = {
        index: value
        for index, value in enumerate(inputs)
        if isinstance(value, Tensor) and value.dtype in _WIDE
    }
    if not wide or at.node.op_type in _AS_THEY_ARE:
        return compute(*inputs)
    if not (schema := schema_of(at.node.domain, at.node.op_type, at.opset)):
        raise Unsupported("unsigned integers of more than 8 bits")
    signed = [value.long() if index in wide else value for index, value in enumerate(inputs)]
    for index, tensor in wide.items():
        if (
            tensor.dtype == torch.uint64
            and at.node.op_type not in _BLIND_TO_SIGN
            and single((signed[index] < 0).any())
        ):
            raise Unsupported("a uint64 of 2**63 or more")
    dtypes = {_kind(schema.inputs, index): value.dtype for index, value in wide.items()}
    return tuple(
        value.to(dtypes[kind]) if (kind := _kind(schema.outputs, index)) in dtypes else value
        for index, value in enumerate(compute(*signed))
    )


def _kind(parameters: Sequence[Any], index: int) -> str:
    return parameters[min(index, len(parameters) - 1)].type_str
