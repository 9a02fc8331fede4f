"""Faults that a harmless sample hides, written from the manual alone. Only their first score is held out.

Most are rebuilt from the public report that their docstring names. Each keeps a trigger that shows it in
plain PyTorch.

Check the cases: python -m benchmarks.unseen_faults
Score them: python -m benchmarks.exploring --set unseen_faults --calls 200 --random
"""

import math

import torch
import torch.nn.functional as F

from benchmarks.reported_faults import Pair, _check_all


def _with_backward(forward, backward):
    """A function of one tensor, whose gradient is `backward(x, upstream)`."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, upstream):
            return backward(*ctx.saved_tensors, upstream)

    return lambda x: Kernel.apply(x)


def _memory(x):
    """The elements of a dense tensor, in the order in which they are stored."""
    return x.as_strided((x.numel(),), (1,))


# Values


def half_turn_lost_on_the_axis():
    """https://github.com/apple/coremltools/pull/2769"""

    def kernel(is_above):
        def angle(y, x):
            turns = (is_above(y, 0) & (x < 0)).to(x.dtype) - ((y < 0) & (x < 0)).to(x.dtype)
            return torch.where(x == 0, y.sign() * math.pi / 2, (y / x).atan() + turns * math.pi)

        return angle

    def model(y, x):
        return torch.atan2(y + 0.0, x + 0.0)  # The sum turns -0 into 0.

    def trigger(f):
        return f(torch.zeros(4, 32), torch.randn(4, 32))

    return Pair(model, (torch.randn(4, 32), torch.randn(4, 32)), kernel(torch.gt), kernel(torch.ge), trigger)


def divergence_from_a_target_of_zero():
    """https://github.com/google-deepmind/optax/pull/473"""

    def model(logits, target):
        return F.kl_div(logits.log_softmax(-1), target, reduction="none").sum(-1)

    def faulty(logits, target):
        return (target * (target.log() - logits.log_softmax(-1))).sum(-1)

    def sound(logits, target):
        return (target * (target.where(target != 0, 1).log() - logits.log_softmax(-1))).sum(-1)

    def trigger(f):
        return f(torch.randn(8, 16), torch.eye(8, 16))

    return Pair(model, (torch.randn(8, 16), torch.randn(8, 16).softmax(-1)), faulty, sound, trigger)


def argmax_takes_the_last_of_a_tie():
    """https://github.com/pytorch/pytorch/issues/93630. PyTorch documents that the first is returned."""

    def places(x, elsewhere):
        return torch.arange(x.shape[-1]).where(x == x.amax(-1, keepdim=True), elsewhere)

    return Pair(
        lambda x: x.argmax(-1),
        (torch.randn(8, 32),),
        lambda x: places(x, -1).amax(-1),
        lambda x: places(x, x.shape[-1]).amin(-1),
        lambda f: f(torch.randn(8, 32).clamp(max=1)),
    )


def coordinates_reflected_only_once():
    """A sampler mirrors a coordinate at the border, and clamps one that is then still outside."""

    def sample(image, grid, mode="reflection"):
        return F.grid_sample(image, grid, padding_mode=mode, align_corners=True)

    def faulty(image, grid):
        return sample(image, grid.where(grid.abs() <= 1, 2 * grid.sign() - grid), "border")

    def sound(image, grid):
        return sample(image, grid.where(grid.abs() <= 1, ((grid - 1) % 4 - 2).abs() - 1), "border")

    def trigger(f):
        return f(torch.randn(1, 3, 8, 8), torch.rand(1, 6, 6, 2) * 10 - 5)

    return Pair(sample, (torch.randn(1, 3, 8, 8), torch.rand(1, 6, 6, 2) * 2 - 1), faulty, sound, trigger)


def gradient_of_a_product_by_division():
    """A backward divides the product by each factor, and gives 0 where the factor is 0."""

    def model(x):
        return x.prod(-1)

    def divided(x, upstream):
        return (upstream * x.prod(-1))[:, None] / x.where(x != 0, 1)

    def from_both_ends(x, upstream):
        def before(x):
            return F.pad(x, (1, 0), value=1.0)[:, :-1].cumprod(-1)

        return upstream[:, None] * before(x) * before(x.flip(-1)).flip(-1)

    def trigger(f):
        x = (torch.rand(8, 6) + 0.5).index_fill(1, torch.tensor(2), 0).requires_grad_()
        return torch.autograd.grad(f(x).sum(), x)[0]

    sides = (_with_backward(model, backward) for backward in (divided, from_both_ends))
    return Pair(model, (torch.randn(8, 6),), *sides, trigger, {"gradients": True})


