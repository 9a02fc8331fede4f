"""For each lint rule, code that breaks it beside a near miss, as functions of a (4, 8) tensor."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass(frozen=True)
class Pair:
    rule: str
    hit: object
    miss: object
    dtype: str = "float16"
    backend: str | None = None


class Weighted(nn.Module):
    def __init__(self, values, function=torch.mul):
        super().__init__()
        self.weight, self.function = nn.Parameter(torch.tensor(values)), function

    def forward(self, x):
        return self.function(x, self.weight)


def running_total(count):
    def total(x):
        result = x
        for _ in range(count):
            result = result + x.sin()
        return result

    return total


def residual(x):
    for _ in range(17):
        x = x + x.sin()
    return x


def scatter(accumulate):
    return lambda x: x.index_put((x[:, 0].long() * 0,), x, accumulate=accumulate)


def sized(x):
    return x.flatten()[: (torch.scalar_tensor(x.shape[0], dtype=torch.int64) * 2).item()]


def added_mask(share):
    def attend(x):
        mask = torch.zeros_like(x).masked_fill(x > 1, torch.finfo(x.dtype).min * share)
        return (x + mask).softmax(-1)

    return attend


def positions(count):
    return lambda x: torch.arange(count).to(x.dtype) * x[0, 0]


def rms(x, weight):
    return (x * weight).pow(2).mean(-1)


def spelled_softmax(x):
    e = (x - x.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True)


PAIRS = {
    "cast": Pair("f64-upcast", lambda x: x.double().sin(), lambda x: x.float().sin()),
    "by way of float32": Pair(
        "f64-upcast", lambda x: (x.float() * 2).double(), lambda x: x.new_ones(3, dtype=torch.float64)
    ),
    "dtype argument": Pair(
        "f64-upcast", lambda x: x.sum(dtype=torch.float64), lambda x: x.sum(dtype=torch.float32), "bfloat16"
    ),
    "promotion": Pair(
        "f64-upcast",
        lambda x: x * torch.arange(8, dtype=torch.float64),
        lambda x: x * torch.tensor(2.0, dtype=torch.float64),
    ),
    "detour": Pair("needless-f64", lambda x: x.double().sin().float(), lambda x: x.double().sin(), "float32"),
    "range": Pair(
        "needless-f64",
        lambda x: torch.arange(8, dtype=torch.float64).sin().float() * x,
        lambda x: torch.arange(8, dtype=torch.float32).sin() * x,
        "float32",
    ),
    "scatter": Pair("narrow-accumulation", scatter(True), scatter(False)),
    "chain": Pair("narrow-accumulation", running_total(16), residual),
    "narrowing dtype": Pair(
        "narrow-accumulation", lambda x: x.sum(dtype=torch.float16), lambda x: x.sum().half(), "float32"
    ),
    "device": Pair(
        "narrow-accumulation", lambda x: x.cumsum(-1), lambda x: x.float().cumsum(-1).half(), backend="cuda"
    ),
    "choice": Pair("narrow-accumulation", lambda x: x.mean(-1), lambda x: x @ x.T, backend="sim:tensorrt"),
    "size": Pair("zero-dim-arithmetic", sized, lambda x: x * ((x > 0).sum() * 2).item(), "float32"),
    "large weight": Pair("constant-overflow", Weighted([1.0] * 7 + [7e4]), Weighted([1.0] * 7 + [65519.0])),
    "large number": Pair("constant-overflow", lambda x: x + 7e4, lambda x: (x.float() + 7e4).log()),
    "small weight": Pair("constant-underflow", Weighted([1e-8] * 8), Weighted([1e-4] * 8)),
    "added": Pair("vanishing-epsilon", lambda x: (x.abs() + 1e-8).log(), lambda x: (x.abs() + 1e-6).log()),
    "normalize": Pair(
        "vanishing-epsilon", lambda x: F.normalize(x), lambda x: F.layer_norm(x, (8,), eps=1e-12)
    ),
    "clamped": Pair("vanishing-epsilon", lambda x: 1 / x.clamp(min=1e-9), lambda x: x.clamp(min=0).sqrt()),
    "one minus": Pair(
        "vanishing-epsilon",
        lambda x: (1 - x.clamp(max=1 - 1e-6)).log(),
        lambda x: (1 - x.clamp(max=1 - 1e-3)).log(),
    ),
    "fill": Pair(
        "mask-overflow",
        lambda x: (x + (1 - (x > 0).to(x.dtype)) * -1e9).softmax(-1),
        lambda x: x.masked_fill(x > 0, -torch.inf).softmax(-1),
    ),
    "cast fill": Pair(
        "mask-overflow",
        lambda x: x.float().masked_fill(x > 0, torch.finfo(torch.float32).min).to(x.dtype),
        lambda x: x.masked_fill(x > 0, torch.finfo(x.dtype).min),
        "bfloat16",
    ),
    "added fill": Pair("mask-overflow", added_mask(1), added_mask(0.5)),
    "positions": Pair("inexact-positions", positions(258), positions(257), "bfloat16"),
    "promoted positions": Pair(
        "inexact-positions",
        lambda x: torch.arange(4096)[:, None] * x[0],
        lambda x: torch.arange(0, 4096, 2)[:, None] * x[0],
    ),
    "indices": Pair(
        "inexact-positions",
        lambda x: x.repeat(1, 32).argmax(-1).to(torch.int8),
        lambda x: x.repeat(1, 16).argmax(-1).to(torch.int8),
        "float32",
    ),
    "double": Pair("backend-narrowing", lambda x: x.double().sin(), torch.sin, "float32", "sim:tensorrt"),
    "long": Pair(
        "backend-narrowing", lambda x: x.long() * 2**40, lambda x: x.long()[1:] * 2**20, "float32", "openvino"
    ),
    "division": Pair(
        "backend-narrowing",
        lambda x: (x.int() + 2**27) // 3,
        lambda x: (x.int() + 2**20) // 3,
        "float32",
        "openvino",
    ),
    "means": Pair(
        "cancelling-variance",
        lambda x: (x * x).mean(-1) - x.mean(-1) ** 2,
        lambda x: (x * x).mean(-1) - x.sin().mean(-1) ** 2,
        "float32",
    ),
    "sums": Pair(
        "cancelling-variance",
        lambda x: (x.square().sum(0) - x.sum(0) * x.sum(0) / 4) / 3,
        lambda x: (x - x.mean(0)).square().sum(0) / 3,
        "float32",
    ),
    "distances": Pair(
        "cancelling-variance",
        lambda x: torch.cdist(x, x + 1, compute_mode="use_mm_for_euclid_dist"),
        lambda x: torch.cdist(x.float(), x.float() + 1, compute_mode="use_mm_for_euclid_dist"),
    ),
    "softmax": Pair(
        "unfused-log", lambda x: x.softmax(-1)[:, 0].log(), lambda x: x.log_softmax(-1), "float32"
    ),
    "sigmoid": Pair(
        "unfused-log", lambda x: (1 - x.sigmoid()).log(), lambda x: (x.sigmoid() + 1e-3).log(), "float32"
    ),
    "spelled out": Pair(
        "unfused-log", lambda x: spelled_softmax(x).log(), lambda x: (x.exp() / 3).log(), "float32"
    ),
    "spelled sigmoid": Pair(
        "unfused-log", lambda x: (1 / (1 + (-x).exp())).log(), lambda x: (1 + x.exp()).log(), "float32"
    ),
    "gain": Pair("square-overflow", Weighted([1.0] * 7 + [400.0], rms), Weighted([1.0] * 7 + [200.0], rms)),
}
