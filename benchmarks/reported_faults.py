"""Faults that a harmless sample hides. Their first score guided changes to `explore`.

Most are rebuilt from the public report that their docstring names. Each keeps a trigger that shows it in
plain PyTorch.

Check the cases: python -m benchmarks.reported_faults
Score them: python -m benchmarks.exploring --set reported_faults --calls 200 --random
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.exploring import pairs_in


@dataclass(frozen=True)
class Pair:
    """The fields of `hidden_faults.Pair`, and a trigger."""

    model: Any
    args: tuple
    faulty: Any
    sound: Any
    trigger: Callable
    """Calls the function that it is given, and returns a tensor in which the fault shows."""
    options: dict = field(default_factory=dict)


def _narrowed(function, dtype):
    """A kernel that reads and writes `dtype`, and computes in float32."""
    return lambda *args: function(*(a.to(dtype).float() if a.is_floating_point() else a for a in args)).to(
        dtype
    )


def _qkv(length=12, width=16):
    return tuple(torch.randn(2, length, width) for _ in range(3))


def _scores(q, k):
    return q @ k.mT / math.sqrt(q.shape[-1])


def _attention(q, k, v):
    return _scores(q, k).softmax(-1) @ v


def _rotated(x, angles):
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)


def _rotated_as_complex(x, angles):
    turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


def _frequencies(x, base=10000.0):
    half = x.shape[-1] // 2
    return base ** -(torch.arange(half, dtype=x.dtype) / half)


# Values


def softcap_never_applied():
    """https://github.com/sgl-project/sgl-kernel-xpu/pull/491"""

    def model(q, k, v):
        return (50 * (_scores(q, k) / 50).tanh()).softmax(-1) @ v

    def sound(q, k, v):
        scores = torch.einsum("bid,bjd->bij", q, k) * (0.02 * q.shape[-1] ** -0.5)
        return (scores.tanh() * 50).log_softmax(-1).exp() @ v

    return Pair(
        model,
        _qkv(),
        _narrowed(_attention, torch.bfloat16),
        _narrowed(sound, torch.bfloat16),
        lambda f: f(*((8 * t).bfloat16().float() for t in _qkv())),
        {"dtype": torch.bfloat16},
    )


def running_maximum_from_a_finite_floor():
    """https://github.com/flashinfer-ai/flashinfer/pull/4401"""

    def kernel(floor):
        def run(q, k, v):
            raw = q @ k.mT
            weights = ((raw - raw.amax(-1, keepdim=True).clamp(min=floor)) * q.shape[-1] ** -0.5).exp()
            return weights @ v / weights.sum(-1, keepdim=True).clamp(min=1e-30)

        return run

    def trigger(f):
        q, k, v = _qkv()
        return f(q + 64, k - 64, v)

    return Pair(_attention, _qkv(), kernel(-5e4), kernel(-math.inf), trigger)


def scale_after_a_float16_product():
    """https://github.com/philipturner/metal-flash-attention/issues/8"""

    def faulty(q, k, v):
        return ((q.half() @ k.half().mT) * q.shape[-1] ** -0.5).softmax(-1) @ v.half()

    def trigger(f):
        q, _, v = _qkv(width=64)
        return f(40 * q, 40 * q, v)

    sound = _narrowed(F.scaled_dot_product_attention, torch.float16)
    return Pair(_attention, _qkv(width=64), faulty, sound, trigger, {"dtype": torch.float16})


def block_of_zeros_has_no_scale():
    """https://github.com/intel/auto-round/issues/1908"""

    def model(x):
        blocks = x.unflatten(-1, (-1, 32))
        signs = blocks.sign()
        scale = (blocks * signs).sum(-1, keepdim=True) / signs.square().sum(-1, keepdim=True).clamp(min=1)
        return (signs * scale).flatten(-2)

    def kernel(guarded):
        def run(x):
            blocks = x.reshape(*x.shape[:-1], -1, 32)
            scale = blocks.abs().sum(-1, keepdim=True) / (blocks != 0).sum(-1, keepdim=True)
            quantised = blocks.sign() * scale
            return (torch.where(blocks == 0, 0, quantised) if guarded else quantised).reshape(x.shape)

        return run

    return Pair(
        model,
        (torch.randn(6, 96),),
        kernel(False),
        kernel(True),
        lambda f: f(F.pad(torch.randn(6, 64), (0, 32))),
    )


def _scan(x, step):
    state, states = torch.zeros_like(x[:, 0]), []
    for t in range(x.shape[1]):
        state = (-step[:, t].abs()).exp() * state + x[:, t]
        states.append(state)
    return torch.stack(states, 1)


