import random

import pytest
import tomlkit
import torch
import torch.nn.functional as F
from torch import nn

from examples.models import encoder, large_mean, outlier
from numerics import apply_policy, compare, diagnose, measure
from tests import faults
from tests.doubles import miscompiling, require, require_download


def blamed(diagnosis):
    return [(each.op.split(".")[1], each.module, each.cause) for each in diagnosis.culprits]


@pytest.mark.parametrize("name", faults.CASES)
def test_real_faults(name, tmp_path):
    case, (model, args) = faults.CASES[name], getattr(faults, name)()
    require(case["backend"])
    diagnosis = diagnose(model, args, backend=case["backend"], dtype=case["dtype"])
    (culprit,) = diagnosis.culprits
    assert culprit.module.split(".")[0] == case["module"]
    assert culprit.cause == case["cause"].replace("op_semantics", "wrong_kernel")
    assert (culprit.confirmed, culprit.file) == (True, faults.__file__)
    assert (diagnosis.verdict, diagnosis.fix.verified, diagnosis.fix.minimal) == ("fail", True, True)
    if case["backend"] == "cpu":
        policy, path = tomlkit.parse(diagnosis.fix.policy).unwrap(), tmp_path / "fix.toml"
        assert {rule["role"] for rule in policy["rule"]} == {"apply"}
        # Here the mean is 42,867, so the ops that carry it on are kept as a precaution.
        spare = ("aten.add", "aten.rsqrt") if name == "square_overflow" else ()
        assert bool(diagnosis.fix.near_limit) == bool(spare)
        for dropped in [None, *(rule for rule in policy["rule"] if rule.get("op") not in spare)]:
            path.write_text(
                tomlkit.dumps(policy | {"rule": [rule for rule in policy["rule"] if rule != dropped]})
            )
            assert compare(model, args, dtype=case["dtype"], policy=path).verdict == (
                "fail" if dropped else "pass"
            )
        path.write_text(diagnosis.fix.policy)
        mended = apply_policy(model, args, path, dtype=case["dtype"])(*args)
        assert mended.dtype == getattr(torch, case["dtype"])
        assert measure(mended, model(*args)).relative_l2 < 1.1 * diagnosis.fix.after.relative_l2


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_sound_model_gets_no_culprit(dtype):
    diagnosis = diagnose(*encoder(), dtype=dtype)
    assert (diagnosis.verdict, diagnosis.culprits, diagnosis.fix) == ("pass", (), None)


class Hazard(nn.Module):
    def __init__(self, function, **weights):
        super().__init__()
        self.function = function
        for name, weight in weights.items():
            self.register_buffer(name, weight)

    def forward(self, x):
        return self.function(x, *self.buffers())


HAZARDS = {
    "underflow": (lambda x: (x * 1e-4).square() * 1e4 * 1e4, {}, "square"),
    "tiny-epsilon": (lambda x: x * torch.rsqrt(x.relu().square() + 1e-9).clamp(max=4e4) / 1e4, {}, "add"),
    "constant_out_of_range": (lambda x, w: x * 1e4 * w * 1e4, {"w": torch.full((32,), 1e-8)}, "mul"),
    "cancellation": (
        lambda x: x * ((x + 40).square().mean(-1, True) - (x + 40).mean(-1, True).square()),
        {},
        "sub",
    ),
    "flipped_threshold": (lambda x: torch.where(x / 500 + 1 > 1.0001, x + 3, x), {}, "gt"),
}


@pytest.mark.parametrize("name", HAZARDS)
def test_hazards_of_the_dtype(name):
    function, weights, op = HAZARDS[name]
    model = nn.Sequential(nn.Linear(32, 32), Hazard(function, **weights), nn.Linear(32, 8, bias=False)).eval()
    diagnosis = diagnose(model, torch.randn(16, 32), dtype="float16")
    assert blamed(diagnosis) == [(op, "1", name.replace("tiny-epsilon", "underflow"))]
    assert diagnosis.culprits[0].confirmed
    assert diagnosis.fix.verified


def architecture(name):
    transformers = pytest.importorskip("transformers")
    text = {
        "vocab_size": 64,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 64,
    }
    if name == "resnet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
        return transformers.ResNetModel(config).eval(), (torch.randn(2, 3, 16, 16),)
    config = getattr(transformers, f"{name}Config")(**text, initializer_range=0.15, use_cache=False)
    return getattr(transformers, f"{name}Model")(config).eval(), (torch.randint(3, 64, (2, 12)),)


def layers(model):
    return [
        name
        for name, each in model.named_modules()
        if isinstance(each, nn.Linear | nn.Conv2d) and "pooler" not in name
    ]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", ["Bert", "Llama", "resnet"])
