"""Candidates that are other PyTorch code for the target's function."""

import copy
import linecache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import numerics
from numerics.reporting.diagnosis import diagnosis_lines
from numerics.reporting.page import diagnosis_page


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act, self.down = nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))).clamp(max=0.5))


class Unclamped(Block):
    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


def blocks(count=3):
    return nn.Sequential(*(Block() for _ in range(count))).eval(), (torch.randn(2, 5, 8),)


def diagnosed(change, dtype="float32", target=blocks, **options):
    """`change` edits a copy of the target, or gives another callable."""

    def build(model, args):
        built = change(model.to(getattr(torch, dtype))) or model
        return lambda x: built(x.to(getattr(torch, dtype)))

    return numerics.diagnose(*target(), build=build, dtype=dtype, **options)


def places(found):
    return [(each.module, each.cause, each.confirmed) for each in found.culprits]


def code(culprit):
    return linecache.getline(culprit.file, culprit.line)


def two_faults(model):
    model[0].act = nn.Tanh()
    model[2].up.weight.data = model[2].up.weight.data.T


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_second_fault_is_found_behind_the_first(dtype):
    found = diagnosed(two_faults, dtype)
    assert places(found) == [("0.act", "wrong_activation", True), ("2.up", "wrong_weight", True)]
    assert [each.counterpart for each in found.culprits] == ["0.act", "2.up"]
    assert "transposed" in found.culprits[1].evidence


def test_the_reports_show_both_sides():
    found = diagnosed(two_faults)
    first = next(index for index, step in enumerate(found.steps) if step.local_error)
    assert found.steps[first].module == "0.act"
    assert all(step.error < 1e-6 for step in found.steps[:first])
    assert all(step.error > 1e-3 > 1e-6 > step.target_error for step in found.steps[first:])
    assert "the target's 0.act" in "".join(map(str, diagnosis_lines(found, [])))
    assert 'polyline class="target"' in diagnosis_page(found)


def test_a_budget_that_holds_no_value_changes_nothing():
    assert places(diagnosed(two_faults, memory_budget=0.001)) == places(diagnosed(two_faults))


def test_a_small_fault_in_every_layer_is_named_in_each():
    def change(model):
        for block in model:
            block.norm.eps = 1e-3

    assert places(diagnosed(change)) == [(f"{n}.norm", "wrong_epsilon", True) for n in range(3)]


def test_a_harmless_difference_is_no_culprit():
    def change(model):
        model[0].act, model[1].act = nn.GELU("tanh"), nn.Tanh()

    assert places(diagnosed(change, "bfloat16")) == [("1.act", "wrong_activation", True)]


def test_a_missing_clamp_is_put_in_the_module_that_lacks_it():
    def change(model):
        model[1].__class__ = Unclamped

    (culprit,) = diagnosed(change).culprits
    assert (culprit.module, culprit.cause, culprit.counterpart) == ("1", "wrong_clamp", "1")
    assert "self.down(" in code(culprit)


def test_a_function_with_no_modules_gets_its_line():
    def change(model):
        layers = [[weight.detach() for weight in block.parameters()] for block in model]

        def run(x):
            for number, (gain, shift, w1, b1, w2, b2) in enumerate(layers):
                centred = x - x.mean(-1, keepdim=True)
                h = centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * gain + shift
                h = h @ w1.T + b1
                h = h * (1 + torch.erf(h * (0.5 if number == 1 else 0.5**0.5))) / 2
                x = x + h.clamp(max=0.5) @ w2.T + b2
            return x

        return run

    (culprit,) = diagnosed(change).culprits
    assert (culprit.module, culprit.counterpart, culprit.confirmed) == ("", "1.act", True)
    assert "erf" in code(culprit)
    assert "0.707107" in culprit.evidence


class Sampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.unet = blocks(1)[0]

    def forward(self, x):
        for _ in range(3):
            x = x - 0.3 * self.unet(x)
        return x


def test_a_module_that_is_wrong_on_one_step_is_named_with_its_call():
    def change(model):
        seen = []
        model.register_forward_pre_hook(lambda *_: seen.clear())
        model.unet.register_forward_hook(
            lambda _, __, y: seen.append(0) or (y * 1.2 if len(seen) == 2 else y)
        )

    (culprit,) = diagnosed(change, target=lambda: (Sampler(), (torch.randn(4, 8),))).culprits
    assert (culprit.module, culprit.counterpart, culprit.call, culprit.confirmed) == ("unet", "unet", 1, True)
    assert "1.2" in culprit.evidence


@torch.library.custom_op("parting::gelu", mutates_args=())
def fused_gelu(x: torch.Tensor, gain: float) -> torch.Tensor:
    return F.gelu(x.float()) * gain


def in_numpy(x, gain):
    return torch.from_numpy(np.float32(gain) * F.gelu(x).numpy())


@pytest.mark.parametrize("function", [fused_gelu, in_numpy])
def test_of_ops_that_cannot_be_opened_only_the_wrong_one_is_named(function):
    def change(model):
        for block, gain in zip(model, (1.0, 1.5, 1.0), strict=True):
            block.act.forward = lambda x, gain=gain: function(x, gain)

    (culprit,) = diagnosed(change).culprits
    assert (culprit.module, culprit.confirmed, "1.5" in culprit.evidence) == ("1.act", True, True)


def test_tiles_with_no_overlap_are_wrong_at_the_first_convolution():
    def decoder():
        layers = nn.Conv2d(2, 4, 1), nn.Upsample(scale_factor=2), nn.Conv2d(4, 4, 3, padding=1), nn.SiLU()
        return nn.Sequential(*layers, nn.Conv2d(4, 3, 1)), (torch.randn(1, 2, 8, 8),)

    def tiled(model):
        return lambda z: torch.cat(
            [torch.cat([model(t) for t in row.chunk(2, 3)], 3) for row in z.chunk(2, 2)], 2
        )

    assert places(diagnosed(tiled, target=decoder)) == [("2", "first_divergence", True)]


