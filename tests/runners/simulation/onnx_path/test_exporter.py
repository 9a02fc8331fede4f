"""What the simulation says of torch's ONNX exporter, against the exporter itself."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from numerics import compare, simulate
from numerics.model.program.state import contained
from numerics.runners.backends.onnx_export import export_onnx
from numerics.runners.backends.registry import find_backend
from numerics.runners.simulation.onnx_path.gaps import lacked_ops
from tests.doubles import job_of, require

EVERY_CHOICE = "sim:tensorrt+float16-reduce+float16-cumulative+float16-normalization"


def with_statistics(norm):
    for each in (norm.weight, norm.bias, norm.running_mean):
        each.data.normal_()
    norm.running_var.uniform_(0.5, 3)
    return norm.eval()


def run(backend, job):
    with contained(0):
        return find_backend(backend).compile(job).run(*job.example.tensors)


def exported(job, folder):
    require("onnxruntime")
    import onnx

    with contained(0):
        return onnx.load(export_onnx(job, folder))


def attention(x, **options):
    rows = x.reshape(1, 2, 4, 8)
    return F.scaled_dot_product_attention(rows, rows, rows.flip(2), **options)


# Each gives, in the exported file, something far from what PyTorch gives.
FORMULAS = {
    "log1p": lambda x: (x * 1e-4).log1p(),
    "expm1": lambda x: (x * 1e-4).expm1(),
    "erfc": lambda x: (x + 2.6).erfc(),
    "logaddexp": lambda x: torch.logaddexp(x + 12, x),
    "logaddexp2": lambda x: torch.logaddexp2(x + 17, x),
    "logsigmoid": lambda x: F.logsigmoid(x - 30),
    "logcumsumexp": lambda x: (x.sort()[0] * 100).logcumsumexp(-1),
    "a divisor that float16 cannot hold": lambda x: x * 1000 / 70000,
    "softmax before its cast": lambda x: (x * 100).softmax(-1, dtype=torch.float32).log(),
    "a fully masked row": lambda x: attention(x, attn_mask=torch.arange(4)[:, None].expand(4, 4) > 0),
    "scores that overflow": lambda x: attention(x * 1000),
}
SOUND = {
    "scores that only the early scale saves": lambda x: attention(x * 150, scale=1e-5),
    "causal": lambda x: attention(x, is_causal=True),
    "cumsum": lambda x: (x + 1).repeat(1, 512).cumsum(-1),
    "sum": lambda x: torch.cat([x * 0 + 60000, x * 0 - 60000, x], -1).repeat(1, 64).sum(-1) + x[:, 0],
    "prod": lambda x: (
        torch.cat([x[:, :1] * 0 + each for each in (1e3, 1e-3, 1e3, 1e-3)], -1).prod(-1) + x[0, 0]
    ),
    "mse_loss": lambda x: F.mse_loss(x, x.flip(0)),
    "rms_norm": lambda x: F.rms_norm(x * 1000, [16]),
}


def is_alike(first, second):
    scale = float(second.float().nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(first.float(), second.float(), 0.02, 0.005 * scale, equal_nan=True)


def test_formulas_and_casts_give_what_the_exported_file_gives(tmp_path):
    cases, x = FORMULAS | SOUND, torch.rand(4, 16).half()
    job = job_of(lambda x: [each(x) for each in cases.values()], x)
    model = exported(job, tmp_path)
    from onnx.reference import ReferenceEvaluator
    from onnx.reference.op_run import OpRun

    class CumSum(OpRun):  # The evaluator's own refuses the axis that the exporter gives logcumsumexp.
        def _run(self, x, axis, exclusive=0, reverse=0):
            return (np.cumsum(x, axis.item()),)

    evaluator = ReferenceEvaluator(model, new_ops=[CumSum])
    with np.errstate(all="ignore"):  # It stores each node's result in that node's dtype, as an engine does.
        theirs = map(torch.tensor, evaluator.run(None, {"input0": x.numpy()}))
    for name, ours, real in zip(cases, run(EVERY_CHOICE, job), theirs, strict=True):
        assert is_alike(ours, real), name
        assert is_alike(cases[name](x), real) == (name in SOUND), name


class Folded(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.Conv2d(4, 6, 1, bias=False), nn.ConvTranspose2d(4, 6, 1, groups=2), nn.Linear(4, 6)
        norms = nn.BatchNorm2d(6), nn.BatchNorm2d(6), nn.BatchNorm1d(6)
        self.pairs = nn.ModuleList(map(nn.Sequential, layers, map(with_statistics, norms)))

    def forward(self, x):
        picture = x[..., None, None]
        steps = torch.linspace(-3, 7, 3000, dtype=x.dtype)
        return self.pairs[0](picture), self.pairs[1](picture), self.pairs[2](x), steps * x[0, 0]


def test_constants_are_the_exporters_to_the_bit(tmp_path):
    """One-hot inputs leave a layer with one rounding to make, that of adding its bias."""
    x = torch.eye(4).half()
    job = job_of(Folded().half(), x)
    model = exported(job, tmp_path)
    from onnx.numpy_helper import to_array

    held = {each.name: torch.tensor(to_array(each)) for each in model.graph.initializer}
    nodes = {node.op_type: [held[name] for name in node.input if name in held] for node in model.graph.node}
    assert "BatchNormalization" not in nodes
    picture = x[..., None, None]
    theirs = (
        F.conv2d(picture, *nodes["Conv"]),
        F.conv_transpose2d(picture, *nodes["ConvTranspose"], groups=2),
        F.linear(x, *nodes["Gemm"]),
        nodes["Mul"][0],
    )
    for ours, real, eager in zip(run("sim:tensorrt+", job), theirs, run("cpu", job), strict=True):
        assert torch.equal(ours, real)
        assert not torch.equal(eager, real)


def test_a_folded_norm_spares_the_convolution_its_overflow():
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)).eval()
    model[0].weight.data.uniform_(50, 100)
    model[1].running_var.fill_(40000)
    x = torch.rand(2, 8, 4, 4) * 100 + 100
    results = compare(model, x, backends=["sim:tensorrt", "sim:pytorch-cuda"], dtype="float16").results
    assert [each.outputs[0].adequate for each in results] == [True, False]
    assert "the ONNX exporter changes batch_norm" in [each["rule"] for each in results[0].details["evidence"]]


LACKED = {
    "ScatterND with a reduction": lambda x, i: x.index_add(0, i, x[:3]),
    "SoftmaxCrossEntropyLoss": lambda x, i: F.cross_entropy(x[:3], i),
    "NegativeLogLikelihoodLoss": lambda x, i: F.nll_loss(x[:3], i),
    "DFT": lambda x, i: torch.fft.rfft(x).real,
    "Col2Im": lambda x, i: F.fold(x[None], (3, 3), 2),
    "BitwiseAnd": lambda x, i: i & (i + 1),
    "BitwiseNot": lambda x, i: ~i,
    "BitShift": lambda x, i: i << 1,
    "MaxPool with indices": lambda x, i: F.max_pool2d(x[None], 2, return_indices=True)[1],
    "MaxPool with a dilation": lambda x, i: F.max_pool2d(x[None], 2, dilation=2),
    "Resize with antialias": lambda x, i: F.interpolate(x[None, None], 2, mode="bilinear", antialias=True),
    "sequences": lambda x, i: F.embedding_bag(i, x, i[:2]),
    "Det": lambda x, i: torch.linalg.det(x),
}
TAKEN = [
    lambda x, i: x.index_put((i,), x[0]),
    lambda x, i: x.scatter_add(0, i[None], x),
    lambda x, i: ~((i > 0) & (i < 2)),
    lambda x, i: x * (torch.arange(4) & 1),
    lambda x, i: F.max_pool2d(x[None], 2),
    lambda x, i: x.split(3),
]
ARGS = torch.arange(16.0).reshape(4, 4), torch.tensor([0, 1, 2])


def lacked_in(graph):
    for node in graph.node:
        given = {each.name: each for each in node.attribute}
        yield "sequences" if "Sequence" in node.op_type else node.op_type
        if node.op_type == "ScatterND" and "reduction" in given and given["reduction"].s != b"none":
            yield "ScatterND with a reduction"
        if node.op_type == "MaxPool" and len(node.output) > 1:
            yield "MaxPool with indices"
        if node.op_type == "MaxPool" and max(given["dilations"].ints) > 1:
            yield "MaxPool with a dilation"
        if node.op_type == "Resize" and given["antialias"].i:
            yield "Resize with antialias"


@pytest.mark.parametrize(("functions", "names"), [(LACKED.values(), set(LACKED)), (TAKEN, set())])
def test_an_op_is_called_lacking_just_where_the_export_holds_it(functions, names, tmp_path):
    job = job_of(lambda x, i: [each(x, i) for each in functions], *ARGS)
    assert set(lacked_ops(job.program)) == names
    assert set(lacked_in(exported(job, tmp_path).graph)) & set(LACKED) == names


UNTRANSLATED = {
    "cummax": lambda x: x.cummax(-1).values,
    "median": lambda x: x + torch.arange(4.0).median(),
    "special_i1": torch.special.i1,
    "adaptive_max_pool2d": lambda x: F.adaptive_max_pool2d(x[None], 3),
    "adaptive_avg_pool3d": lambda x: F.adaptive_avg_pool3d(x[None, None], (1, 2, 2)),
}


@pytest.mark.parametrize("name", UNTRANSLATED)
def test_an_op_that_cannot_be_exported_is_no_pass(name, tmp_path):
    (result,) = compare(UNTRANSLATED[name], ARGS[0], backends="sim:tensorrt").results
    assert result.verdict == "inconclusive"
    assert f"exporter cannot translate aten.{name}" in result.reason
    with pytest.raises(torch.onnx.OnnxExporterError):
        exported(job_of(UNTRANSLATED[name], ARGS[0]), tmp_path)


def test_the_squares_of_a_loss_are_stored_as_the_export_stores_them():
    x = torch.zeros(64).index_fill(0, torch.tensor(3), 300)
    assert compare(F.mse_loss, (x, -x / 9), backends="sim:tensorrt+", dtype="float16").verdict == "fail"


def test_simulate_puts_the_exporter_before_any_code():
    with simulate("tensorrt", choices=["float16-cumulative"]) as simulation:
        assert torch.ones(4096, dtype=torch.float16).cumsum(0)[-1] == 4096
        assert torch.full((4,), 14.0).half().logsumexp(0).isinf()
    assert "the ONNX exporter changes cumsum" in [each["rule"] for each in simulation.evidence]


def test_unfused_attention_may_round_its_biased_scores_but_not_a_masked_row():
    def result(bias):
        args = (*torch.randn(3, 1, 2, 16, 16), bias.half().float())
        return compare(
            F.scaled_dot_product_attention, args, backends="sim:tensorrt+", dtype="float16"
        ).results[0]

    assert result(torch.randn(16, 16) + 50).verdict == "pass"
    masked = result(torch.zeros(16, 16).index_fill(0, torch.arange(3), -1e4)).outputs[0]
    assert (masked.conformant, masked.adequate) == (False, False)
