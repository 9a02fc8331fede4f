"""The adapter and the estimate against the real Torch-TensorRT, which runs in a worker with no GPU."""

import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from numerics import compare, load_policy
from numerics.comparison.coverage.ranking import run_coverage
from numerics.comparison.coverage.segments import count_segments
from numerics.comparison.request import Request
from numerics.model.program.sample import Sample
from numerics.model.runs import Run
from numerics.model.target import Target
from numerics.runners.backends.torch_tensorrt.op_table import estimate
from numerics.runners.runner import Runner
from tests import nvidia_packages
from tests.doubles import ROOT, job_of, run_job
from tests.runners.backends.torch_tensorrt.on_cpu import Listing, OnCpu, Reporting


@pytest.fixture(autouse=True, scope="module")
def _packages():
    if torch.__version__.split(".")[:2] != nvidia_packages.TORCH_TENSORRT.split(".")[:2]:
        pytest.skip(f"Torch-TensorRT {nvidia_packages.TORCH_TENSORRT} needs the torch of the same number")
    try:
        nvidia_packages.torch_tensorrt_folders()
    except nvidia_packages.UnavailableError as error:
        pytest.skip(str(error))


def run_on(backend, job):
    run = run_job(Runner(backend, load_policy("default"), 0, 600), job)
    assert isinstance(run, Run), run
    return run


def unet():
    model = pytest.importorskip("diffusers").UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        mid_block_type=None,
        up_block_types=("UpBlock2D", "UpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
        norm_num_groups=4,
    )
    for block in (*model.down_blocks, *model.up_blocks):  # So that there are segments to count.
        block.resnets[0].conv1.register_forward_hook(lambda module, args, y: y.cummax(-1).values)
    return Target.checked(model.eval(), (torch.randn(1, 4, 8, 8), torch.tensor(5), torch.randn(1, 3, 8)))


def text_encoder():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.CLIPTextConfig(vocab_size=50, bos_token_id=0, eos_token_id=49, **sizes)
    ids = torch.randint(50, (2, 7))
    return Target.checked(transformers.CLIPTextModel(config).eval(), (ids, torch.ones_like(ids)))


def awkward():
    """Both sides of the converters' conditions."""

    def model(x, ids):
        pools = F.max_pool2d(x, 2), F.max_pool2d(x, 2, ceil_mode=True), F.avg_pool2d(x, 2, ceil_mode=True)
        turned = torch.view_as_real(torch.view_as_complex(x + 1) * torch.view_as_complex(x + 2))
        peak, where = x.sin().max(-1)
        bits = (ids > 1) & (ids < 3), (ids & 3) + 1, ids.to(torch.uint8), ids.half()
        return *pools, turned, peak.lgamma().cos(), where, x.min(-1).values, *bits, x[x > 0].log1p().sum()

    return Target.checked(model, (torch.randn(1, 3, 5, 2), torch.arange(5)))


@pytest.mark.parametrize("make", [unet, text_encoder, awkward])
def test_the_estimate_matches_the_real_dry_run(make):
    target = make()
    job = job_of(target.model, *target.sample.args)
    real, steps = run_on(Reporting(), job).details, estimate(job).steps
    refused = [step.op for step in steps if step.refusal]
    assert {op: refused.count(op) for op in refused} == real["unsupported"]
    assert count_segments(steps) == real["segments"] > 0


def test_the_shipped_table_is_the_real_registrys():
    listed = run_on(Listing(), job_of(torch.exp, torch.ones(1))).details
    assert listed == json.loads((ROOT / "numerics/runners/backends/torch_tensorrt/ops.json").read_text())


def test_coverage_uses_the_real_partitioner_where_it_can():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.MaxPool1d(3, ceil_mode=True)), nn.GELU())
    found = run_coverage(
        Target.checked(lambda x: model(x).lgamma().sin(), (torch.rand(2, 4),)), Request.of(OnCpu()), ""
    )
    assert (found.basis, found.segments) == ("measured", 3)
    assert {gap.op: (gap.reason, gap.modules) for gap in found.ranking} == {
        "aten.lgamma.default": ("no converter", {"": 1}),
        "aten.max_pool2d.default": ("its converter refuses this call", {"model.1.0": 1}),
    }


def test_the_adapter_runs_through_the_real_package():
    layer = nn.Linear(4, 4)
    model, x = (lambda x: (layer(layer(x).cummax(0).values), x.double() * 1)), torch.randn(4, 3).t()
    (result,) = compare(model, x, backends=OnCpu()).results
    assert (result.verdict, result.reason, result.details["segments"]) == ("pass", None, 2)
    assert result.details["fallback"] == {"aten.cummax.default": 1, "aten._to_copy.default": 1}
    narrowed = [each["node"] for each in result.details["boundaries"] if each["dtype"] != each["carried_as"]]
    assert narrowed == ["to", "mul"]


@pytest.mark.parametrize("model", [torch.lgamma, lambda x: torch.ones(3).exp()])
def test_what_the_real_package_leaves_uncompiled_is_no_pass(model):
    (result,) = compare(model, torch.rand(3), backends=OnCpu()).results
    assert result.verdict == "inconclusive"
    assert "no TensorRT engine" in result.reason


def test_one_compile_serves_a_range_of_shapes():
    feeds = [(torch.randn(rows, 4),) for rows in (6, 1, 3)]
    job = job_of(lambda x: x.sin().sum(-1), *feeds[0], serves=feeds[1:])
    with Runner(OnCpu(), load_policy("default"), 0, 600).open(
        job.program, job.example, job.serves
    ) as session:
        outputs = [session.run(Sample(feed)).outputs for feed in feeds]
    for (x,), (output,) in zip(feeds, outputs, strict=True):
        torch.testing.assert_close(output, x.sin().sum(-1))
