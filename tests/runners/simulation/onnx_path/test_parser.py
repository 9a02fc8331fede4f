from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from numerics import compare, diagnose, load_policy
from numerics.model.program.nodes import INFO, OnnxOrigin, info
from numerics.model.program.state import contained
from numerics.runners.backends.onnx_export import file_job
from numerics.runners.backends.simulated import Sim
from numerics.runners.backends.tensorrt import TensorRTRtx, builder
from numerics.runners.simulation.device import Device
from tests.doubles import job_of

EXPANDED = {
    "logsumexp": (lambda x: x.logsumexp(-1), 1, 14),
    "norm": (lambda x: x.norm(dim=-1), 100, 0),
    "normalize": (lambda x: F.normalize(x, dim=-1), 100, 0),
    "cosine_similarity": (lambda x: F.cosine_similarity(x, x + x.flip(0), -1), 100, 0),
    "log_softmax": (lambda x: x.log_softmax(-1), 10, 0),
}


@pytest.mark.parametrize(("function", "scale", "shift"), EXPANDED.values(), ids=EXPANDED)
def test_an_expansion_leaves_float16_where_the_op_does_not(function, scale, shift):
    x = torch.randn(4, 32)
    wide = compare(
        function, x * scale + shift, backends=["sim:tensorrt+", "sim:pytorch-cuda"], dtype="float16"
    )
    assert [each.verdict for each in wide.results] == ["fail", "pass"]
    assert compare(function, x, backends="sim:tensorrt+", dtype="float16").verdict == "pass"


@pytest.mark.parametrize(
    ("name", "op", "cause"),
    [
        ("logsumexp", "logsumexp", "overflow"),
        ("normalize", "norm", "overflow"),
        ("log_softmax", "log_softmax", "underflow"),
    ],
)
def test_an_expansion_is_diagnosed_and_mended(name, op, cause):
    function, scale, shift = EXPANDED[name]
    x = torch.randn(4, 32) * scale + shift
    found = diagnose(lambda x: function(x) * 2, x, backend="sim:tensorrt", dtype="float16")
    assert [(op in each.op, each.cause) for each in found.culprits] == [(True, cause)]
    assert found.fix.verified


def test_a_mask_that_float16_cannot_hold_is_an_overflow():
    def attend(scores, mask):
        return (scores + (1 - mask) * -1e12).softmax(-1)

    args = torch.randn(4, 8), (torch.arange(8) < 5).float()
    found = diagnose(attend, args, backend="sim:tensorrt", dtype="float16")
    assert [(each.op, each.cause) for each in found.culprits] == [("aten.mul.Tensor", "overflow")]
    assert found.fix.verified


def test_a_lacking_op_is_inconclusive_by_name_until_it_is_left_to_pytorch(policy_file):
    def model(x, i):
        return x.index_add(0, i, x[:2]).exp()

    args = torch.randn(4, 4), torch.tensor([0, 0])
    (result,) = compare(model, args, backends="sim:tensorrt").results
    assert result.verdict == "inconclusive"
    assert f"lacks ScatterND with a reduction, for aten.index_add.default in {__file__}" in result.reason
    policy = policy_file('[[rule]]\nrole = "apply"\nop = "index_add"\neager = true')
    assert compare(model, args, backends="sim:tensorrt", policy=policy).verdict == "pass"


def test_the_nodes_of_an_onnx_file_meet_the_parser_and_not_the_exporter():
    job = job_of(lambda x: (x.cumsum(0)[-1], (x * 14).logsumexp(0)), torch.ones(4096).half())

    def outputs():
        backend = Sim("sim", Device(load_policy("tensorrt"), choices=frozenset(["float16-cumulative"])))
        with contained(0):
            return [float(each) for each in backend.compile(job).run(*job.example.tensors)]

    assert outputs() == [4096, float("inf")]
    for node in job.program.nodes[:-1]:
        node.meta[INFO] = replace(info(node), onnx=OnnxOrigin(node.name))
    assert outputs() == [2048, float("inf")]