def test_writes_in_place_are_followed():
    def change(model):
        def forward(x, block=model[1]):
            out = torch.zeros_like(x)
            out[:] = block.down(block.act(block.up(block.norm(x))).clamp_(max=0.5))
            out += 0.25
            return out.add_(x)

        model[1].forward = forward

    (culprit,) = diagnosed(change).culprits
    assert (culprit.module, culprit.confirmed, "0.25" in code(culprit)) == ("1", True, True)


class Rms(nn.Module):
    is_wide = True

    def forward(self, x):
        wide = x.float() if self.is_wide else x
        return (wide * wide.pow(2).mean(-1, keepdim=True).rsqrt()).to(x.dtype)


def test_the_same_function_in_too_narrow_a_dtype():
    def target():
        return nn.Sequential(nn.Linear(8, 8), Rms(), nn.Linear(8, 8)), (900 * torch.randn(4, 8),)

    found = diagnosed(lambda model: setattr(model[1], "is_wide", False), "float16", target)
    assert places(found) == [("1", "overflow", True)]
    assert found.culprits[0].op.startswith("aten.pow")


def test_a_quantiser_that_divides_by_zero():
    def per_row(_, args):
        scale = args[0].abs().amax(-1, keepdim=True) / 448
        return (args[0] / scale).to(torch.float8_e4m3fn).float() * scale

    def build(model, args):
        for layer in model[::2]:
            layer.register_forward_pre_hook(per_row)
        return model

    model, x = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 16)), torch.randn(8, 32)
    x[-1] = 0
    found = numerics.diagnose(model, x, build=build, dtype="float8_e4m3fn")
    assert places(found) == [("0", "makes_nan", True)]
    assert (found.culprits[0].op, found.notes) == ("aten.div.Tensor", ())


def test_a_given_candidate_is_left_as_it_was():
    model, args = blocks()
    two_faults(candidate := copy.deepcopy(model))
    before = copy.deepcopy(candidate.state_dict())
    assert numerics.diagnose(model, args, candidate=candidate).culprits[0].module == "0.act"
    torch.testing.assert_close(candidate.state_dict(), before, rtol=0, atol=0)
    assert all(weight.requires_grad for weight in candidate.parameters())


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, x, mask):
        q, k, v = (layer(x).view(5, 2, 4).transpose(0, 1) for layer in (self.q, self.k, self.v))
        return x + self.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(0, 1).flatten(1))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Attention()

    def forward(self, x, kept):
        return self.attention(x, kept[None] > 0)


@pytest.mark.parametrize(
    ("fault", "cause", "line", "counterpart"),
    [
        ("no mask", "wrong_mask", "softmax", "attention"),
        ("swapped", "wrong_layout", "q @ k", "attention"),
        ("scale", "wrong_scale", "scores / ", "attention"),
        ("interleaved", "wrong_layout", "q, k, v =", "attention.q"),
        ("no residual", "missing_op", "out.bias", "attention"),
    ],
)
def test_attention_that_is_spelled_out(fault, cause, line, counterpart):
    def build(model, args):
        layer = model.attention
        parts = (layer.k, layer.q, layer.v) if fault == "swapped" else (layer.q, layer.k, layer.v)
        weight, bias = torch.cat([p.weight for p in parts]), torch.cat([p.bias for p in parts])

        def run(x, kept):
            qkv = F.linear(x, weight, bias)
            qkv = qkv.view(5, 2, 3, 4).transpose(1, 2) if fault == "interleaved" else qkv.view(5, 3, 2, 4)
            q, k, v = qkv.permute(1, 2, 0, 3)
            scores = q @ k.mT
            scores = scores / (3 if fault == "scale" else 2)
            scores = scores if fault == "no mask" else scores.masked_fill(kept == 0, -torch.inf)
            y = (scores.softmax(-1) @ v).transpose(0, 1).flatten(1) @ layer.out.weight.T
            y = y + layer.out.bias
            return y if fault == "no residual" else x + y

        return run

    args = torch.randn(5, 8), torch.tensor([1, 1, 1, 0, 0])
    (culprit,) = numerics.diagnose(Masked().eval(), args, build=build).culprits
    assert (culprit.cause, culprit.counterpart, culprit.confirmed) == (cause, counterpart, True)
    assert line in code(culprit)


def test_a_missing_step_has_a_line_whatever_self_is_called():
    def change(model):
        model[0].__class__ = type(
            "Port", (Block,), {"forward": lambda s, x: x + s.down(s.act(s.up(s.norm(x))))}
        )

    (culprit,) = diagnosed(change, target=lambda: blocks(2)).culprits
    assert (culprit.module, "s.down(" in code(culprit)) == ("0", True)


def test_a_narrow_cast_is_confirmed():
    def change(model):
        model[0].act.forward = lambda x: F.gelu(x).bfloat16().float()

    assert places(diagnosed(change, target=lambda: blocks(1))) == [("0.act", "narrow_cast", True)]


def test_a_port_in_an_undeclared_dtype_is_told_to_declare_it():
    model, x = nn.Linear(8, 8).eval(), torch.randn(4, 8)
    weight, bias = model.weight.detach().bfloat16(), model.bias.detach().bfloat16()

    def by_columns(x):
        return sum(x.bfloat16()[:, [n]] @ weight.T[[n]] for n in range(8)) + bias

    assert "--dtype bfloat16" in "".join(numerics.diagnose(model, x, candidate=by_columns).notes)
