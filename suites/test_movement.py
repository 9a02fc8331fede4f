"""Views, copies, joins and padding. They must keep every bit."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from .cases import Case, Check, aten, call, each_case, single
from .inputs import INF, NAN, by_dtype, channels_last, floats, integers, normal, strided, transposed

X = normal(3, 4, 5)
IMAGE, VOLUME = normal(2, 3, 5, 6), normal(1, 2, 4, 5, 6)
EXTREMES = by_dtype(
    floats([NAN, INF, -INF, 3e38, -3e38, 2e-38, 1 + 2**-23]), float16=floats([NAN, INF, -INF, 65504, 2**-14])
)


def _write_through_view(x: Tensor) -> Tensor:
    y = x.clone()
    y.transpose(0, 2)[1:4:2].mul_(2)
    return y


CASES = [
    call("permute/cycle", lambda x: x.permute(2, 0, 1), X),
    single("permute/negative-dims", lambda x: x.permute(0, -1, 1, -2), channels_last(IMAGE)),
    single("transpose/equal-sizes", lambda x: x.transpose(0, 2), normal(4, 4, 4)),
    call("view/inferred", lambda x: x.view(-1, 10), X),
    call("_unsafe_view/heads", lambda x: aten._unsafe_view(x, [3, 2, 2, 5]), X),
    single("reshape/transposed", lambda x: x.reshape(6, 10), transposed(X)),
    single("flatten/channels-last", lambda x: x.flatten(1), channels_last(IMAGE)),
    call("alias/ordinary", lambda x: aten.alias(x), X),
    call("clone/extremes", torch.clone, EXTREMES),
    call("clone/contiguous", lambda x: x.clone(memory_format=torch.contiguous_format), channels_last(IMAGE)),
    single("clone/channels-last", lambda x: x.clone(memory_format=torch.channels_last), IMAGE),
    single("clone/write-through-view", _write_through_view, X),
    call("as_strided/overlapping", lambda x: x.as_strided((4, 6), (3, 2), 5), X),
    call("resize_/smaller", lambda x: x.clone().resize_(2, 7), X),
    call("expand/new-dims", lambda x: x.expand(2, -1, 4, 5), normal(3, 1, 5)),
    call("repeat/new-dims", lambda x: x.repeat(2, 1, 3), normal(3, 2)),
    single("repeat_interleave/dim", lambda x: x.repeat_interleave(3, dim=1), X),
    call("squeeze/dims", lambda x: (x.squeeze(1), x.squeeze((1, -1)), x.squeeze(0)), normal(3, 1, 4, 1)),
    call("unsqueeze/ends", lambda x: (x.unsqueeze(0), x.unsqueeze(-1), x.unsqueeze(-3)), X),
    call("select/negative", lambda x: (x.select(1, 2), x.select(-1, -2)), X),
    call("slice/step", lambda x: x[1:, ::3, 1:-1:2], X),
    single("slice/past-the-ends", lambda x: (x[:, -9:2], x[:, 2:99], x[:, 3:1]), X),
    call("getitem/mixed", lambda x: x[None, -1, ..., 1:4], strided(normal(3, 4, 10))),
    call("diagonal/offset", lambda x: (x.diagonal(1, 1, 2), x.diagonal(-1, 2, 0)), X),
    call("flip/dims", lambda x: x.flip(0, -1), X),
    single("roll/dims", lambda x: (x.roll((1, -2), (0, 2)), x.roll(7)), X),
    single("tril/diagonal", lambda x: (x.tril(-1), x.triu(2)), X),
    single("unfold/step", lambda x: x.unfold(2, 3, 2), X),
    single(
        "pixel_shuffle/and-back",
        lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2)),
        normal(1, 8, 4, 6),
    ),
    call("cat/dim", lambda x, y: torch.cat((x, y, x), dim=-2), X, normal(3, 1, 5)),
    single("cat/mixed-layouts", lambda x, y: torch.cat((x, y), dim=1), channels_last(IMAGE), IMAGE),
    single("cat/empty-part", lambda x: torch.cat((x[:, :0], x), dim=1), X),
    single("cat/promotion", lambda x, y: torch.cat((x, y)), integers(4, high=9), normal(3)),
    single("stack/dim", lambda x, y: torch.stack((x, y), dim=-1), X, X),
    call("split/uneven", lambda x: x.split(2, dim=-1), X),
    call("split_with_sizes/dim", lambda x: x.split([1, 3], dim=1), X),
    single("chunk/fewer-than-asked", lambda x: x.chunk(4, dim=1), normal(2, 6)),
    single("unbind/dim", lambda x: x.unbind(1), X),
    call("select_scatter/dim", lambda x, y: x.select_scatter(y, 1, -1), X, normal(3, 5)),
    call("slice_scatter/step", lambda x, y: x.slice_scatter(y, 2, 1, 5, 2), X, normal(3, 4, 2)),
    call("constant_pad_nd/value", lambda x: aten.constant_pad_nd(x, [1, 2, 0, 3], -1.5), X),
    single("constant_pad_nd/negative", lambda x: aten.constant_pad_nd(x, [-1, 2, 1, -2]), X),
    call("reflection_pad1d/uneven", lambda x: aten.reflection_pad1d(x, [3, 1]), X),
    call("reflection_pad2d/uneven", lambda x: aten.reflection_pad2d(x, [1, 2, 3, 0]), IMAGE),
    call("reflection_pad3d/uneven", lambda x: aten.reflection_pad3d(x, [1, 2, 0, 1, 2, 1]), VOLUME),
    call("replication_pad2d/uneven", lambda x: aten.replication_pad2d(x, [1, 2, 3, 0]), IMAGE),
    call("replication_pad3d/uneven", lambda x: aten.replication_pad3d(x, [1, 2, 0, 1, 2, 1]), VOLUME),
    single("pad/value", lambda x: F.pad(x, (0, 1, 2, 0), value=0.25), IMAGE),
    *(
        single(f"pad/{mode}", partial(F.pad, pad=(2, 1, 0, 3), mode=mode), IMAGE)
        for mode in ("reflect", "replicate", "circular")
    ),
    single(
        "im2col/dilation", lambda x: F.unfold(x, (2, 3), dilation=(2, 1), padding=1, stride=(1, 2)), IMAGE
    ),
    call("native_dropout/not-training", lambda x: aten.native_dropout(x, 0.3, False), X),
    single("dropout/not-training", lambda x: F.dropout(x, 0.3, training=False), X),
]


@each_case(CASES)
def test_movement(check_numerics: Check, case: Case, dtype: str) -> None:
    check_numerics(*case.sample(dtype), dtype=dtype)
