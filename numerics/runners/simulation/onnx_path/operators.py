"""The ONNX ops and dtypes that TensorRT takes.

The names follow onnx-tensorrt's table of operators for 11.1. That table is loose about dtypes, so those are
what the builder of TensorRT for RTX took. `benchmarks/tensorrt_refusals.py` holds both to that builder.
"""

LARGEST_RANK = 8
LARGEST_K = 3840
"""Of a TopK, which is also what a sort is exported as."""
LARGEST_WINDOW = 99_999
"""The elements of a window or a filter of one or two dimensions."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ON_FLOATS = _names("""
    Acos Acosh Asin Asinh Atan Atanh Attention AveragePool BatchNormalization Ceil Celu Conv ConvTranspose Cos
    Cosh DeformConv Einsum Elu Erf Exp Floor GRU Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample
    GroupNormalization HardSigmoid HardSwish Hardmax ImageScaler InstanceNormalization IsInf IsNaN LRN LSTM
    LayerNormalization LeakyRelu Log LogSoftmax LpNormalization LpPool MatMul MaxPool
    MeanVarianceNormalization Mish NonMaxSuppression PRelu ParametricSoftplus RMSNormalization RNN Reciprocal
    Resize RoiAlign RotaryEmbedding Round STFT ScaledTanh Selu Sigmoid Sin Sinh Softmax Softplus Softsign Sqrt
    Swish Tan Tanh ThresholdedRelu Upsample
""")
ON_NUMBERS = _names("""
    Abs Add ArgMax ArgMin BlackmanWindow Clip CumSum Div Gelu Greater GreaterOrEqual HammingWindow
    HannWindow Less LessOrEqual Max Mean Min Mod Mul Neg Pow Range ReduceL1 ReduceL2 ReduceLogSum
    ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Shrink Sign Sub
    Sum TopK
""")
ON_BOOLEANS_TOO = _names("""
    And Concat ConstantOfShape DepthToSpace Dropout Expand EyeLike Gather GatherElements GatherND If Loop
    NonZero Not OneHot Or Pad RandomNormal RandomNormalLike RandomUniform RandomUniformLike Reshape
    ReverseSequence Scan Scatter ScatterElements ScatterND Slice SpaceToDepth Split Squeeze TensorScatter Tile
    Transpose Trilu Unsqueeze Where Xor
""")
ON_UINT8_TOO = _names("Cast CastLike Constant Equal Flatten Identity Shape Size")
QUANTISERS = _names("QuantizeLinear DequantizeLinear")
SUPPORTED = ON_FLOATS | ON_NUMBERS | ON_BOOLEANS_TOO | ON_UINT8_TOO | QUANTISERS

NOT_ON_INT8 = _names("Clip CumSum Mod Pow ReduceMean")
ON_INT8_CONSTANTS = QUANTISERS | _names("CastLike Pad Shape Size")
ALSO_MICROSOFTS = QUANTISERS | _names("Gelu GridSample Trilu")
"""The parser ignores a node's domain, and these mean the same in `com.microsoft`."""

FLOATS = _names("FLOAT FLOAT16 BFLOAT16 DOUBLE")
QUANTISED = _names("FLOAT8E4M3FN FLOAT4E2M1 INT4")
"""Only a quantiser computes on them."""
DTYPES = FLOATS | QUANTISED | _names("INT8 INT32 INT64 UINT8 BOOL")

FIXED_INPUTS = {
    **{op: (1,) for op in SUPPORTED if op.startswith("Reduce")},
    **dict.fromkeys(("OneHot", "Squeeze", "Unsqueeze", "Upsample"), (1,)),
    **dict.fromkeys(("Dropout", "Resize"), (2,)),
    "STFT": (1, 2),
}
"""The inputs whose values must be known when the engine is built."""