def _scan_by_doubling(x, step):
    decay, shift = (-step.abs()).exp(), 1
    while shift < x.shape[1]:
        x = x + decay * F.pad(x[:, :-shift], (0, 0, shift, 0))
        decay = decay * F.pad(decay[:, :-shift], (0, 0, shift, 0), value=1)
        shift *= 2
    return x.clone()


def scan_that_divides_by_its_decay():
    """https://github.com/MzeroMiko/VMamba/issues/132"""

    def faulty(x, step):
        decay = (-step.abs()).cumsum(1).exp()
        return decay * (x / decay).cumsum(1)

    return Pair(
        _scan,
        (torch.randn(2, 16, 8), 0.1 * torch.rand(2, 16, 8)),
        faulty,
        _scan_by_doubling,
        lambda f: f(torch.randn(2, 16, 8), 20 * torch.rand(2, 16, 8)),
    )


def zero_order_hold_without_expm1():
    """A state-space kernel takes exp(z) - 1, which cancels for a short step."""

    def model(step, x):
        return torch.expm1(-step.abs()) * x

    def sound(step, x):
        half = (step.abs() / 2).tanh()
        return -2 * half / (1 + half) * x

    return Pair(
        model,
        (0.5 + torch.rand(4, 32), torch.randn(4, 32)),
        lambda step, x: ((-step.abs()).exp() - 1) * x,
        sound,
        lambda f: f(1e-7 * torch.rand(4, 32), torch.randn(4, 32)),
    )


# Masks and ids


def ignored_labels_in_the_mean():
    """https://github.com/ROCm/TransformerEngine/pull/336"""

    def kernel(count):
        def run(logits, labels):
            valid = labels != -100
            losses = -logits.log_softmax(-1).gather(1, (labels * valid)[:, None])[:, 0]
            return torch.where(valid, losses / count(valid), 0).sum()

        return run

    return Pair(
        lambda logits, labels: F.cross_entropy(logits, labels),
        (torch.randn(12, 20), torch.randint(20, (12,))),
        kernel(torch.numel),
        kernel(torch.sum),
        lambda f: f(torch.randn(4, 20), torch.tensor([-100, -100, 3, 7])),
    )


def padding_slot_wraps_to_the_last():
    """https://github.com/vllm-project/vllm/issues/43810"""

    def model(cache, new, slots):
        spare = torch.cat([cache, cache[:1]])
        return spare.index_put((torch.where(slots < 0, len(cache), slots),), new)[:-1]

    def faulty(cache, new, slots):
        return cache.index_put((slots,), new)

    def sound(cache, new, slots):
        cache = cache.clone()
        cache[slots[slots >= 0]] = new[slots >= 0]
        return cache

    tensors = torch.randn(16, 8), torch.randn(4, 8)
    return Pair(
        model,
        (*tensors, torch.tensor([4, 5, 6, 9])),
        faulty,
        sound,
        lambda f: f(*tensors, torch.tensor([4, 5, 6, -1])),
    )


def first_tile_wholly_masked():
    """https://github.com/flashinfer-ai/flashinfer/pull/4401, where -inf is taken from -inf."""

    def model(q, k, v, mask):
        return _scores(q, k).masked_fill(~mask[:, None], -math.inf).softmax(-1) @ v

    def kernel(start):
        def run(q, k, v, mask):
            scores = _scores(q, k).masked_fill(~mask[:, None], -math.inf)
            top, total, out = torch.tensor(start), 0, 0
            for tile, values in zip(scores.split(16, -1), v.split(16, 1), strict=True):
                new = torch.maximum(top, tile.amax(-1, keepdim=True))
                weights, kept = (tile - new).exp(), (top - new).exp()
                top, total = new, total * kept + weights.sum(-1, keepdim=True)
                out = out * kept + weights @ values
            return out / total

        return run

    mask = torch.arange(40) < torch.tensor([[40], [22]])
    faulty, sound = kernel(-math.inf), kernel(torch.finfo(torch.float32).min)
    return Pair(model, (*_qkv(40), mask), faulty, sound, lambda f: f(*_qkv(40), mask.flip(1)))


def mean_of_an_empty_bag():
    """https://github.com/pytorch/pytorch/issues/4169"""
    model = torch.nn.EmbeddingBag(30, 8, mode="mean")
    table = model.weight.detach().clone()

    def kernel(least):
        def run(ids, offsets):
            bags = ids.tensor_split(offsets.tolist())[1:]
            return torch.stack([table[bag].sum(0) / max(len(bag), least) for bag in bags])

        return run

    ids = torch.randint(30, (14,))
    return Pair(
        model,
        (ids, torch.tensor([0, 3, 7, 12])),
        kernel(0),
        kernel(1),
        lambda f: f(ids, torch.tensor([0, 3, 3, 12])),
    )


