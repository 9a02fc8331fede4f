import torch

from numerics import compare
from numerics.runners.backends.openvino import _widest
from tests.doubles import job_of, require


def test_openvino_never_runs_float16_in_bfloat16():
    require("openvino")
    (result,) = compare(
        torch.mm, (torch.randn(64, 64), torch.randn(64, 64)), backends="openvino", dtype="float16"
    ).results
    assert result.verdict == "pass"
    assert result.ran_dtype in ("float16", "float32")


def test_the_float32_part_of_a_mixed_graph_is_not_narrowed():
    """On a processor with bfloat16, a hint of that would round 1000 + x to a multiple of 4."""
    require("openvino")

    def centred(x):
        shifted = x.float() + 1000
        return (shifted - shifted.mean(-1, keepdim=True)).to(x.dtype)

    (result,) = compare(centred, torch.randn(8, 64), backends="openvino", dtype="bfloat16").results
    assert (result.verdict, result.ran_dtype) == ("pass", "float32")


def test_a_last_cast_or_a_norms_statistics_do_not_make_a_graph_mixed():
    job = job_of(
        lambda x: torch.native_layer_norm(x, [4], None, None, 1e-5)[0].float(), torch.ones(4).bfloat16()
    )
    assert _widest(job.program) == "bfloat16"
