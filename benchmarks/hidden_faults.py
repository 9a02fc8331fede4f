"""Faults that their sample does not show, each with a sound twin. The explorer was built on these.

Each function gives a `Pair`. A side is a callable that stands in for the model, or `compare`'s options.
"""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


@dataclass(frozen=True)
class Pair:
    """A model and its harmless sample, with something wrong and something right to hold against it."""

    model: Any
    args: tuple
    faulty: Any
    sound: Any
    options: dict = field(default_factory=dict)
    """For both."""


def _softmax(x):
    return x.softmax(-1)


def _tiled_softmax(x, fill=-math.inf, shifts=True):
    tile = F.pad(x, (0, -x.shape[-1] % 32), value=fill)
    powers = (tile - tile.amax(-1, keepdim=True) if shifts else tile).exp()
    return (powers / powers.sum(-1, keepdim=True))[..., : x.shape[-1]]


def softmax_padded_with_zeros():
    return Pair(_softmax, (torch.randn(4, 64),), lambda x: _tiled_softmax(x, fill=0.0), _tiled_softmax)


def softmax_with_no_maximum():
    return Pair(_softmax, (torch.randn(4, 64),), lambda x: _tiled_softmax(x, shifts=False), _tiled_softmax)


def softmax_on_assumed_strides():
    def faulty(x):
        return _tiled_softmax(x.as_strided(x.shape, (x.shape[1], 1)))

    return Pair(_softmax, (torch.randn(4, 64),), faulty, _tiled_softmax)


def variance_in_one_pass():
    def faulty(x):
        mean = x.mean(-1, keepdim=True)
        return (x - mean) * ((x * x).mean(-1, keepdim=True) - mean * mean + 1e-5).rsqrt()

    def sound(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()

    return Pair(lambda x: F.layer_norm(x, x.shape[-1:]), (torch.randn(4, 48),), faulty, sound)


def epsilon_outside_the_root():
    def norm(x):
        return x * (x.square().mean(-1, keepdim=True) + 1e-8).rsqrt()

    def faulty(x):
        return x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-8)

    return Pair(norm, (torch.randn(4, 32),), faulty, lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-8))


def pooling_padded_with_zeros():
    def pool(fill):
        return lambda x: F.max_pool2d(F.pad(x, (1, 1, 1, 1), value=fill), 3, 1)

    return Pair(nn.MaxPool2d(3, 1, 1), (torch.rand(1, 2, 8, 8),), pool(0.0), pool(-math.inf))


def softplus_as_written():
    def sound(x):
        return x.clamp(min=0) + (-x.abs()).exp().log1p()

    return Pair(nn.Softplus(), (torch.randn(4, 16),), lambda x: x.exp().log1p(), sound)


def tanh_by_exponentials():
    layer = nn.Linear(16, 16)

    def faulty(x):
        power = torch.expm1(2 * layer(x))
        return power / (power + 2)

    return Pair(nn.Sequential(layer, nn.Tanh()), (torch.randn(4, 16),), faulty, lambda x: layer(x).tanh())


def normalising_a_zero_row():
    def sound(x):
        return x / x.norm(dim=-1, keepdim=True).clamp(min=1e-12)

    return Pair(F.normalize, (torch.randn(4, 16),), lambda x: x / x.norm(dim=-1, keepdim=True), sound)


def last_token_by_counting():
    """It takes the padding to be on the right."""

    def last(hidden, mask):
        return hidden[torch.arange(len(hidden)), (mask * torch.arange(mask.shape[1])).argmax(1)]

    def faulty(hidden, mask):
        return hidden[torch.arange(len(hidden)), mask.sum(1) - 1]

    def sound(hidden, mask):
        return hidden[torch.arange(len(hidden)), mask.shape[1] - 1 - mask.flip(1).argmax(1)]

    return Pair(last, (torch.randn(2, 9, 8), torch.ones(2, 9, dtype=torch.int64)), faulty, sound)


def table_without_its_last_row():
    table = nn.Embedding(500, 8)
    ids = torch.randint(400, (2, 12))
    return Pair(table, (ids,), lambda ids: table(ids.clamp(max=498)), lambda ids: table.weight[ids])


