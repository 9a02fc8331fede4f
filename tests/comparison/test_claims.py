"""A pass is earned: what nothing checked is inconclusive, and says how to accept it."""

import copy
import re

import pytest
import torch
from torch import nn

import numerics
from numerics.policy.diff import diff

pytestmark = pytest.mark.filterwarnings("ignore")


class Around(nn.Module):
    """`function(layers, *inputs)` as a module."""

    def __init__(self, function):
        super().__init__()
        self.layers, self.function = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)), function
        self.eval()

    def forward(self, x, *others):
        return self.function(self.layers, x, *others)


def rows(count=64):
    return torch.randn(count, 32, generator=torch.Generator().manual_seed(1))


def result_of(*arguments, **options):
    (result,) = numerics.compare(*arguments, **options).results
    return result


def open_claims(result):
    return result.verdict, [claim.item for claim in result.unchecked if not claim.waived]


def exported(model, args, path, names=("x",)):
    pytest.importorskip("onnxruntime")
    torch.onnx.export(model, args, path, dynamo=False, input_names=list(names))
    return str(path)


def on_cuda(layers, x):
    with torch.autocast("cuda", dtype=torch.float16):
        return layers(x)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.save_for_backward(x)
        context.factor = factor
        return x * x

    @staticmethod
    def backward(context, gradient):
        return context.factor * gradient * context.saved_tensors[0], None


def black(layers, x):
    return ((layers(x) - 9).log().sigmoid() * 255).round().to(torch.uint8)


UNCHECKED = {
    "a CUDA region on the CPU": (on_cuda, {}, "autocast"),
    "a wrong custom backward": (
        lambda f, x: Square.apply(f(x), 2.02),
        {"gradients": True},
        "backward:SquareBackward",
    ),
    "the model's own cast overflows": (lambda f, x: (f(x) * 1e5).half().float(), {}, "output:0"),
    "inf throughout": (lambda f, x: f(x) / 0, {}, "output:0"),
    "mostly NaN": (lambda f, x: (f(x) - 0.3).log(), {}, "output:0"),
    "a picture from NaN": (black, {}, "output:0"),
    "NaN behind a select": (lambda f, x: torch.where((f(x) - 9).sqrt() < 2, x, 0.0), {}, "output:0"),
    "an index from NaN": (lambda f, x: (f(x) - 9).sqrt().argmax(-1), {}, "output:0"),
    "no detections": (lambda f, x: (f(x), x[f(x)[:, 0] > 99]), {}, "output:1"),
}


@pytest.mark.parametrize("name", UNCHECKED)
def test_what_was_not_checked_is_named_and_can_be_waived(name):
    function, options, item = UNCHECKED[name]
    model = Around(function)
    assert open_claims(result_of(model, rows(), **options)) == ("inconclusive", [item])
    waived = result_of(model, rows(), waive=[item], **options)
    assert (waived.verdict, [claim.waived for claim in waived.unchecked]) == ("pass", [True])


