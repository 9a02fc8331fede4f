"""Rare ops with no form in torch, which `onnx.reference` computes inside one traceable op."""

import json
from typing import Any

import numpy as np
import onnx
import torch
from onnx.reference import ReferenceEvaluator
from torch import Tensor

from numerics.onnx.ops.refusals import Unsupported
from numerics.onnx.ops.registry import NodeCall, op


@torch.library.custom_op("numerics::onnx_reference", mutates_args=(), tags=(torch.Tag.dynamic_output_shape,))
def onnx_reference(inputs: list[Tensor], call: str) -> Tensor:
    """`call` is JSON: the op, the opset, the names of the inputs and the attributes."""
    kind, opset, names, attributes = json.loads(call)
    node = onnx.helper.make_node(kind, names, ["result"], **attributes)
    arrays = (
        (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True) for tensor in inputs
    )
    feeds = dict(zip(filter(None, names), arrays, strict=True))
    result = ReferenceEvaluator(node, opsets={"": opset}).run(None, feeds)[0]
    return torch.from_numpy(np.array(result)).to(inputs[0].device)


@op("NonMaxSuppression", "TfIdfVectorizer", "MelWeightMatrix", "DequantizePacked")
def _by_reference(*inputs: Tensor | None, at: NodeCall, **attributes: Any) -> Tensor:
    if onnx.TensorProto.BFLOAT16 in (attributes.get("output_dtype"), attributes.get("output_datatype")):
        raise Unsupported("a result in bfloat16")
    names = ["" if tensor is None else f"input_{index}" for index, tensor in enumerate(inputs)]
    call = json.dumps([at.node.op_type, at.opset, names, attributes])
    return onnx_reference([tensor for tensor in inputs if tensor is not None], call)