def test_planted_wrong_kernels_are_found_worst_first(name, seed):
    model, args = architecture(name)
    places, op = (
        random.Random(seed).sample(layers(model), 1 + seed),
        "conv2d" if name == "resnet" else "linear",
    )
    gains = dict(zip(places, [0.3, 3e-4], strict=False))
    backend = miscompiling(
        f"aten.{op}", {place: (lambda y, *_, g=gain: y + g * y.flip(-1)) for place, gain in gains.items()}
    )
    diagnosis = diagnose(model, args, backend=backend)
    assert blamed(diagnosis) == [(op, place, "wrong_kernel") for place in places]
    assert all(each.confirmed for each in diagnosis.culprits)
    assert {(each.module, each.action) for each in diagnosis.fix.ops} == {
        (place, "eager") for place in places
    }


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", ["Bert", "Llama", "resnet"])
def test_planted_overflows_are_found_behind_each_other(name, seed):
    model, args = architecture(name)
    places = random.Random(seed).sample(layers(model), 1 + seed)
    for place in places:
        model.set_submodule(
            place, nn.Sequential(model.get_submodule(place), Hazard(lambda x: x * 6e4 * 64 / 6e4 / 64)).eval()
        )
    diagnosis = diagnose(model, args, dtype="float16")
    assert {(each.module, each.cause, each.confirmed) for each in diagnosis.culprits} == {
        (f"{p}.1", "overflow", True) for p in places
    }
    assert diagnosis.fix.verified


def test_a_hazard_and_a_wrong_kernel_at_once():
    backend = miscompiling("aten.gelu", lambda y, *_: y * 1.2, "blocks.1.mlp.1")
    found = blamed(diagnose(*outlier(), backend=backend, dtype="float16"))
    assert found == [("pow", "norm", "overflow"), ("gelu", "blocks.1.mlp.1", "wrong_kernel")]


def test_a_unet_with_one_kind_of_op_miscompiled():
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        mid_block_type=None,
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=16,
    ).eval()
    args = torch.randn(1, 4, 8, 8), torch.tensor([10]), torch.randn(1, 5, 16)
    backend = miscompiling(
        "aten.group_norm",
        lambda _, x, groups, weight, bias, *rest: F.group_norm(x, groups, weight, bias, 1e-2),
    )
    diagnosis = diagnose(model, args, backend=backend)
    assert {(each.op, each.cause, each.confirmed) for each in diagnosis.culprits} == {
        ("aten.group_norm.default", "wrong_kernel", True)
    }
    assert len(diagnosis.culprits) > 6  # So many are confirmed together.
    assert diagnosis.fix.verified


def test_a_wrong_index_is_blamed_and_not_the_op_that_reads_it():
    def model(x):
        return x.exp().gather(1, x.argmax(1, keepdim=True))

    def backend(module, inputs):
        wrong = miscompiling("aten.argmax", lambda y, *_: y + 100)
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.gather.default):
            node.target = lambda x, dim, index: x.gather(dim, index % x.shape[dim])
        return wrong(module, inputs)

    assert blamed(diagnose(model, torch.randn(8, 9), backend=backend)) == [("argmax", "", "wrong_kernel")]


def test_nan_that_the_truth_has_too_is_no_culprit():
    backend = miscompiling("aten.tanh", lambda y, *_: y * 1.01)
    assert blamed(diagnose(lambda x: x.log().tanh().exp(), torch.randn(64), backend=backend)) == [
        ("tanh", "", "wrong_kernel")
    ]


def test_a_removed_op_is_blamed_and_not_its_reader():
    def backend(module, inputs):
        """Skips the add for the ops that read it, but computes it where it is an output."""
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor):
            node.replace_all_uses_with(node.args[0], lambda user: user.op != "output")
        module.recompile()
        return module

    assert blamed(diagnose(lambda x: (x.relu() + 1e-8).log(), torch.randn(64), backend=backend)) == [
        ("add", "", "graph_rewrite")
    ]


def test_a_badly_ordered_sum():
    require("mlir")
    assert blamed(diagnose(*large_mean(), backend="mlir")) == [("mean", "", "accumulation_order")]


def test_a_narrow_sum_that_errs_little_more_than_the_last_rounding():
    def with_half_mean(result, x, *rest):
        centred = x.float() - x.mean(-1, keepdim=True).float()
        return (centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).half()

    x = (torch.randn(64, 384, generator=torch.Generator().manual_seed(0)) + 0.3).half().float()
    backend = miscompiling("aten.layer_norm", with_half_mean)
    diagnosis = diagnose(lambda x: (F.layer_norm(x, [384]) * 100).tanh(), x, backend=backend, dtype="float16")
    assert blamed(diagnosis) == [("layer_norm", "", "narrow_accumulation")]


