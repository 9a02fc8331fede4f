"""The standard ops against ONNX's own node tests, and ONNX Runtime's ops against ONNX Runtime."""

import numpy as np
import pytest
import torch

onnx = pytest.importorskip("onnx")
ort = pytest.importorskip("onnxruntime")

import onnx_ir as ir  # noqa: E402

from numerics.onnx.ops.evaluate import Evaluator, UnknownOp  # noqa: E402

from .node_cases import directly, numeric_cases, outcome  # noqa: E402


def test_all_of_onnxs_node_tests_agree_or_are_refused():
    # torch's narrow kernels lose a small loss and overflow a long sum, and only the truth keeps them.
    ways = dict.fromkeys(("small_loss", "log_sum_exp_float16"), "truth")
    found = {
        case.name: outcome(case, next((way for part, way in ways.items() if part in case.name), "direct"))
        for case in numeric_cases()
    }
    assert {name: detail for name, (kind, detail) in found.items() if kind in ("wrong", "crashes")} == {}
    refused = {detail.split()[0] for kind, detail in found.values() if kind == "refused"}
    assert refused <= {
        f"ai.onnx::{op}" for op in ("AveragePool", "Cast", "CastLike", "ImageDecoder", "MaxUnpool", "Scan")
    }
    assert sum(kind == "agrees" for kind, _ in found.values()) > 0.96 * len(found)


def parsed(text, opset=20):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1, "my" : 1]>'
    return onnx.parser.parse_model(header + text)


def one_node(kind, inputs, outputs=1, **attributes):
    """A model of one of ONNX Runtime's ops, and its feeds."""
    names = ["" if each is None else f"in{index}" for index, each in enumerate(inputs)]
    feeds = {name: each for name, each in zip(names, inputs, strict=True) if name}
    results = [f"out{index}" for index in range(outputs)]
    model = parsed("g () => () {}")
    model.graph.node.append(onnx.helper.make_node(kind, names, results, domain="com.microsoft", **attributes))
    for name, each in feeds.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(each.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, each.shape))
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, results))
    return model, feeds


RANDOM = np.random.default_rng(0)


def f(*shape):
    return RANDOM.standard_normal(shape, "f4")


def u(*shape, top=256):
    return RANDOM.integers(0, top, shape).astype("u1")


def s(*shape):
    """Too small to saturate an int16 pair."""
    return RANDOM.integers(-63, 64, shape).astype("i1")


def ints(values):
    return np.array(values, "i4")


def step(size):
    return np.array(size, "f4")


