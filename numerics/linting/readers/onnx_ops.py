"""The ATen op that each ONNX op stands for."""

_SAME = """Abs Add Ceil Cos Div Erf Exp Floor Gelu Log Mul Neg Pow Reciprocal Relu Sigmoid Sin Softmax Sqrt
    Sub Tanh Where"""
ATEN = {name: name.lower() for name in _SAME.split()} | {
    **dict.fromkeys(("Cast", "CastLike"), "_to_copy"),
    **dict.fromkeys(("Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten"), "view"),
    **dict.fromkeys(("Expand", "Tile", "DepthToSpace", "SpaceToDepth", "Dropout"), "view"),
    **dict.fromkeys(("Slice", "Gather", "GatherElements", "GatherND", "Split", "Compress"), "slice"),
    **dict.fromkeys(("SequenceAt", "SplitToSequence", "Trilu"), "slice"),
    **dict.fromkeys(("Concat", "Pad", "SequenceConstruct", "ConcatFromSequence", "Scatter"), "cat"),
    **dict.fromkeys(("Conv", "ConvTranspose", "DeformConv"), "convolution"),
    **dict.fromkeys(("ReduceL1", "ReduceL2"), "linalg_vector_norm"),
    **dict.fromkeys(("ReduceSum", "ReduceSumSquare"), "sum"),
    **dict.fromkeys(("ReduceLogSum", "ReduceLogSumExp"), "logsumexp"),
    **dict.fromkeys(("Shape", "Size"), "size"),
    "ArgMax": "argmax",
    "ArgMin": "argmin",
    "Attention": "scaled_dot_product_attention",
    "AveragePool": "avg_pool2d",
    "BatchNormalization": "batch_norm",
    "Clip": "clamp",
    "ConstantOfShape": "full",
    "CumSum": "cumsum",
    "Einsum": "einsum",
    "Equal": "eq",
    "Gemm": "addmm",
    "GlobalAveragePool": "adaptive_avg_pool2d",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
    "GroupNormalization": "group_norm",
    "GRU": "gru",
    "InstanceNormalization": "instance_norm",
    "LayerNormalization": "layer_norm",
    "Less": "lt",
    "LessOrEqual": "le",
    "LogSoftmax": "log_softmax",
    "LSTM": "lstm",
    "MatMul": "matmul",
    "Max": "maximum",
    "Min": "minimum",
    "Mod": "remainder",
    "Not": "logical_not",
    "Range": "arange",
    "ReduceMax": "amax",
    "ReduceMean": "mean",
    "ReduceMin": "amin",
    "ReduceProd": "prod",
    "RMSNormalization": "rms_norm",
    "ScatterElements": "scatter_reduce",
    "ScatterND": "index_put",
    "Sum": "add",
    "TopK": "topk",
}

FIRST_ONLY = frozenset({"view", "slice", "_to_copy", "cumsum", "topk", "Resize", "Upsample"})
"""Ops whose other inputs are shapes, axes or indices. So are those of each `Reduce` op."""

_BOOLEAN = "And Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Not Or Xor"
RESULT_DTYPES = dict.fromkeys(_BOOLEAN.split(), "bool")
RESULT_DTYPES |= dict.fromkeys(("ArgMax", "ArgMin", "NonZero", "Shape", "Size"), "int64")
"""For the ops whose result does not have the dtype of their data."""
