import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from examples.models import Encoder
from numerics import NumericsError, apply_policy, measure, patch


def rules(*tables):
    return "".join(f'[[rule]]\nrole = "apply"\ncompute = "float32"\n{each}\n' for each in tables)


NORM = rules(
    'module = "norm"\nop = "aten.pow"\noccurrence = 0',
    'module = "norm"\nop = ["mean", "add", "rsqrt", "mul"]',
)


def outlier():
    model = Encoder(depth=1).eval()
    model.blocks[0].mlp[2].bias.data[7] = 600
    return model, (torch.randn(2, 5, 64),)


@pytest.fixture
def patched(policy_file):
    model, _ = outlier()
    return model, patch(model, policy_file(NORM), dtype="float16")


def is_close(actual, expected):
    return measure(actual, expected).relative_l2 < 1e-2


def test_it_is_a_copy_of_the_same_class_for_any_shape(patched):
    model, mended = patched
    assert type(mended) is type(model)
    assert {each.dtype for each in model.parameters()} == {torch.float32}
    assert [name for name, each in mended.named_parameters() if each.dtype != torch.float16] == [
        "norm.weight"
    ]
    assert mended.state_dict().keys() == model.state_dict().keys()
    for x in torch.randn(1, 5, 64), torch.randn(3, 40, 64):
        assert not is_close(copy.deepcopy(model).half()(x.half()), model(x))
        assert mended(x).dtype == torch.float16
        assert is_close(mended(x.half()), model(x))


def test_it_compiles_without_a_break(patched):
    model, mended = patched
    compiled = torch.compile(mended, backend="aot_eager", fullgraph=True, dynamic=True)
    for x in torch.randn(2, 5, 64), torch.randn(3, 9, 64):
        assert is_close(compiled(x.half()), model(x))


@pytest.mark.parametrize("strict", [False, True])
def test_it_exports_with_dynamic_shapes(patched, strict):
    (model, mended), x = patched, torch.randn(3, 9, 64)
    sizes = [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)]
    exported = torch.export.export(
        mended, (torch.randn(2, 5, 64).half(),), dynamic_shapes=sizes, strict=strict
    )
    torch.export.save(exported, file := io.BytesIO())
    assert is_close(torch.export.load(file).module()(x.half()), model(x))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_of_it_runs_on_its_own_weights(patched, clone):
    (model, mended), x = patched, torch.randn(2, 5, 64)
    other = clone(mended)
    mended.norm.weight.data.zero_()
    assert is_close(other(x), model(x))