def positions_through_bfloat16():
    """https://github.com/huggingface/transformers/pull/29285"""

    def model(x, positions):
        return _rotated(x, positions[..., None] * _frequencies(x))

    def kernel(dtype):
        def run(x, positions):
            return _rotated_as_complex(x, positions.to(dtype).float()[..., None] * _frequencies(x))

        return _narrowed(run, torch.bfloat16)

    return Pair(
        model,
        (torch.randn(2, 12, 16), torch.arange(12).repeat(2, 1)),
        kernel(torch.bfloat16),
        kernel(torch.float32),
        lambda f: f(torch.randn(2, 12, 16), 3000 + torch.arange(12).repeat(2, 1)),
        {"dtype": torch.bfloat16},
    )


def expert_over_its_capacity():
    """A dispatch buffer holds twice an expert's fair share of tokens, and drops the rest."""
    weights = torch.randn(4, 8, 8) / 3

    def model(x, experts):
        return torch.einsum("ti,tio->to", x, weights.to(x.dtype)[experts])

    def kernel(capacity):
        def run(x, experts):
            out = x.new_zeros(len(x), 8)
            for expert, weight in enumerate(weights):
                rows = (experts % 4 == expert).nonzero()[: capacity(len(x)), 0]
                out[rows] = x[rows] @ weight
            return out

        return run

    return Pair(
        model,
        (torch.randn(32, 8), torch.randperm(32) % 4),
        kernel(lambda tokens: max(tokens // 2, 8)),
        kernel(lambda tokens: tokens),
        lambda f: f(torch.randn(32, 8), torch.full((32,), 2)),
    )


def gradient_reaches_the_padding_row():
    """A fused embedding's backward forgets `padding_idx`."""

    def model(table, ids):
        return F.embedding(ids, table, padding_idx=1)

    def sound(table, ids):
        rows = table[ids]
        return torch.where(ids[..., None] == 1, rows.detach(), rows)

    def trigger(f):
        table = torch.randn(50, 8, requires_grad=True)
        return torch.autograd.grad(f(table, torch.tensor([[7, 9, 1, 1]])).sum(), table)[0]

    args = torch.randn(50, 8), torch.randint(3, 50, (2, 10))
    return Pair(model, args, lambda table, ids: table[ids], sound, trigger, {"gradients": True})


# Sizes


def router_sees_256_experts():
    """https://github.com/kekzl/imp/pull/2056"""
    return Pair(
        lambda logits: logits.topk(2).values.softmax(-1),
        (torch.randn(6, 64),),
        lambda logits: logits[:, :256].sort(descending=True).values[:, :2].softmax(-1),
        lambda logits: logits.sort(descending=True).values[:, :2].softmax(-1),
        lambda f: f(torch.randn(6, 512)),
    )


def overhanging_window_counted_in_full():
    """https://github.com/pytorch/pytorch/issues/183528"""

    def sums(x):
        height, width = x.shape[-2:]
        padded = F.pad(x, (0, 1 - width % 2, 0, 1 - height % 2))
        return padded.unfold(-2, 3, 2).unfold(-2, 3, 2).sum((-1, -2))

    return Pair(
        torch.nn.AvgPool2d(3, 2, padding=1, ceil_mode=True),
        (torch.randn(2, 3, 9, 9),),
        lambda x: sums(F.pad(x, (1, 1, 1, 1))) / 9,
        lambda x: sums(F.pad(x, (1, 1, 1, 1))) / sums(F.pad(torch.ones_like(x), (1, 1, 1, 1), value=1)),
        lambda f: f(torch.randn(2, 3, 4, 4)),
    )


def tile_padding_over_real_rows():
    """https://github.com/tenstorrent/tt-metal/issues/52671"""

    def model(cache, new):
        return torch.cat([cache[:, 1:], new[:, None]], 1)

    def sound(cache, new):
        out = cache.roll(-1, 1)
        out[:, -1] = new
        return out

    def faulty(cache, new):
        out = sound(cache, new)
        if len(new) > 32:
            out[: -len(new) % 32, -1] = 0
        return out

    args = torch.randn(8, 4, 6), torch.randn(8, 6)
    return Pair(model, args, faulty, sound, lambda f: f(torch.randn(40, 4, 6), torch.randn(40, 6)))


def state_lost_between_chunks():
    """https://github.com/state-spaces/mamba/issues/641"""

    def faulty(x, step):
        return torch.cat(list(map(_scan_by_doubling, x.split(64, 1), step.split(64, 1))), 1)

    def inputs(length):
        return torch.randn(2, length, 8), 0.2 * torch.rand(2, length, 8)

    return Pair(_scan, inputs(10), faulty, _scan_by_doubling, lambda f: f(*inputs(80)))


# Layouts and aliasing


def second_pass_drops_a_stride():
    """https://github.com/ModelTC/LightLLM/issues/1467"""

    def kernel(read):
        return lambda x: read(x) / (x.square().sum(-1, keepdim=True) / x.shape[-1] + 1e-6).sqrt()

    return Pair(
        lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-6),
        (torch.randn(6, 32),),
        kernel(lambda x: x.as_strided(x.shape, (x.stride(0), 1))),
        kernel(torch.Tensor.contiguous),
        lambda f: f(torch.randn(32, 6).T),
    )


def scalar_read_from_the_start_of_its_storage():
    """https://github.com/pytorch/pytorch/issues/191929"""
    return Pair(
        lambda x, coefficient: x * coefficient,
        (torch.randn(4, 16), torch.tensor(0.7)),
        lambda x, coefficient: x * coefficient.as_strided((), (), 0),
        lambda x, coefficient: coefficient.expand_as(x) * x,
        lambda f: f(torch.randn(4, 16), torch.tensor([9.0, 2.0, 7.0])[1]),
    )


def contiguous_taken_for_a_copy():
    """A kernel works in place on `x.transpose(1, 2).contiguous()`, which is `x` itself for one token."""

    def trigger(f):
        x = torch.randn(2, 1, 4, 8)
        f(x)
        return x

    return Pair(
        lambda x: x.transpose(1, 2) * 0.125,
        (torch.randn(2, 6, 4, 8),),
        lambda x: x.transpose(1, 2).contiguous().mul_(0.125),
        lambda x: x.transpose(1, 2).clone(memory_format=torch.contiguous_format).div_(8),
        trigger,
    )


def result_aliases_the_updated_input():
    """https://github.com/pytorch/pytorch/issues/195451"""

    def model(parameter, update):
        new = parameter + update
        parameter.copy_(new)
        return new

    def trigger(f):
        parameter = torch.randn(4, 8)
        f(parameter, torch.randn(4, 8)).mul_(0.5)
        return parameter

    return Pair(
        model,
        (torch.randn(4, 8), torch.randn(4, 8)),
        lambda parameter, update: parameter.add_(update),
        lambda parameter, update: parameter.add_(update).clone(),
        trigger,
    )


# Earlier calls


def frequencies_stay_stretched():
    """https://github.com/huggingface/transformers/pull/46624"""

    def angles(x, longest):
        base = 10000.0 * max(1, 2 * longest / 32 - 1)
        return torch.arange(x.shape[1], dtype=x.dtype)[:, None] * _frequencies(x, base)

    longest = 0

    def faulty(x):
        nonlocal longest
        longest = max(longest, x.shape[1])
        return _rotated_as_complex(x, angles(x, longest))

    def trigger(f):
        f(torch.randn(2, 200, 16))
        return f(torch.randn(2, 12, 16))

    return Pair(
        lambda x: _rotated(x, angles(x, x.shape[1])),
        (torch.randn(2, 12, 16),),
        faulty,
        lambda x: _rotated_as_complex(x, angles(x, x.shape[1])),
        trigger,
    )


def scales_cached_by_address():
    """https://github.com/flashinfer-ai/flashinfer/pull/3932, in its review: a write goes unseen."""
    cache = {}

    def faulty(x, scale):
        key = scale.data_ptr(), scale.shape, scale.stride()
        if key not in cache:
            # Holding the tensor keeps its address from being used again, so the fault never comes by chance.
            cache[key] = scale, scale / 6
        return x * cache[key][1]

    def trigger(f):
        x, scale = torch.randn(4, 16), 1 + torch.rand(16)
        f(x, scale)
        return f(x, scale.mul_(2))

    return Pair(
        lambda x, scale: x * scale / 6,
        (torch.randn(4, 16), 1 + torch.rand(16)),
        faulty,
        lambda x, scale: x * (scale / 6),
        trigger,
    )


def _error(pair, side, use):
    """The relative L2 distance of one side from the model."""
    results = []
    for function in (pair.model, side):
        torch.manual_seed(1)
        results.append(use(function).detach().double())
    expected, actual = results
    assert expected.shape == actual.shape
    assert expected.isfinite().all()
    return ((actual - expected).norm() / expected.norm()).nan_to_num(math.inf, math.inf).item()


def _check(make):
    torch.manual_seed(0)
    pair = make()
    uses = (lambda f: f(*copy.deepcopy(pair.args))), pair.trigger
    *right, wrong = (_error(pair, side, use) for use in uses for side in (pair.sound, pair.faulty))
    print(f"{make.__name__}: right to {max(right):.1e}, and the trigger is off by {wrong:.2g}")
    assert max(right) < {torch.float16: 2e-3, torch.bfloat16: 1e-2}.get(pair.options.get("dtype"), 1e-5), (
        right
    )
    assert wrong > 0.05


def _check_all(module):
    for make in pairs_in(module).values():
        _check(make)


if __name__ == "__main__":
    _check_all("reported_faults")