def repeated_ids_overwrite():
    def total(values, ids):
        return torch.zeros(40, 4).index_add(0, ids, values)

    def written(accumulates):
        return lambda values, ids: torch.zeros(40, 4).index_put((ids,), values, accumulates)

    return Pair(total, (torch.randn(12, 4), torch.randperm(40)[:12]), written(False), written(True))


def division_that_truncates():
    def divided(mode):
        return lambda n: torch.div(n, 7, rounding_mode=mode)

    return Pair(lambda n: n // 7, (torch.randint(100, (4, 8)),), divided("trunc"), divided("floor"))


def integers_through_float32():
    return Pair(
        lambda n: n * 3 + 1,
        (torch.randint(1000, (16,)),),
        lambda n: (n.float() * 3 + 1).long(),
        lambda n: n + n + n + 1,
    )


def rounding_half_away():
    def faulty(x):
        return (x + 0.5).floor()

    return Pair(torch.round, (3 * torch.randn(64),), faulty, lambda x: x.double().round().float())


def causal_mask_from_the_bottom():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def written(from_bottom):
        def run(q, k, v):
            rows, columns = q.shape[-2], k.shape[-2]
            allowed = torch.ones(rows, columns).tril(max(columns - rows, 0) * from_bottom).bool()
            return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~allowed, -math.inf).softmax(-1) @ v

        return run

    return Pair(attend, tuple(torch.randn(1, 2, 12, 8) for _ in range(3)), written(True), written(False))


def window_past_its_setting():
    class Local(nn.Module):
        def __init__(self, window):
            super().__init__()
            self.window = window

        def forward(self, x):
            gap = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
            return ((gap >= 0) & (gap < self.window)).float() @ x

    return Pair(Local(300), (torch.randn(1, 10, 4),), Local(301), Local(300))


def table_kept_from_the_first_call():
    def ramp(x):
        return x * torch.linspace(0, 1, x.shape[-1])

    def builder(keeps):
        def build(model, args):
            held = {}

            def run(x):
                if not held or len(held["ramp"]) < x.shape[-1] or not keeps:
                    held["ramp"] = torch.linspace(0, 1, x.shape[-1])
                return x * held["ramp"][: x.shape[-1]]

            return run

        return {"build": build}

    return Pair(ramp, (torch.randn(2, 16),), builder(True), builder(False))


def write_to_an_aliased_argument():
    def step(state, change):
        state.add_(change)
        return state * change

    def faulty(state, change):
        before = change.clone()
        return state.add_(before) * before

    return Pair(step, (torch.randn(4, 8), torch.randn(4, 8)), faulty, lambda a, b: a.copy_(a + b) * b)


def statistics_over_the_batch():
    def centred(x):
        return x - x.mean((1, 2), keepdim=True)

    def sound(x):
        return x - x.flatten(1).mean(1)[:, None, None]

    return Pair(centred, (torch.randn(1, 6, 10),), lambda x: x - x.mean(), sound)


def squares_in_float16():
    model = nn.Sequential(nn.Linear(32, 32), nn.RMSNorm(32, eps=1e-6)).eval()
    half = copy.deepcopy(model).half()

    def norm(dtype):
        def run(x):
            hidden = half[0](x.half()).to(dtype)
            return (hidden * (hidden.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).half()

        return run

    return Pair(model, (torch.randn(8, 32),), norm(torch.half), norm(torch.float), {"dtype": "float16"})


def backward_past_a_clamp():
    def builder(masks):
        class Clamp(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                context.save_for_backward(x)
                return x.clamp(-30, 30)

            @staticmethod
            def backward(context, gradient):
                return gradient * (context.saved_tensors[0].abs() <= 30) if masks else gradient

        return Clamp.apply

    return Pair(
        lambda x: x.clamp(-30, 30), (torch.randn(4, 8),), builder(False), builder(True), {"gradients": True}
    )


def acosh_on_inductor():
    """Inductor's vectorised acosh overflows inside, in torch 2.13."""

    def distance(x):
        return torch.acosh(1.5 + x.abs())

    return Pair(distance, (torch.randn(4, 16),), {"backends": "inductor"}, {"backends": "cpu"})
