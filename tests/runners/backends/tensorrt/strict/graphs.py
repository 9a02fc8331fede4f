"""What the stand-in engine makes of an ONNX graph."""

import math

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

TYPES = {
    TensorProto.FLOAT: "FLOAT",
    TensorProto.FLOAT16: "HALF",
    TensorProto.BFLOAT16: "BF16",
    TensorProto.INT8: "INT8",
    TensorProto.INT32: "INT32",
    TensorProto.INT64: "INT64",
    TensorProto.UINT8: "UINT8",
    TensorProto.BOOL: "BOOL",
}
_READS_SIZES = {"ConstantOfShape": (0,), "Expand": (1,), "Range": (0, 1, 2), "Reshape": (1,), "Tile": (1,)}


def narrowed(model):
    """The parser has no float64."""
    graph = model.graph
    held = [attribute.t for node in graph.node for attribute in node.attribute if attribute.HasField("t")]
    for tensor in (*graph.initializer, *held):
        if tensor.data_type == TensorProto.DOUBLE:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype("f"), tensor.name))
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == TensorProto.DOUBLE:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for attribute in (each for node in graph.node if node.op_type == "Cast" for each in node.attribute):
        if attribute.name == "to" and attribute.i == TensorProto.DOUBLE:
            attribute.i = TensorProto.FLOAT
    return model


def shape_of(value):
    return tuple(
        dim.dim_value if dim.HasField("dim_value") else -1 for dim in value.type.tensor_type.shape.dim
    )


def dtype_of(value):
    return helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)


def shape_inputs(graph):
    """The inputs whose values decide a shape."""
    sizes = set()
    for node in reversed(graph.node):
        sizes |= {node.input[index] for index in _READS_SIZES.get(node.op_type, ())}
        if sizes & set(node.output) and node.op_type not in ("Shape", "Size"):
            sizes |= set(node.input)
    return {value.name for value in graph.input} & sizes


def size_outputs(graph):
    """The outputs that follow from the inputs' shapes alone, which shape inference writes on the host."""
    constants, sizes = {each.name for each in graph.initializer}, set()
    for node in graph.node:
        if node.op_type == "Constant":
            constants |= set(node.output)
        elif node.op_type == "Shape" or (sizes & set(node.input) and set(node.input) <= sizes | constants):
            sizes |= set(node.output)
    integers = (each for each in graph.output if each.type.tensor_type.elem_type == TensorProto.INT64)
    return {each.name for each in integers if each.name in sizes and shape_of(each) == ()}


def data_dependent(graph):
    names = set()
    for node in graph.node:
        if node.op_type in ("NonZero", "Compress") or names & set(node.input):
            names |= set(node.output)
    return {value.name for value in graph.output if value.name in names and -1 in shape_of(value)}


def evaluate(model, feed):
    with np.errstate(all="ignore"):
        results = ReferenceEvaluator(model).run(None, feed)
    outputs = zip(model.graph.output, results, strict=True)
    return {value.name: np.asarray(result).astype(dtype_of(value)) for value, result in outputs}


def places(shape, form):
    """Where each element lies in memory and how many that holds, by the subscripts in NvInferRuntime.h."""
    if form is None:
        return np.arange(math.prod(shape)), math.prod(shape)
    (n, c, h, w), (batch, channels, height, width) = np.indices(shape), shape
    step = int(form[3:] or 1)
    blocks = (channels + step - 1) // step
    if form.startswith("HWC"):
        found = np.ravel_multi_index((n, h, w, c), (batch, height, width, blocks * step))
    else:
        found = np.ravel_multi_index((n, c // step, h, w, c % step), (batch, blocks, height, width, step))
    return found, batch * blocks * step * height * width
