"""What ONNX's own definition of an op says."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from numerics.onnx.ops.dtypes import ONNX_DTYPES


@functools.cache
def schema_of(domain: str, op_type: str, opset: int) -> OpSchema | None:
    domain = domain.removesuffix("ai.onnx")
    return onnx.defs.get_schema(op_type, opset, domain) if onnx.defs.has(op_type, opset, domain) else None


def expansion(
    node: ir.Node, opset: int, inputs: Sequence[Any], attributes: Mapping[str, ir.Attr]
) -> ir.Function | None:
    """The function that defines the op for these inputs, if ONNX has one."""
    if not (schema := schema_of(node.domain, node.op_type, opset)):
        return None
    if versions := [
        version for version in schema.context_dependent_function_opset_versions if version <= opset
    ]:
        names = ["" if item is None else f"input_{index}" for index, item in enumerate(inputs)]
        outputs = [f"output_{index}" if output.name else "" for index, output in enumerate(node.outputs)]
        call = onnx.helper.make_node(node.op_type, names, outputs, domain=node.domain)
        for name, attribute in attributes.items():
            call.attribute.append(ir.serde.serialize_attribute(attribute))
            call.attribute[-1].name = name
        types = [
            onnx.TypeProto()
            if item is None
            else onnx.helper.make_tensor_type_proto(ONNX_DTYPES[item.dtype], item.shape)
            for item in inputs
        ]
        body = schema.get_context_dependent_function_with_opset_version(
            max(versions), call.SerializeToString(), [item.SerializeToString() for item in types]
        )
    elif versions := [version for version in schema.function_opset_versions if version <= opset]:
        body = schema.get_function_with_opset_version(max(versions))
    if not versions or not body:
        return None
    proto = onnx.FunctionProto.FromString(body)
    del proto.output[len(node.outputs) :]  # It lists optional outputs that it then does not compute.
    function = ir.serde.deserialize_function(proto)
    for name, value in schema.attributes.items():
        if value.default_value.type:
            function.attributes[name] = ir.serde.deserialize_attribute(value.default_value)
    return function