class Code(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.fc = function, nn.Linear(8, 8)
        self.register_buffer("tiny", torch.full((8,), 1e-8))

    def forward(self, x):
        return self.function(self, x)


def in_place(self, x):
    y = x * 6e4
    y *= 8
    return y / 6e4


def written_after(self, x):
    y = x * 6e4
    y[0].zero_()
    return y / 6e4


CODE = {
    "views": (lambda _, x: (x * 6e4).t().reshape(-1)[::2].unsqueeze(0) / 6e4, ['op = ["mul", "div"]']),
    "joined": (lambda _, x: torch.cat([x * 6e4, x]).chunk(4)[0] / 6e4, ['op = ["mul", "div"]']),
    "own cast": (lambda _, x: ((x * 6e4).float() / 6e4).to(x.dtype), ['op = "mul"']),
    "in place": (in_place, ['op = ["mul", "div"]']),
    "written after": (written_after, ['op = ["mul", "div"]']),
    "one occurrence": (
        lambda _, x: x * 1.1 * 6e4 / 6e4,
        ['module = ""\nop = "mul"\noccurrence = 1', 'op = "div"'],
    ),
    "uncast weight": (lambda self, x: x * 1e4 * self.tiny * 1e4, ['op = "mul"']),
    "across modules": (lambda self, x: self.fc(x * 6e4) / 6e4, ['op = ["mul", "div"]', 'class = "matmul"']),
    "whole module": (lambda self, x: self.fc(x).tanh(), ['module = "fc"']),
    "python function": (
        lambda _, x: F.normalize(x * 6e4, dim=-1),
        ['op = ["mul", "linalg_vector_norm", "clamp_min", "div"]'],
    ),
    "made from nothing": (
        lambda _, x: x + (torch.arange(8, dtype=x.dtype) * 1001).sin(),
        ['op = ["arange", "mul", "sin"]'],
    ),
    "integers": (lambda _, x: x + (torch.arange(4001, 4009).to(x.dtype) * 3).sin(), ['op = ["mul", "sin"]']),
    "compared": (lambda _, x: x * (x / 5e3 + 1 > 1), ['op = ["div", "add", "gt"]']),
}


@pytest.mark.parametrize("name", CODE)
def test_it_computes_what_the_verified_graph_does(name, policy_file):
    function, tables = CODE[name]
    model, x, policy = Code(function).eval(), torch.randn(4, 8) * 2, policy_file(rules(*tables))
    actual = patch(model, policy, dtype="float16")(x)
    assert is_close(actual, model(x))
    torch.testing.assert_close(actual, apply_policy(model, x, policy, dtype="float16")(x), rtol=0, atol=0)


class Narrowing(nn.Module):
    def forward(self, x):
        return (x.float() * 6e4).to(x.dtype)


def test_a_kept_op_reads_through_the_cast_of_another_module(policy_file):
    model, x = nn.Sequential(Narrowing(), Code(lambda _, x: x / 6e4)), torch.randn(4, 8) * 2
    assert is_close(patch(model, policy_file(rules('module = "1"\nop = "div"')), dtype="float16")(x), x)


class Follower(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.fc = nn.Parameter(torch.full((8,), 1e-8)), nn.Linear(8, 8)

    def forward(self, x):
        return self.fc(self.weight * (x.float() * 1e8).to(self.weight.dtype))


def test_code_that_reads_a_wide_weights_dtype_sees_the_narrow_one(policy_file):
    model, x = Follower(), torch.randn(4, 8)
    mended = patch(model, policy_file(rules('op = "mul"')), dtype="float16")
    for run in mended, torch.compile(mended, backend="eager", fullgraph=True), mended:
        assert run(x).dtype == torch.float16
        assert is_close(run(x), model(x))
    assert type(mended.weight) is nn.Parameter


def test_t5_generates_with_its_cache(policy_file):
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(
        vocab_size=64, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=2, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    for stack in model.encoder, model.decoder:
        stack.block[0].layer[-1].DenseReluDense.wo.weight.data[3] *= 1e6
    policy = policy_file(
        rules(
            'module = "*.wo"',
            'module = "*.block.?.layer.?"\nchildren = false',
            'module = "*coder"\nchildren = false',
        )
        + rules('module = ["*.block.?", "*.dropout", "*layer_norm", "*.DenseReluDense"]\nchildren = false')
    )
    ids = torch.randint(3, 64, (2, 7))
    options = {
        "max_new_tokens": 4,
        "min_new_tokens": 4,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    wanted = model.generate(ids, **options)
    plain = copy.deepcopy(model).half().generate(ids, **options)
    assert not is_close(torch.stack(plain.logits), torch.stack(wanted.logits))
    got = patch(model, policy, dtype="float16").generate(ids, **options)
    assert torch.equal(got.sequences, wanted.sequences)
    assert is_close(torch.stack(got.logits), torch.stack(wanted.logits))


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ('module = "nrom"', 'Did you mean "norm"'),
        ('module = "norm"\nop = "softmax"', "no such op is run there"),
        ('module = "norm"\nop = "pow"\noccurrence = 3', "no such op was run there"),
        ('node = "/norm/Pow"', "selects ONNX nodes"),
    ],
)
def test_a_rule_that_matches_nothing_is_an_error(table, complaint, policy_file):
    model, args = outlier()
    with pytest.raises(NumericsError, match=complaint):
        patch(model, policy_file(rules(table)), dtype="float16")(*args)


def test_what_cannot_be_patched(patched, policy_file):
    for model, complaint in (patched[1], "patched already"), (torch.sin, "use apply_policy"):
        with pytest.raises(NumericsError, match=complaint):
            patch(model, policy_file(NORM), dtype="float16")