BYTES, WIDE = torch.tensor([[1, 200]], dtype=torch.uint8), torch.rand(1, 5000)
PAIR, MANY = torch.rand(2), torch.rand(9000)
SMALL, LARGE = (PAIR * 99).to(torch.int8), (MANY * 99).to(torch.int8)
GRID = torch.rand(1, 2, 2, 2)
CALLS = {
    "a long sort": (lambda x: x.sort().values, WIDE, "TopK with K above 3840"),
    "a long sort of rows": (lambda x: x.t().msort(), WIDE, "TopK with K above 3840"),
    "a short one of as many values": (lambda x: x.view(10, 500).sort().values, WIDE, None),
    "a uint8 sum": (lambda x: x + x, BYTES, "uint8 inside a network"),
    "uint8 that is moved": (lambda x: x.t().float(), BYTES, "uint8 inside a network"),
    "uint8 at the edges": (lambda x: (x / 2).t().to(torch.uint8), BYTES, None),
    "int16": (lambda x: x * x, BYTES.short(), "int16"),
    "an integer product": (lambda x: x @ x.t(), BYTES.int(), "products of int32"),
    "argmax of everything": (lambda x: x.argmax(), WIDE, "ArgMax"),
    "softmax of a vector": (lambda x: x[0].softmax(0), WIDE, "Softmax of one dimension"),
    "nine dimensions": (lambda x: x.view(*[1] * 8, -1).transpose(0, 8).flatten(), WIDE, "tensors of more"),
    "a large window": (lambda x: F.max_pool2d(x.expand(1, 20, -1), (20, 5000)), WIDE, "windows of more"),
    "a large adaptive one": (lambda x: F.adaptive_avg_pool1d(x.repeat(1, 40), 2), WIDE, "windows of more"),
    "a large filter": (lambda x: F.conv1d(x.repeat(1, 20), x.repeat(1, 1, 20)), WIDE, "windows of more"),
    "capital letters": (lambda x: torch.einsum("Ij,Ij->Ij", x, x), WIDE, "Einsum with capital"),
    "the mean of a scalar": (lambda x: x[0, 0].mean(), WIDE, "reductions of a scalar"),
    "relu of int32": (lambda x: x.relu(), BYTES.int(), "Relu on int32"),
    "the largest of booleans": (lambda x: (x > 0.5).amax(1), WIDE, "ReduceMax"),
    "softmax of a few weights": (lambda x: x[:, :2] * PAIR.softmax(0), WIDE, None),
    "softmax of many": (lambda x: x[:, :1] * MANY.softmax(0), WIDE, "Softmax of one dimension"),
    "a few int8 weights": (lambda x: x[:, :2] * SMALL.type_as(x), WIDE, None),
    "many int8 weights": (lambda x: x[:, :1] * LARGE.t().float(), WIDE, "int8 constants"),
    "an int8 table": (lambda x: SMALL[x % 2].float(), BYTES.long(), "int8 constants"),
    "runs of equal values": (lambda x: x[0].unique_consecutive(), BYTES.long(), "Compress"),
    "a gated unit": (lambda x: F.glu(x), WIDE, None),
    "a sampling grid": (lambda x: F.grid_sample(x.view(1, 1, 50, -1), GRID, align_corners=True), WIDE, None),
    "an affine grid": (lambda x: F.affine_grid(x[:, :6].view(1, 2, 3), [1, 1, 2, 2], True), WIDE, None),
    "a cross product": (lambda x: torch.linalg.cross(x[:, :3], x[:, 3:6]), WIDE, None),
    "an LSTM": (nn.LSTM(2, 2).eval(), WIDE[:, :2], None),
    "a weight norm": (nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)).eval(), PAIR, None),
    "argmax of rows": (lambda x: x.argmax(1), WIDE, None),
}


