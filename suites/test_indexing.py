"""Gathers, scatters and embeddings, with negative and repeated indices."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .cases import Case, Check, aten, call, each_case, layer, single
from .inputs import NAN, fixed, holding, integers, mask, normal, permutations, quarters, transposed, uniform

X, CUBE, TABLE = normal(5, 7), normal(4, 5, 6), normal(11, 6)
UNIQUE, REPEATED, SOURCE = permutations(5, 7, 4), integers(5, 9, high=4), normal(5, 9)
BAGS = TABLE, integers(12, high=11), fixed([0, 3, 3, 8])


def _reduce(how: str, include_self: bool) -> Callable[..., Tensor]:
    return lambda x, index, source: x.scatter_reduce(1, index, source, how, include_self=include_self)


def _bag(**options: Any) -> Callable[..., Tensor]:
    return lambda table, index, offsets: F.embedding_bag(index, table, offsets, **options)


def _assign(x: Tensor, flags: Tensor) -> Tensor:
    y = x.clone()
    y[flags] = 0.5
    return y


CASES = [
    call("index/negative", lambda x, i: x[i], CUBE, integers(2, 3, low=-4, high=4)),
    call("index/broadcast", lambda x, i, j: x[:, i, j], CUBE, integers(3, 1, high=5), integers(2, high=6)),
    # Indices that are not side by side put their dimension first.
    single("index/apart", lambda x, i, j: x[i, :, j], CUBE, integers(5, high=4), integers(5, high=6)),
    single("index/int32", lambda x, i: x[:, i], transposed(X), integers(9, high=5, dtype=torch.int32)),
    single("index/mask", lambda x, flags: x[flags], X, mask(5, 7)),
    call(
        "_unsafe_index/rows-and-columns",
        lambda x, i, j: aten._unsafe_index(x, [None, None, i, j]),
        normal(1, 2, 4, 5),
        integers(8, 1, high=4),
        integers(10, high=5),
    ),
    call("index_select/dim", lambda x, i: x.index_select(1, i), CUBE, integers(8, high=5)),
    single("index_select/0-d", lambda x, i: x.index_select(-1, i), CUBE, fixed(4)),
    call("gather/dim", lambda x, i: x.gather(1, i), X, integers(5, 9, high=7)),
    single("gather/smaller-index", lambda x, i: x.gather(-2, i), CUBE, integers(2, 7, 3, high=5)),
    call("embedding/ordinary", F.embedding, integers(2, 7, high=11), TABLE),
    # The padding row only has no gradient. It is looked up like any other.
    single("embedding/padding-idx", partial(F.embedding, padding_idx=2), fixed([2, 0, 10, 2]), TABLE),
    # These indices are not whole numbers of a 16-bit float.
    layer("embedding/large-table", lambda: nn.Embedding(4099, 2), integers(33, low=2049, high=4099)),
    call("_embedding_bag/sum", lambda *inputs: aten._embedding_bag(*inputs)[0], *BAGS),
    call("embedding_bag/mean", _bag(mode="mean"), *BAGS),
    single("embedding_bag/max", _bag(mode="max"), *BAGS),
    single("embedding_bag/padding-idx", _bag(padding_idx=2), TABLE, fixed([2, 1, 5, 2, 7]), fixed([0, 3])),
    single("embedding_bag/last-offset", _bag(include_last_offset=True), *BAGS[:2], fixed([0, 5, 12])),
    single(
        "embedding_bag/weights",
        lambda table, i, offsets, w: F.embedding_bag(i, table, offsets, mode="sum", per_sample_weights=w),
        *BAGS,
        normal(12),
    ),
    call("index_put/rows", lambda x, i, y: x.index_put((i,), y), X, fixed([3, -1, 0]), normal(3, 7)),
    call(
        "index_put/accumulate",
        lambda x, i, y: x.index_put((i,), y, accumulate=True),
        X,
        fixed([1, 4, 1, 0, 1, 4]),
        normal(6, 7),
    ),
    single("index_put/mask", _assign, X, mask(5, 7)),
    call("index_add/alpha", lambda x, i, y: x.index_add(1, i, y, alpha=0.5), X, integers(9, high=7), SOURCE),
    single("index_copy/dim", lambda x, i, y: x.index_copy(1, i, y), X, fixed([6, 0, 2]), normal(5, 3)),
    call("scatter/source", lambda x, i, y: x.scatter(1, i, y), X, UNIQUE, normal(5, 4)),
    single("scatter/larger-source", lambda x, i, y: x.scatter(-1, i, y), X, UNIQUE, SOURCE),
    call("scatter/value", lambda x, i: x.scatter(1, i, -2.5), X, UNIQUE),
    call("scatter_add/repeated", lambda x, i, y: x.scatter_add(1, i, y), X, REPEATED, SOURCE),
    single(
        "scatter_add/crowded",
        lambda x, i, y: x.scatter_add(0, i, y),
        normal(8),
        integers(2048, high=8),
        uniform(2048),
    ),
    call("scatter_reduce/sum", _reduce("sum", True), X, REPEATED, SOURCE),
    *(
        single(f"scatter_reduce/{how}", _reduce(how, True), X, REPEATED, SOURCE)
        for how in ("prod", "mean", "amax", "amin")
    ),
    *(
        single(f"scatter_reduce/{how}-without-self", _reduce(how, False), X, REPEATED, SOURCE)
        for how in ("sum", "mean", "amax")
    ),
    call("masked_scatter/broadcast", torch.masked_scatter, X, mask(7), normal(40)),
    call("nonzero/floats", torch.nonzero, holding(quarters(5, 7, limit=1), ((0, 0), NAN), ((1, 1), -0.0))),
    single("one_hot/classes", lambda i: F.one_hot(i, 7), integers(2, 5, high=6)),
    call(
        "col2im/overlapping",
        lambda x: F.fold(x, (5, 6), (2, 3), dilation=(2, 1), padding=1, stride=(1, 2)),
        normal(2, 12, 15),
    ),
]


@each_case(CASES)
def test_indexing(check_numerics: Check, case: Case, dtype: str) -> None:
    check_numerics(*case.sample(dtype), dtype=dtype)