def test_a_simulated_choice_is_diagnosed_and_its_fix_holds_for_every_choice():
    args = torch.rand(4, 65536), torch.rand(65536, 4)
    options = {"backend": "sim:tensorrt", "dtype": "float16", "policy": "strict"}
    diagnosis = diagnose(lambda a, b: (a @ b).sqrt(), args, **options)
    assert blamed(diagnosis) == [("matmul", "", "narrow_accumulation")]
    assert (diagnosis.fix.verified, diagnosis.fix.after.basis) == (True, "simulated")


def test_no_fix_is_said_so():
    diagnosis = diagnose(torch.exp, torch.tensor([1.0, 20.0]), dtype="float16")
    assert (blamed(diagnosis), diagnosis.culprits[0].confirmed) == ([("exp", "", "overflow")], False)
    assert diagnosis.fix is None
    assert "no fix was found" in diagnosis.notes[0]


def test_a_small_memory_budget_makes_windows_and_the_same_answer():
    sizes = []

    def backend(module, inputs):
        run = miscompiling("aten.gelu", lambda y, *_: y * 1.01, "blocks.2.mlp.1")(module, inputs)
        sizes.append(sum(each.nbytes for each in run(*inputs)))
        return run

    assert blamed(diagnose(*encoder(), backend=backend, memory_budget=0.1)) == [
        ("gelu", "blocks.2.mlp.1", "wrong_kernel")
    ]
    assert max(sizes) <= 0.1 * 2**20


@pytest.mark.pretrained
def test_t5_in_float16(cli):
    require_download("google/flan-t5-small")
    run = cli("diagnose", "hf:google/flan-t5-small", "--backend", "cpu", "--dtype", "float16")
    found = {
        (each["op"], each["module"].rpartition(".")[2] == "wo", each["cause"])
        for each in run.json["culprits"]
    }
    assert found == {("aten.linear.default", True, "overflow"), ("aten.add.Tensor", False, "overflow")}
    assert run.json["fix"]["verified"]


def test_a_fault_inside_the_bound_of_a_long_sum():
    model = nn.Sequential(nn.Linear(2048, 2048), nn.Tanh(), nn.Linear(2048, 64)).eval()
    backend = miscompiling("aten.linear", lambda y, *_: y * (1 + 4e-5), "0")
    assert blamed(diagnose(model, torch.randn(4, 2048), backend=backend)) == [("linear", "0", "wrong_kernel")]


def test_a_half_precision_region_in_a_float32_model():
    diagnosis = diagnose(lambda x: (x.half() * 300).square().mean(-1).sqrt().float(), torch.randn(8, 64) / 2)
    assert blamed(diagnosis) == [("square", "", "overflow")]
    assert {each.action for each in diagnosis.fix.ops} == {"float32"}


def test_a_fault_inside_control_flow():
    def model(x):
        return torch.cond(x.sum() > -1e4, lambda y: (y * 300).square() / 1e4, lambda y: y * 2, (x,))

    diagnosis = diagnose(model, torch.randn(8, 32), dtype="float16")
    assert blamed(diagnosis) == [("cond", "", "control_flow")]
    assert diagnosis.fix.verified


def test_a_truncated_result():
    def cut(right, x):
        return (x.float().sigmoid().view(torch.int32) & -65536).view(torch.float32).bfloat16()

    diagnosis = diagnose(
        torch.sigmoid, torch.randn(999).bfloat16(), backend=miscompiling("aten.sigmoid", cut)
    )
    assert blamed(diagnosis) == [("sigmoid", "", "truncation")]


def squares(x):
    return x.pow(2)


def test_the_line_is_that_of_a_helper_function():
    (culprit,) = diagnose(lambda x: squares(x).mean().sqrt(), torch.arange(300.0), dtype="float16").culprits
    assert (culprit.file, culprit.line) == (__file__, squares.__code__.co_firstlineno + 1)


def test_of_many_wrong_ops_only_those_that_matter_are_blamed():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleList(nn.Tanh() for _ in range(8))

        def forward(self, x):
            return sum(part(x + n) * (1 if n == 3 else 1e-9) for n, part in enumerate(self.parts))

    backend = miscompiling("aten.tanh", lambda right, x: right * 1.01)
    diagnosis = diagnose(Branches().eval(), torch.randn(64), backend=backend)
    assert [each.module for each in diagnosis.culprits] == ["parts.3"]


def test_squares_that_overflow_inside_a_norm():
    x = torch.randn(4, 256).index_fill(1, torch.tensor(7), 900)
    backend = "sim:tensorrt+float16-normalization"
    diagnosis = diagnose(nn.LayerNorm(256).eval(), x, backend=backend, dtype="float16")
    assert blamed(diagnosis) == [("layer_norm", "", "overflow")]
