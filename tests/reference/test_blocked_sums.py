"""TensorRT's float16 sums are allowed in its products, by whatever route its numbers come."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import numerics
from numerics._support.products import blocked_matmul
from numerics.comparison.request import Request
from numerics.policy.catalog.backends import BUILT_IN
from numerics.policy.diff import diff


def summed(left, right, block=16):
    total = torch.zeros(*left.shape[:-1], right.shape[-1], dtype=torch.float16)
    for first, second in zip(left.float().split(block, -1), right.float().split(block, -2), strict=True):
        total = (total + first @ second).half()
    return total


def long_product(terms=4096):
    torch.manual_seed(0)
    return nn.Linear(terms, 32, bias=False).eval(), (torch.randn(8, terms),)


def says_so(result):
    return any("float16 sums" in note and "tensorrt-float16-sums" in note for note in result.notes)


def saved(folder, form, values):
    if form == "npy":
        np.save(path := folder / "out.npy", values.numpy())
    elif form == "trtexec":
        printed = [float(f"{value:.6g}") for value in values.flatten().tolist()]
        entry = {"name": "y", "dimensions": "x".join(map(str, values.shape)), "values": printed}
        (path := folder / "out.json").write_text(json.dumps([entry]))
    else:
        results = pytest.importorskip("polygraphy.comparator").RunResults()
        results.add([{"y": values.numpy()}], runner_name=f"{form}-runner-N0-01/01/26-00:00:00")
        results.save(str(path := folder / "out.json"))
    return str(path)


def judged(folder, form, change=lambda y: y, block=16, **options):
    model, (x,) = long_product()
    values = change(summed(x.half(), model.weight.detach().half().T, block))
    candidate = saved(folder, form, values)
    return numerics.compare(model, (x,), candidate=candidate, dtype="float16", **options).results[0]


@pytest.mark.parametrize("shapes", [((300, 40), (40, 700)), ((2, 3, 5, 33), (3, 33, 4)), ((1, 1), (1, 1))])
def test_panels_give_the_plain_loops_sums(shapes):
    torch.manual_seed(0)
    left, right = (torch.randint(-40, 40, shape).half() for shape in shapes)
    assert torch.equal(blocked_matmul(left, right, torch.float16, 16), summed(left, right))


def test_the_default_policy_allows_them_to_tensorrts_products_alone():
    default, strict = map(numerics.load_policy, ("default", "strict"))
    named = [name for name, facts in BUILT_IN.items() if facts.device == "tensorrt"]
    for backend in (*named, "sim:tensorrt", "sim:tensorrt@a100+float16-matmul", "build/model.engine"):
        for op in ("linear", "conv2d", "scaled_dot_product_attention"):
            assert default.accumulation(op, "float16", backend=backend).value == "float16"
            assert default.accumulation(op, "bfloat16", backend=backend).value == "float32"
            assert strict.accumulation(op, "float16", backend=backend).value == "float32"
        for op in ("mean", "var", "layer_norm", "softmax"):
            assert default.accumulation(op, "float16", backend=backend).value == "float32"
    for backend in (None, "cuda", "onnxruntime", "sim:pytorch-cuda", "tensorrt.npz"):
        assert default.accumulation("linear", "float16", backend=backend).value == "float32"
    assert not any(change.loosens for change in diff(default, strict))
    assert any(change.key == "accumulate" and change.loosens for change in diff(strict, default))


def test_an_engine_file_gets_them(tmp_path):
    (path := tmp_path / "model.ENGINE").write_bytes(b"")
    (runner,) = Request.of(None, candidate=str(path)).runners
    assert runner.policy.accumulation("mm", "float16", backend=runner.policy_name).value == "float16"


@pytest.mark.parametrize("form", ["trt", "trtexec"])
def test_saved_outputs_of_tensorrt_pass_and_say_so(tmp_path, form):
    result = judged(tmp_path, form)
    assert (result.verdict, says_so(result)) == ("pass", True)
    result = judged(tmp_path, form, policy="strict")
    assert (result.verdict, result.blame, says_so(result)) == ("fail", "runtime", False)


@pytest.mark.parametrize("form", ["onnxrt", "npy"])
def test_the_same_numbers_from_elsewhere_fail(tmp_path, form):
    assert judged(tmp_path, form).verdict == "fail"


def test_float32_sums_get_no_note_and_a_rounding_of_each_term_passes(tmp_path):
    result = judged(tmp_path, "trtexec", block=4096)
    assert (result.verdict, result.notes) == ("pass", ())
    assert judged(tmp_path, "trtexec", block=1).verdict == "pass"


@pytest.mark.parametrize(
    "fault", [lambda y: y * 1.003, lambda y: y + 0.0045, lambda y: torch.cat([y[:1] * 1.02, y[1:]])]
)
def test_a_fault_inside_the_gate_still_fails(tmp_path, fault):
    result = judged(tmp_path, "trtexec", fault)
    assert (result.verdict, result.outputs[0].adequate) == ("fail", True)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(8, 4096), (32, 4096)]),
        (F.conv1d, [(1, 1024, 20), (8, 1024, 4)]),
        (lambda x, y: torch.einsum("ik,jk->ij", x, y), [(8, 4096), (32, 4096)]),
        (F.scaled_dot_product_attention, [(1, 1, 16, 8), (1, 1, 8192, 8), (1, 1, 8192, 8)]),
    ],
)
def test_a_simulation_passes_by_default_and_fails_strictly(function, shapes):
    torch.manual_seed(0)
    args = tuple(map(torch.randn, shapes))
    default, strict = (
        numerics.compare(function, args, backends="sim:tensorrt", dtype="float16", policy=policy).results[0]
        for policy in ("default", "strict")
    )
    assert (default.verdict, says_so(default), strict.verdict) == ("pass", True, "fail")
    assert default.relative_l2 > 1.5 * default.outputs[0].baseline_relative_l2


def test_the_products_of_a_recurrent_layer_get_them_too():
    torch.manual_seed(0)
    model, x = nn.GRU(4096, 32).eval(), torch.randn(2, 8, 4096) / 8
    default, strict = (
        numerics.compare(model, x, backends="sim:tensorrt", dtype="float16", policy=policy).results[0]
        for policy in ("default", "strict")
    )
    assert (default.verdict, says_so(default), strict.verdict) == ("pass", True, "fail")


def test_the_room_for_products_hides_no_other_narrow_sum():
    def model(x, weight, steps):
        return F.linear(x, weight) + F.avg_pool1d(steps, 256)

    torch.manual_seed(0)
    args = torch.randn(8, 4096), torch.randn(32, 4096) / 64, 1 + torch.rand(8, 8192)
    with_sums = "sim:tensorrt+float16-matmul"
    backends = [with_sums, "sim:tensorrt+float16-reduce", "sim:tensorrt+"]
    results = numerics.compare(model, args, backends=backends, dtype="float16").results
    assert [(result.verdict, says_so(result)) for result in results] == [
        ("pass", True),
        ("fail", False),
        ("pass", False),
    ]


def test_sums_that_miss_the_gate_or_overflow_fail():
    for value in (0.25, 200.0):
        x = torch.cat([torch.full((4, 16384), value), torch.full((4, 16384), -value * 0.999)], 1)
        x = x * (1 + torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) / 100)
        found = numerics.compare(
            F.linear, (x, torch.ones(2, 32768)), backends="sim:tensorrt", dtype="float16"
        )
        assert found.verdict == "fail"
        assert "float16-matmul" in found.results[0].reason


@pytest.mark.parametrize(("policy", "offset"), [("strict", 0), ("default", 1)])
def test_a_diagnosis_names_the_sum_and_gives_the_casts(policy, offset):
    model, (x,) = long_product()
    with torch.no_grad():  # The total climbs far above the result, and comes back.
        model.weight[:, :16] += 1.5 * offset
        model.weight[:, -16:] -= 1.5 * offset
        x[:, :16] = x[:, -16:] = 1
        model.weight.copy_(model.weight.half())
    found = numerics.diagnose(model, (x,), backend="sim:tensorrt", dtype="float16", policy=policy)
    assert found.verdict == "fail"
    assert (found.culprits[0].op, found.culprits[0].cause) == ("aten.linear.default", "narrow_accumulation")
    assert found.fix.verified