# Masks and ids


def convolution_across_packed_documents():
    """https://github.com/huggingface/transformers/pull/46588"""
    taps = torch.randn(3, 8)

    def model(x, document):
        same = document[:, 1:] == document[:, :-1]
        one = F.pad(x[:, :-1] * same[..., None], (0, 0, 1, 0))
        two = F.pad(one[:, :-1] * same[..., None], (0, 0, 1, 0))
        return x * taps[2] + one * taps[1] + two * taps[0]

    def kernel(resets):
        def convolve(x, document):
            run = (document.diff(prepend=document[:, :1]) != 0).cumsum(1) * resets
            is_seen = F.pad(run, (2, 0)).unfold(1, 3, 1) == run[..., None]
            return (F.pad(x, (0, 0, 2, 0)).unfold(1, 3, 1) * is_seen[:, :, None] * taps.T).sum(-1)

        return convolve

    def trigger(f):
        return f(torch.randn(2, 12, 8), (torch.arange(12) // 4).expand(2, 12))

    args = torch.randn(2, 12, 8), torch.zeros(2, 12, dtype=torch.long)
    return Pair(model, args, kernel(False), kernel(True), trigger)


def first_id_of_a_shard_belongs_to_none():
    """A table is split in two, and the second shard tests `>` where it should test `>=`."""
    table = torch.nn.Embedding(1000, 8).requires_grad_(False)

    def kernel(is_second):
        def look_up(ids):
            first, second = table.weight.chunk(2)
            low, high = F.embedding(ids.clamp(max=499), first), F.embedding((ids - 500).clamp(min=0), second)
            return low * (ids < 500)[..., None] + high * is_second(ids, 500)[..., None]

        return look_up

    def trigger(f):
        return f(torch.arange(496, 504)[None])

    return Pair(table, (torch.randint(1000, (2, 12)),), kernel(torch.gt), kernel(torch.ge), trigger)


def mask_tiled_over_heads_in_the_wrong_order():
    """https://github.com/lucidrains/graph-transformer-pytorch/pull/2, where heads get another row's mask."""

    def model(x, mask):
        scores = (x @ x.mT / 4).masked_fill(~mask[:, None, None], -math.inf)
        return scores.softmax(-1) @ x

    def kernel(spread):
        def attend(x, mask):
            flat, bias = x.flatten(0, 1), torch.where(spread(mask, x.shape[1]), 0.0, -math.inf)
            return (torch.baddbmm(bias[:, None], flat, flat.mT, alpha=0.25).softmax(-1) @ flat).view(x.shape)

        return attend

    def trigger(f):
        return f(torch.randn(2, 4, 10, 16), torch.arange(10) < torch.tensor([[10], [4]]))

    faulty = kernel(lambda mask, heads: mask.repeat(heads, 1))
    sound = kernel(lambda mask, heads: mask.repeat_interleave(heads, 0))
    return Pair(
        model, (torch.randn(2, 4, 10, 16), torch.ones(2, 10, dtype=torch.bool)), faulty, sound, trigger
    )


def empty_sequence_shifts_the_later_ones():
    """A kernel marks where sequences start, and an empty one shares its mark with the next.

    https://github.com/areal-project/AReaL/issues/1103 shows how such offsets arise.
    """

    def model(x, offsets):
        if offsets[0] != 0 or offsets[-1] != len(x) or (offsets.diff() < 0).any():
            raise ValueError("The offsets must rise from 0 to the number of tokens.")
        return torch.stack([part.sum(0) for part in x.split(offsets.diff().tolist())])

    def kernel(accumulate):
        def pool(x, offsets):
            marks = torch.zeros(len(x) + 1, dtype=torch.long)
            marks.index_put_((offsets[1:-1],), torch.tensor(1), accumulate)
            return x.new_zeros(len(offsets) - 1, x.shape[1]).index_add(0, marks.cumsum(0)[:-1], x)

        return pool

    def trigger(f):
        return f(torch.randn(24, 8), torch.tensor([0, 5, 5, 18, 24]))

    args = torch.randn(24, 8), torch.tensor([0, 5, 11, 18, 24])
    return Pair(model, args, kernel(False), kernel(True), trigger)


def reverse_pass_starts_in_the_padding():
    """The reverse half of a bidirectional layer starts at the last place, whatever the row's length."""

    def valid(x, lengths):
        return (torch.arange(x.shape[1]) < lengths[:, None])[..., None]

    def model(x, lengths):
        return (x * valid(x, lengths)).flip(1).cumsum(1).flip(1)

    def faulty(x, lengths):
        return x.flip(1).cumsum(1).flip(1) * valid(x, lengths)

    def sound(x, lengths):
        return torch.ones(x.shape[1], x.shape[1]).triu() @ x.where(valid(x, lengths), 0)

    def trigger(f):
        return f(torch.randn(3, 10, 8), torch.tensor([10, 7, 4]))

    return Pair(model, (torch.randn(3, 10, 8), torch.full((3,), 10)), faulty, sound, trigger)


# Sizes


def same_padding_taken_as_symmetric():
    """https://github.com/vtjeng/MIPVerify.jl/pull/23"""
    weight = torch.randn(4, 3, 3, 3) / 5

    def model(x):
        return F.conv2d(F.pad(x, (x.shape[3] % 2, 1, x.shape[2] % 2, 1)), weight, stride=2)

    def sound(x):
        return F.conv2d(x, weight, padding=1)[..., 1 - x.shape[2] % 2 :: 2, 1 - x.shape[3] % 2 :: 2]

    def faulty(x):
        return F.conv2d(x, weight, stride=2, padding=1)

    return Pair(model, (torch.randn(1, 3, 15, 15),), faulty, sound, lambda f: f(torch.randn(1, 3, 16, 16)))


def height_taken_for_width():
    """Patches get their row from a division by the height. Like https://github.com/autogluon/autogluon/pull/438"""

    def model(x):
        return (x + torch.arange(x.shape[2])[:, None] / 8).flatten(2)

    def kernel(axis):
        return lambda x: x.flatten(2) + torch.arange(x.shape[2] * x.shape[3]) // x.shape[axis] / 8

    return Pair(
        model, (torch.randn(2, 3, 8, 8),), kernel(2), kernel(3), lambda f: f(torch.randn(2, 3, 6, 12))
    )


def chunk_shorter_than_the_convolution_state():
    """The old state is dropped where a chunk cannot fill it. Like https://github.com/fla-org/flash-linear-attention/pull/774"""

    def model(state, x):
        return torch.cat([state, x], -1)[..., -3:]

    def faulty(state, x):
        return F.pad(x, (3, 0))[..., -3:]

    def sound(state, x):
        return x[..., -3:].clone() if x.shape[-1] >= 3 else torch.cat([state[..., x.shape[-1] - 3 :], x], -1)

    def trigger(f):
        return f(torch.randn(2, 8, 3), torch.randn(2, 8, 2))

    return Pair(model, (torch.randn(2, 8, 3), torch.randn(2, 8, 16)), faulty, sound, trigger)


def axis_of_a_scale_guessed_from_its_length():
    """A scale is taken to be per row whenever it is as long as the batch."""
    scale = torch.rand(24) + 0.5

    def faulty(x):
        return x * (scale[:, None] if len(scale) == len(x) else scale)

    def sound(x):
        return (x.T * scale[:, None]).T

    return Pair(lambda x: x * scale, (torch.randn(4, 24),), faulty, sound, lambda f: f(torch.randn(24, 24)))


def split_product_drops_its_remainder():
    """A long inner dimension is split over four workers, who each take a quarter, rounded down."""

    def kernel(rounded):
        def product(a, b):
            if a.shape[1] < 512:
                return a @ b
            step = rounded(a.shape[1] / 4)
            return sum(a[:, i * step : (i + 1) * step] @ b[i * step : (i + 1) * step] for i in range(4))

        return product

    def trigger(f):
        return f(torch.randn(6, 515), torch.randn(515, 10))

    args = torch.randn(6, 64), torch.randn(64, 10)
    return Pair(lambda a, b: a @ b, args, kernel(math.floor), kernel(math.ceil), trigger)


# Layout and order


def output_written_with_the_strides_of_the_input():
    """https://github.com/pytorch/FBGEMM/pull/4796"""

    def kernel(strides_of):
        def activate(x):
            room = x.new_zeros(x.numel() + sum(n * step for n, step in zip(x.shape, x.stride(), strict=True)))
            out = room[: x.numel()].view(x.shape)
            places = torch.arange(len(room)).as_strided(x.shape, strides_of(x, out))
            room[places] = x * x.sigmoid()
            return out

        return activate

    def trigger(f):
        return f(torch.randn(4, 6, 48)[..., :16])

    faulty, sound = kernel(lambda x, out: x.stride()), kernel(lambda x, out: out.stride())
    return Pair(lambda x: F.silu(x), (torch.randn(4, 6, 16),), faulty, sound, trigger)


def one_operand_chooses_the_layout_of_both():
    """https://github.com/pytorch/pytorch/pull/64100"""

    def is_last(x):
        return x.is_contiguous(memory_format=torch.channels_last)

    def kernel(takes_fast_path):
        def reduce(x, y):
            if takes_fast_path(x, y):
                return (_memory(x) * _memory(y)).view(-1, x.shape[1]).sum(0)
            return (x.contiguous() * y.contiguous()).sum((0, 2, 3))

        return reduce

    def trigger(f):
        return f(torch.randn(2, 4, 6, 6), torch.randn(2, 4, 6, 6).to(memory_format=torch.channels_last))

    faulty = kernel(lambda x, y: x.shape == y.shape and x.is_contiguous() | is_last(x) and is_last(y))
    sound = kernel(lambda x, y: x.shape == y.shape and is_last(x) and is_last(y))
    args = torch.randn(2, 4, 6, 6), torch.randn(2, 4, 6, 6)
    return Pair(lambda x, y: (x * y).sum((0, 2, 3)), args, faulty, sound, trigger)


def padding_keeps_the_rows_of_a_larger_call():
    """https://github.com/sgl-project/sglang/pull/24401"""

    def kernel(clears):
        buffers = {}

        def replay(x):
            shape = (len(x) + -len(x) % 8, x.shape[1])
            static = buffers.setdefault(shape, torch.zeros(shape))
            static[: len(x)] = x
            if clears:
                static[len(x) :] = 0
            return static.square().sum(0)

        return replay

    def trigger(f):
        f(torch.randn(8, 16))
        return f(torch.randn(5, 16))

    return Pair(lambda x: x.square().sum(0), (torch.randn(6, 16),), kernel(False), kernel(True), trigger)


def next_call_overwrites_the_result():
    """https://github.com/pytorch/rl/pull/4269, which makes results outlast a replay."""

    def kernel(hand_over):
        buffers = {}
        return lambda x: hand_over(buffers.setdefault(x.shape, torch.empty(x.shape)).copy_(x.tanh()))

    def trigger(f):
        return torch.stack([f(torch.randn(4, 16)), f(torch.randn(4, 16))])

    return Pair(
        lambda x: x.tanh(), (torch.randn(4, 16),), kernel(lambda out: out), kernel(torch.clone), trigger
    )


def backward_takes_its_gradient_as_contiguous():
    """https://github.com/fla-org/flash-linear-attention/issues/1138"""

    def model(x):
        return x.sin()

    def faulty(x, upstream):
        stored = upstream.untyped_storage().nbytes() // upstream.element_size() - upstream.storage_offset()
        return x.cos() * F.pad(upstream.as_strided((stored,), (1,)), (0, x.numel() - stored)).view(x.shape)

    def sound(x, upstream):
        return x.cos() * _memory(upstream.contiguous()).view(x.shape)

    def trigger(f):
        x = torch.randn(4, 16, requires_grad=True)
        return torch.autograd.grad(f(x).sum(), x)[0]

    sides = (_with_backward(model, backward) for backward in (faulty, sound))
    return Pair(model, (torch.randn(4, 16),), *sides, trigger, {"gradients": True})


if __name__ == "__main__":
    _check_all("unseen_faults")
