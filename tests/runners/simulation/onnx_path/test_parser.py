from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from numerics import compare, diagnose, load_policy
from numerics.model.program.nodes import INFO, OnnxOrigin, info
from numerics.model.program.state import contained
from numerics.runners.backends.simulated import Sim
from numerics.runners.simulation.device import Device
from numerics.runners.simulation.onnx_path.gaps import lacked_ops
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


@pytest.mark.parametrize(
    ("function", "op_type", "lacked"),
    [
        (lambda i: i & 15, "BitwiseAnd", ["BitwiseAnd"]),
        (lambda i: i & 15, "DequantizeLinear", []),
        (lambda i: i.scatter_reduce(0, i, i, "amax"), "ScatterND", ["ScatterND with a reduction"]),
        (lambda i: i.scatter_reduce(0, i, i, "amax"), "ScatterElements", []),
        (lambda i: i.index_put((i,), i, accumulate=True), "ScatterND", ["ScatterND with a reduction"]),
        (lambda i: i.index_put((i,), i), "ScatterND", []),
    ],
)
def test_a_node_of_an_onnx_file_is_lacking_by_its_own_type(function, op_type, lacked):
    program = job_of(function, torch.arange(4)).program
    for node in program.ops():
        node.meta[INFO] = replace(info(node), onnx=OnnxOrigin("node", op_type))
    assert list(lacked_ops(program)) == lacked


def test_a_norm_sums_in_float16_only_when_that_choice_is_named():
    norm, x = nn.LayerNorm(256).eval(), torch.randn(4, 256).index_fill(1, torch.tensor(7), 900)
    backends = ["sim:tensorrt", "sim:tensorrt+float16-normalization"]
    assert [each.verdict for each in compare(norm, x, backends=backends, dtype="float16").results] == [
        "pass",
        "fail",
    ]