@pytest.mark.parametrize(("function", "x", "lacked"), CALLS.values(), ids=CALLS)
def test_it_refuses_dtypes_and_sizes_that_the_builder_does(function, x, lacked):
    (result,) = compare(function, x, backends="sim:tensorrt+").results
    assert result.verdict == ("inconclusive" if lacked else "pass")
    assert not lacked or f"lacks {lacked}" in result.reason


LOOP = """n = Cast<to=7>(one) go = Cast<to=9>(one) y = Loop(n, go, x)
    <body = b (int64 i, bool c, float[2,k] v) => (bool d, float[2,m] w) {{ d = Identity(c) w = {} }}>"""
BRANCH = """s = {} c = Less(s, one) r = If(c) <then_branch = t () => (float[2,2] a) {{ a = Neg(x) }},
    else_branch = e () => (float b) {{ b = Neg(one) }}> y = Mul(x, r)"""
NODES = {
    "y = com.microsoft.FusedMatMul(x, x)": "com.microsoft::FusedMatMul",
    "y = com.microsoft.Gelu(x)": None,
    'y = ScatterND<reduction="add">(x, at, x)': "ScatterND with a reduction",
    "y = ScatterND(x, at, x)": None,
    "q = QuantizeLinear(x, one, three) y = DequantizeLinear(q, one, three)": "a zero point that is not 0",
    "i = Cast<to=5>(x) y = Cast<to=1>(i)": "int16",
    'y = Einsum<equation="Ij,jK->IK">(x, x)': "Einsum with capital letters",
    "w = Gather(table, at) d = DequantizeLinear(w, one) y = Mul(x, d)": "int8 constants",
    "d = DequantizeLinear(table, one) w = Gather(d, at) y = Mul(x, w)": None,
    "s = ReduceSum<keepdims=0>(x) m = ReduceMean(s) y = Mul(x, m)": "ReduceMean with a scalar",
    "u = Reshape(x, nine) y = Flatten<axis=8>(u)": "more than 8 dimensions",
    "u = Reshape(x, four) n = LRN<size=3>(u) y = Flatten(n)": None,
    "u = Reshape(x, four) n = LRN<size=2>(u) y = Flatten(n)": "LRN with",
    'u = Reshape(x, four) r = Resize<mode="linear">(u, , , twos) y = Flatten(r)': None,
    'u = Reshape(x, four) t = Transpose(u) r = Resize<mode="linear">(t, , , twos) y = Flatten(r)': "outer",
    LOOP.format("Concat<axis=1>(v, v)"): "Loop with a state that changes its shape",
    LOOP.format("Add(v, v)"): None,
    BRANCH.format("ReduceSum<keepdims=0>(x)"): "If with branches whose results differ in rank",
    BRANCH.format("Identity(one)"): None,
    "n = NonZero(x) y = Cast<to=1>(n)": None,  # TensorRT's table lists it, and TensorRT for RTX lacks it.
}