SOUND = {
    "a right custom backward": (lambda f, x: Square.apply(f(x), 2.0), {"gradients": True}),
    "NaN that no select takes": (lambda f, x: torch.where((y := f(x)) > 0, y.log(), 0.0), {}),
    "a mask of -inf": (lambda f, x: f(x).masked_fill(torch.ones(64, 32).triu(-30) > 0, -torch.inf), {}),
    "a picture in bfloat16": (
        lambda f, x: (f(x).sigmoid() * 255).round().to(torch.uint8),
        {"dtype": "bfloat16"},
    ),
    "complex halves": (lambda f, x: (y := f(x)).detach().chalf().cfloat().real + y, {"dtype": "float16"}),
    "sound in float16": (lambda f, x: (f(x).tanh() * 32767).to(torch.int16), {"dtype": "float16"}),
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_things_pass(name):
    function, options = SOUND[name]
    result = result_of(Around(function), rows(), **options)
    assert (result.verdict, result.unchecked) == ("pass", ()), result.reason


def test_an_empty_output_is_checked_by_a_sample_that_fills_it():
    model = Around(lambda f, x: x[x[:, 0] > 1])
    assert numerics.compare(model, samples=[(rows() - 9,), (rows(),)]).verdict == "pass"


def test_diagnose_names_the_op_that_makes_the_nan():
    found = numerics.diagnose(Around(black), rows())
    assert (found.verdict, found.fix) == ("inconclusive", None)
    assert [(culprit.op, culprit.cause) for culprit in found.culprits] == [
        ("aten.log.default", "nan_in_the_model")
    ]


MODEL = """
import torch
def make(): return (lambda x: {"boxes": x * 2, "scores": x.sigmoid()}), (torch.randn(4, 8),)
def boxes(model, args): return lambda x: {"boxes": x * 2}
def wrong(model, args): return lambda x: {"boxes": x * 3}
"""


def test_the_report_prints_the_flag_that_waives(cli, tmp_path, policy_file):
    (model := tmp_path / "model.py").write_text(MODEL)
    command = f"{model}:make", "--candidate", f"{model}:boxes"
    run = cli("diagnose", *command, "--html", tmp_path / "page.html")
    (flag,) = set(re.findall(r"--waive \S+", run.out))
    assert (run.status, flag) == (3, "--waive output:scores")
    assert flag in (tmp_path / "page.html").read_text()
    assert run.json["results"][0]["unchecked"] == [
        {"item": "output:scores", "reason": "it gives no output['scores']", "waived": False}
    ]
    assert cli("compare", *command, *flag.split()).status == 0
    assert cli("compare", f"{model}:make", "--candidate", f"{model}:wrong", "--waive", "*").status == 1
    assert "matches no unchecked claim" in cli("compare", *command, "--waive", "output:score").out
    policy = policy_file('[[waiver]]\nitem = "output:scores"\nreason = "Nobody reads them."')
    assert cli("compare", *command, "--policy", policy).status == 0


def test_a_waiver_needs_a_reason_and_loosens(policy_file):
    with pytest.raises(numerics.NumericsError, match="needs a reason"):
        numerics.load_policy(policy_file('[[waiver]]\nitem = "ops"'))
    narrow, wide = (
        numerics.load_policy(policy_file(f'[[waiver]]\nreason = "It is so."\n{text}', name))
        for name, text in (("a.toml", 'item = "output:a"\nbackend = "cpu"'), ("b.toml", 'item = "output:*"'))
    )
    assert [change.loosens for change in diff(numerics.load_policy("default"), narrow)] == [True]
    assert [change.loosens for change in diff(narrow, wide)] == [True]
    assert [change.loosens for change in diff(wide, narrow)] == [False]


def conditioned(layers, x, mask, positions, step, scale, flag):
    y = layers(x * mask + (positions / 4).sin()) * scale + step / 100
    return y.relu() if flag else y


def conditioned_args():
    return rows(), torch.ones(64, 32, dtype=torch.long), torch.arange(32), torch.tensor(50), 2.0, False


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("place", [None, *range(6)])
def test_each_input_is_changed_in_turn(place, count):
    model, args = Around(conditioned), conditioned_args()

    def candidate(*given):
        return model(*(args[at] if at == place else value for at, value in enumerate(given)))

    result = result_of(model, samples=[args] * count, candidate=candidate)
    assert result.verdict == ("pass" if place is None else "fail"), result.reason


def test_an_input_that_moves_the_truth_by_less_than_the_tolerance_must_still_move_the_candidate():
    model, args = Around(lambda f, x, y: f(x) + 0.015 * y), (rows(), rows().flip(0))
    result = result_of(model, args, dtype="int8", candidate=lambda x, y: model(x, args[1]))
    assert result.verdict == "fail"


def test_a_file_cannot_be_given_a_python_number(tmp_path):
    model = Around(lambda f, x, scale=2.0: f(x) * scale)
    path = exported(model, (rows(),), tmp_path / "scaled.onnx")
    assert open_claims(result_of(model, (rows(), 2.0), candidate=path)) == (
        "inconclusive",
        ["input:argument0"],
    )


def test_a_file_with_no_mask_input_fails(tmp_path):
    model, mask = Around(lambda f, x, mask=1: f(x * mask)), torch.ones(64, 32, dtype=torch.long)
    result = result_of(
        model, (rows(), mask), candidate=exported(model, (rows(),), tmp_path / "a.onnx"), backends="cpu"
    )
    assert (result.verdict, result.blame) == ("fail", "export")


@pytest.mark.parametrize(
    ("held", "asked", "verdict"), [("float16", "float32", "fail"), ("float32", "float16", "inconclusive")]
)
def test_a_file_that_contradicts_the_dtype_does_not_pass(held, asked, verdict, tmp_path):
    model, dtype = Around(lambda f, x: f(x)), getattr(torch, held)
    path = exported(copy.deepcopy(model).to(dtype), (rows().to(dtype),), tmp_path / "a.onnx")
    assert result_of(model, rows(), candidate=path, dtype=asked, backends="cpu").verdict == verdict


def test_a_write_that_a_candidate_leaves_out_fails():
    model = Around(lambda f, x, cache: cache.copy_(f(x)) * 2)
    result = result_of(model, (rows(), torch.zeros(64, 32)), candidate=lambda x, cache: model.layers(x) * 2)
    assert (result.verdict, result.blame) == ("fail", "runtime")


@pytest.mark.parametrize(
    ("change", "verdict"),
    [(lambda n: n, "pass"), (lambda n: n * 2, "fail"), (lambda n: None, "inconclusive")],
)
def test_returned_numbers_are_judged(change, verdict):
    model = Around(lambda f, x: (y := f(x) if x.sum() < 1e9 else x, float(y.abs().max())))
    result = result_of(model, rows(), candidate=lambda x: (model(x)[0], change(model(x)[1])))
    assert result.verdict == verdict, result.reason


@pytest.mark.parametrize(
    ("scale", "is_constant", "verdict"), [(1, False, "pass"), (1.009, False, "fail"), (1, True, "fail")]
)
def test_an_overflow_of_the_plain_model_excuses_nothing(scale, is_constant, verdict):
    model, big = Around(lambda f, x: f(x * torch.rsqrt((x * x).mean(-1, keepdim=True)))), rows() * 300
    result = result_of(
        model, big, dtype="float16", candidate=lambda x: model(big if is_constant else x) * scale
    )
    assert result.verdict == verdict, result.reason


def test_small_probabilities_are_judged():
    model = Around(lambda f, x: (f(x) * 30).softmax(-1))
    for wrong in (torch.neg, torch.zeros_like):
        candidate = lambda x, wrong=wrong: torch.where((y := model(x)) < 1e-3, wrong(y), y)  # noqa: E731
        assert result_of(model, rows(), dtype="bfloat16", candidate=candidate).verdict == "fail"


def test_a_close_detection_that_flips_is_held_and_named(tmp_path):
    model, x = Around(lambda f, x: f(x)[x[:, 0] > 1]), rows()
    x[0, 0] = 1.0001
    path = exported(copy.deepcopy(model).half(), (x.half(),), tmp_path / "a.onnx")
    for options in ({"candidate": path, "backends": "cpu"}, {"dtype": "float16"}):
        result = result_of(model, x, **options)
        assert (result.verdict, len(result.details["flips"])) == ("pass", 1), result.reason


@pytest.mark.parametrize("seed", range(4))
def test_extremes_that_were_baked_in_are_found(seed):
    torch.manual_seed(seed)
    model, x = Around(lambda f, x: f((x - x.min()) / (x.max() - x.min()))), torch.randn(16, 32)
    low, high = x.min(), x.max()
    assert result_of(model, x, candidate=lambda x: model.layers((x - low) / (high - low))).verdict == "fail"


@pytest.mark.parametrize("size", [torch.tensor([640.0, 640.0]), torch.tensor([640, 640])])
def test_a_square_does_not_hide_that_its_sides_are_swapped(size):
    model = Around(lambda f, x, size: f(x) * size.repeat(16))
    assert result_of(model, (rows(), size), candidate=copy.deepcopy(model)).verdict == "pass"
    assert (
        result_of(model, (rows(), size), candidate=lambda x, size: model(x, size.flip(0))).verdict == "fail"
    )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.hidden = nn.Linear(32, 8), nn.Buffer(torch.zeros(64, 8))

    def forward(self, x):
        y = self.linear(x) + self.hidden
        self.hidden.copy_(y.detach() / 2)
        return y


def test_no_waiver_hides_that_a_file_has_lost_its_state(tmp_path):
    model = Recurrent().eval()
    path = exported(model.linear, (rows(),), tmp_path / "a.onnx")
    assert result_of(model, rows(), candidate=path, backends="cpu", waive=["*"]).verdict == "fail"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_made_up_call_goes_on_from_the_state_before_it(dtype):
    model, calls = Recurrent().eval(), []
    sound, resetting = (copy.deepcopy(model).to(getattr(torch, dtype)) for _ in range(2))

    def forgetful(x):
        calls.append(x)
        resetting.hidden *= len(calls) < 3
        return resetting(x.to(resetting.hidden.dtype))

    found = numerics.compare(
        model, rows(), dtype=dtype, candidate=[lambda x: sound(x.to(sound.hidden.dtype)), forgetful]
    )
    assert [[call.verdict for call in result.made_up] for result in found.results] == [
        ["pass", "pass"],
        ["pass", "fail"],
    ]


def to_int8(y):
    step = y.abs().max() / 127
    return (y / step).round() * step


@pytest.mark.parametrize(
    ("function", "is_fine"),
    [
        (lambda f, x: f(x), True),
        (lambda f, x: (f(x) * 20).softmax(-1), True),
        (lambda f, x: torch.cat([f(x)[:, :4].sigmoid() * 640, f(x)[:, 4:].sigmoid()], 1), False),
        (lambda f, x: torch.cat([f(x)[0, :4].sigmoid() * 640, f(x)[0, 4:].sigmoid()]), False),
        (lambda f, x: torch.cat([f(x)[:, :4].sigmoid() * 640, f(x)[:, 4:].sigmoid()], 1).flatten(), False),
        (lambda f, x: f(x)[0], True),
        (lambda f, x: (f(x)[0] * 20 - 8).sigmoid(), True),
        (lambda f, x: {"logits": f(x) * 10 - 200}, False),
    ],
)
def test_one_scale_for_a_whole_output_must_serve_each_part_of_it(function, is_fine):
    model = Around(function)
    result = result_of(
        model, rows(), dtype="int8", candidate=lambda x: torch.utils._pytree.tree_map(to_int8, model(x))
    )
    assert (result.verdict, result.blame) == (("pass", None) if is_fine else ("fail", "precision")), (
        result.reason
    )


def torch_ao(model):
    return torch.ao.quantization.quantize_dynamic(model, {nn.Linear})


def fake(model):
    for layer in (layer for layer in model.modules() if isinstance(layer, nn.Linear)):
        step = float(layer.weight.abs().max()) / 127
        layer.weight.data = torch.fake_quantize_per_tensor_affine(layer.weight.data, step, 0, -127, 127)
    return model


def with_torchao(config):
    def quantise(model):
        quantization = pytest.importorskip("torchao.quantization")
        quantization.quantize_(model, getattr(quantization, config)())
        return model

    return quantise


QUANTISERS = [
    torch_ao,
    fake,
    with_torchao("Int8WeightOnlyConfig"),
    with_torchao("Int8DynamicActivationInt8WeightConfig"),
]
FAULTS = {
    "none": lambda y: y,
    "a row negated": lambda y: torch.cat([y[:-1], -y[-1:]]),
    "a scale": lambda y: y * 1.06,
    "an offset": lambda y: y + 0.012,
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    "quantise", QUANTISERS, ids=["torch.ao", "fake", "torchao-weights", "torchao-dynamic"]
)
def test_a_fault_inside_the_gate_fails_whatever_the_quantiser(quantise, fault):
    model = Around(lambda f, x: f(x))
    quantised = quantise(copy.deepcopy(model))
    result = result_of(model, rows(1024), dtype="int8", candidate=lambda x: FAULTS[fault](quantised(x)))
    assert result.relative_l2 < 0.1
    assert (result.verdict, result.blame) == (("pass", None) if fault == "none" else ("fail", "runtime")), (
        result.reason
    )