MASK, ZERO, NONE = ints([[1, 1, 1, 0, 0], [1] * 5]), np.array(120, "u1"), np.array(0, "i1")
X, V = f(2, 5, 16), f(16)
PROMPT = [f(2, 4, 32), *f(2, 2, 4, 16), None, None, ints([3, 3]), ints(4)]
CONTRIB = {
    "Attention": one_node("Attention", [X, f(16, 48) / 4, f(48), MASK], num_heads=2),
    "Attention causal": one_node("Attention", [X, f(16, 48) / 4, f(48)], num_heads=2, unidirectional=1),
    "Attention lengths": one_node("Attention", [X, f(16, 48) / 4, f(48), ints([3, 5])], num_heads=2),
    "MultiHeadAttention": one_node("MultiHeadAttention", [X, -X, X * X, f(48), MASK], num_heads=2),
    "GroupQueryAttention": one_node(
        "GroupQueryAttention",
        [f(1, 1, 32), *f(2, 1, 1, 16), *f(2, 1, 1, 3, 16), ints([3]), ints(4), *f(2, 8, 8)],
        outputs=3, num_heads=2, kv_num_heads=1, do_rotary=1,
    ),
    "GroupQueryAttention of a padded prompt": one_node(
        "GroupQueryAttention", [*PROMPT, *f(2, 8, 8), np.array([[2, 1, 0, 1], [0, 1, 2, 3]])],
        outputs=3, num_heads=2, kv_num_heads=1, do_rotary=1,
    ),
    "GroupQueryAttention of a later token": one_node(
        "GroupQueryAttention",
        [f(2, 1, 32), *f(2, 2, 1, 16), *f(2, 2, 1, 3, 16), ints([3, 3]), ints(4), *f(2, 8, 8),
         np.array([[1], [5]])],
        outputs=3, num_heads=2, kv_num_heads=1, do_rotary=1,
    ),
    "GroupQueryAttention with its defaults": one_node(
        "GroupQueryAttention", PROMPT, outputs=3, num_heads=2, kv_num_heads=1, causal=1, qk_output=0,
        k_quant_type="NONE", v_quant_type="NONE", sliding_window_cache=0, kv_cache_bit_width=0,
        qk_norm_epsilon=1e-6, q_norm_epsilon=1e-5, k_norm_epsilon=1e-5,
    ),
    "GroupQueryAttention both ways": one_node(
        "GroupQueryAttention", PROMPT, outputs=3, num_heads=2, kv_num_heads=1, causal=0
    ),
    "RotaryEmbedding": one_node("RotaryEmbedding", [X, np.array([2]), f(8, 4), f(8, 4)]),
    "SkipLayerNormalization": one_node("SkipLayerNormalization", [X, X * X, V, f(16), f(16)]),
    "SkipSimplifiedLayerNormalization": one_node("SkipSimplifiedLayerNormalization", [X, X * X, V]),
    "EmbedLayerNormalization": one_node(
        "EmbedLayerNormalization", [MASK * 3, MASK, f(4, 16), f(5, 16), f(2, 16), V, f(16), MASK], outputs=2
    ),
    "BiasGelu": one_node("BiasGelu", [X, V]),
    "FastGelu": one_node("FastGelu", [X, V]),
    "QuickGelu": one_node("QuickGelu", [X]),
    "FusedMatMul": one_node("FusedMatMul", [X, f(2, 3, 16)], alpha=0.5, transB=1),
    "FusedGemm": one_node("FusedGemm", [X[0], f(16, 3), f(3)], activation="Relu"),
    "MatMulNBits": one_node("MatMulNBits", [f(3, 32), u(4, 2, 8), f(8)], K=32, N=4, bits=4, block_size=16),
    "MatMulNBits with zeros": one_node(
        "MatMulNBits", [f(3, 48), u(4, 3, 8), f(12), u(8)], K=48, N=4, bits=4, block_size=16
    ),
    **{
        f"MatMulBnb4 {kind}": one_node(
            "MatMulBnb4", [f(3, 24), u(48), f(6)], K=24, N=4, block_size=16, quant_type=kind
        )
        for kind in (0, 1)
    },
    "DynamicQuantizeLSTM": one_node(
        "DynamicQuantizeLSTM",
        [f(3, 1, 6), s(1, 6, 16), s(1, 4, 16), f(1, 32), np.int32([3]), f(1, 1, 4), f(1, 1, 4), f(1, 12),
         *[np.float32([0.01]), np.int8([0])] * 2],
        hidden_size=4,
    ),
    "DynamicQuantizeMatMul": one_node("DynamicQuantizeMatMul", [X, s(16, 4), step(0.01), NONE, f(4)]),
    "MatMulIntegerToFloat": one_node("MatMulIntegerToFloat", [u(3, 16), s(16, 4), step(0.02), f(4), ZERO]),
    "QGemm": one_node("QGemm", [u(3, 16), step(0.02), ZERO, s(4, 16), step(0.01), NONE], transB=1),
    "QLinearAdd": one_node(
        "QLinearAdd", [u(9), step(0.0213), ZERO, u(9), step(0.0317), ZERO, step(0.0471), ZERO]
    ),
    "QAttention": one_node(
        "QAttention", [u(2, 5, 16), s(16, 48), f(48), step(0.01), step(0.01), MASK, ZERO, NONE], num_heads=2
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CONTRIB)
def test_onnx_runtimes_own_ops_agree_with_it(name):
    model, feeds = CONTRIB[name]
    theirs = ort.InferenceSession(model.SerializeToString()).run(None, feeds)
    ours = directly(model, {key: torch.from_numpy(each) for key, each in feeds.items()})
    torch.testing.assert_close(ours, list(map(torch.from_numpy, theirs)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"k_quant_type": "PER_TENSOR"}, "k_quant_type"),
        ({"sliding_window_cache": 1}, "sliding_window_cache"),
        ({"qk_output": 1, "outputs": 4}, "output 3"),
    ],
)
def test_what_group_query_attention_cannot_compute_is_refused(options, named):
    model, feeds = one_node("GroupQueryAttention", PROMPT, num_heads=2, kv_num_heads=1, **options)
    with pytest.raises(UnknownOp, match=named):
        directly(model, {key: torch.from_numpy(value) for key, value in feeds.items()})