@pytest.mark.parametrize(("nodes", "lacked"), NODES.items())
def test_the_nodes_of_a_file_are_refused_by_their_own_types_and_attributes(nodes, lacked, tmp_path):
    onnx = pytest.importorskip("onnx")
    text = f"""<ir_version: 10, opset_import: ["": 20, "com.microsoft": 1]> g (float[2,2] x) => (float[2,n] y)
        <int64[2,1] at = {{1, 0}}, float one = {{1}}, int8 three = {{3}}, int8[2] table = {{1, 2}},
        int64[9] nine = {{1, 1, 1, 1, 1, 1, 1, 2, 2}}, int64[4] four = {{2, 2, 1, 1}},
        int64[4] twos = {{2, 2, 2, 2}}> {{ {nodes} }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    (result,) = compare(tmp_path / "m.onnx", backends="sim:tensorrt+").results
    assert lacked in result.reason if lacked else result.verdict == "pass"


@pytest.mark.parametrize(
    ("op", "layers"),
    [
        ("LogSoftmax", ["SOFTMAX HALF", "UNARY HALF"]),
        ("ReduceL1", ["UNARY HALF", "REDUCE HALF"]),
        # TensorRT for RTX guards these two, and the published parser of TensorRT does not.
        ("ReduceL2", ["ELEMENTWISE FLOAT", "REDUCE FLOAT", "UNARY FLOAT"]),
        ("ReduceLogSumExp", ["REDUCE HALF", "UNARY BOOL", "ELEMENTWISE HALF", "UNARY HALF", "REDUCE HALF"]),
    ],
)
def test_what_the_real_parser_makes_of_the_ops_that_are_spelled_out(op, layers, tmp_path):
    onnx, _ = pytest.importorskip("onnx"), pytest.importorskip("tensorrt_rtx")
    from numerics.onnx.model import OnnxModel

    text = (
        f'<ir_version: 10, opset_import: ["": 20]> g (float16[2,2] x) => (float16[m,n] y) {{ y = {op}(x) }}'
    )
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    job = file_job(OnnxModel.read(tmp_path / "m.onnx"), {"x": torch.ones(2, 2).half()})
    parsed = builder.parse(TensorRTRtx().log(), job, tmp_path)
    made = map(parsed.network.get_layer, range(parsed.network.num_layers))
    computing = [each for each in made if each.type.name in ("SOFTMAX", "UNARY", "REDUCE", "ELEMENTWISE")]
    assert [f"{each.type.name} {each.get_output(0).dtype.name}" for each in computing][
        : len(layers)
    ] == layers


def test_a_minimum_and_a_clamp_lose_a_nan():
    x = torch.tensor([float("nan"), 9])
    job = job_of(lambda x: (x.minimum(torch.ones(2)), x.clamp(2, 3), x.clamp(min=2), x.relu()), x)
    with contained(0):
        *lost, kept = Sim("sim", Device(load_policy("tensorrt"))).compile(job).run(x)
    assert [each.tolist() for each in lost] == [[1, 1], [2, 3], [2, 9]]
    assert kept[0].isnan()


@pytest.mark.parametrize("shape", ["1,1,2", "2"])
def test_a_linear_resize_makes_a_nan_of_an_infinity(shape, tmp_path):
    onnx = pytest.importorskip("onnx")
    text = f"""<ir_version: 10, opset_import: ["": 20]> g (float[{shape}] x) => (y)
        <int64[1] four = {{4}}> {{ y = Resize<mode="linear", axes=[-1]>(x, , , four) }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    x = torch.tensor([-torch.inf, 1]).reshape([int(size) for size in shape.split(",")])
    results = compare(tmp_path / "m.onnx", samples=[(x,)], backends=["cpu", "sim:tensorrt"]).results
    assert [each.verdict for each in results] == ["pass", "fail"]


def test_an_input_that_nothing_reads_still_needs_a_dtype_of_tensorrt(tmp_path):
    onnx = pytest.importorskip("onnx")
    text = (
        '<ir_version: 10, opset_import: ["": 20]> g (float[2] x, int16[2] u) => (float[2] y) { y = Neg(x) }'
    )
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    assert (
        "lacks int16, for input u" in compare(tmp_path / "m.onnx", backends="sim:tensorrt").results[0].reason
    )


def test_a_pass_of_a_recurrent_layer_holds_only_without_tf32():
    (result,) = compare(nn.GRU(2, 2).eval(), PAIR[None], backends="sim:tensorrt").results
    assert result.details["build_with"] == ["BuilderFlag.TF32 cleared (trtexec --noTF32)"]


def test_a_norm_sums_in_float16_only_when_that_choice_is_named():
    norm, x = nn.LayerNorm(256).eval(), torch.randn(4, 256).index_fill(1, torch.tensor(7), 900)
    backends = ["sim:tensorrt", "sim:tensorrt+float16-normalization"]
    assert [each.verdict for each in compare(norm, x, backends=backends, dtype="float16").results] == [
        "pass",
        "fail",
    ]