BACKWARDS = """(float[4] x) => (float[N] y) <int64[1] s = {2}, int64[1] e = {%d}, int64[1] a = {0},
    int64[1] t = {-1}> { y = Slice(x, s, e, a, t) }"""
NON_ZERO = "(float x) => (int64[M, N] y) { y = NonZero(x) }"


@pytest.mark.parametrize(
    ("graph", "x"),
    [
        *[(BACKWARDS % end, f(4)) for end in (2**63 - 1, 2**31 - 1, 2**31, -(2**63))],
        ("(int64[2] x) => (int64[2] y) <float[2] p = {1, 20}> { y = Pow(x, p) }", np.array([2**30 + 1, 3])),
        (
            "(float[4] x) => (uint8[4] y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear(x) }",
            np.float32([np.nan, -7, 1, 3]),
        ),
        (NON_ZERO, step(0)),
        (NON_ZERO, step(3)),
    ],
    ids=["int64-end", "int32-end", "other-end", "least-end", "pow", "nan-range", "zero", "non-zero"],
)
def test_corners_agree_with_onnx_runtime(graph, x):
    model = parsed(f"g {graph}")
    theirs = ort.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    ours = directly(model, {"x": torch.from_numpy(x)})
    torch.testing.assert_close(ours, list(map(torch.from_numpy, theirs)))


def test_log_cum_sum_exp_runs_along_the_first_axis_by_default():
    x, text = torch.randn(2, 3), "g (float[2,3] x) => (float[2,3] y) { y = LogCumSumExp (x) }"
    torch.testing.assert_close(directly(parsed(text, 29), {"x": x}), [x.exp().cumsum(0).log()])


def test_softmax_flattens_before_opset_13():
    x, text = torch.randn(2, 3, 4), "g (float[2,3,4] x) => (float[2,3,4] y) { y = Softmax <axis = 1> (x) }"
    torch.testing.assert_close(directly(parsed(text, 13), {"x": x}), [x.softmax(1)])
    torch.testing.assert_close(directly(parsed(text, 9), {"x": x}), [x.flatten(1).softmax(1).view_as(x)])


def test_a_function_gets_its_callers_attributes_and_its_own_defaults():
    text = """g (float[3] x) => (float[3] y) { h = my.Leak (x)  y = my.Leak <slope = 0.25> (h) }
        <domain: "my", opset_import: ["" : 20]>
        Leak <slope: float = 0.5> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }"""
    assert directly(parsed(text), {"x": torch.tensor([-8.0, 0, 1])})[0].tolist() == [-1, 0, 1]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("y = my.Mystery (x)", "my::Mystery"),
        ("y = Softmax <warmth = 2.0> (x)", "Softmax cannot be computed with the attribute warmth"),
        ("y = Cast <to = 22> (x)", "floats outside the range of int4"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(body, named):
    with pytest.raises(UnknownOp, match=named):
        directly(parsed(f"g (float[1] x) => (float[1] y) {{ {body} }}"), {"x": torch.tensor([99.0])})


def test_a_node_that_reaches_no_output_is_not_run():
    text = "g (float[1] x) => (float[1] y) { z = my.Mystery (x)  y = Neg (x) }"
    assert directly(parsed(text), {"x": torch.ones(1)})[0].tolist() == [-1]


IDS = torch.tensor([[101, 1996, 4937, 2938, 2006, 1996, 13523, 1012, 102]])
TEXT = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS), "token_type_ids": torch.zeros_like(IDS)}
SPEECH = {"input": IDS % 50, "input_lengths": torch.tensor([9]), "scales": torch.tensor([0.0, 1, 0])}


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("repository", "file", "feeds", "limit"),
    [
        ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", TEXT, 1e-5),
        ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", TEXT, 0.05),  # A flip moves what follows.
        ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", SPEECH, 1e-3),
    ],
)
def test_published_files_compute(repository, file, feeds, limit):
    path = pytest.importorskip("huggingface_hub").hf_hub_download(repository, file)
    (ours,) = Evaluator(ir.load(path)).run(feeds).values()
    (theirs,) = ort.InferenceSession(path).run(None, {name: each.numpy() for name, each in feeds.items()})
    assert np.linalg.norm(ours.numpy() - theirs) < limit * np.linalg.norm(theirs)
