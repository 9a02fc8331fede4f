"""Sums, means, variances, products and scans, from a few elements to millions."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .cases import HALVES, SINGLE, Case, Check, aten, call, each_case, single
from .inputs import (
    INF,
    NAN,
    Input,
    by_dtype,
    channels_last,
    holding,
    integers,
    mask,
    normal,
    strided,
    transposed,
    uniform,
)

Dims = tuple[int, ...] | None

# The name says what each layout provokes. Values are scaled so that every result fits float16.
LAYOUTS: dict[str, tuple[Input, Dims]] = {
    "short-rows": (normal(7, 13), (1,)),
    "columns": (normal(1031, 17), (0,)),
    "split-dims": (normal(5, 6, 7, 9), (0, 2)),
    "strided": (strided(transposed(normal(130, 64))), (-1,)),
    "offset-rows": (normal(16, 512, mean=100, std=2), (-1,)),
    "long-rows": (uniform(3, 20_011), (1,)),
}
NAN_ROWS = holding(normal(4, 40), ((0, 3), NAN), ((1, 39), NAN))
INF_ROWS = holding(normal(4, 40), ((0, 3), INF), ((1, 39), -INF), ((2, 0), INF), ((2, 17), -INF))
X = normal(3, 33, 5)
FAR_FROM_ZERO = by_dtype(normal(16, 257, mean=1000), bfloat16=normal(16, 257, mean=100))
# Terms of one size all round the same way in a narrow sum.
FLAT_ROWS = normal(3, 20_011, mean=1.1, std=0.01)
NEAR_ONE = uniform(37, 7, low=0.5, high=2)


def _reduce(op: str, dims: Dims, **options: Any) -> Callable[[Tensor], Any]:
    return lambda x: getattr(torch, op)(x, dim=dims, **options)


def _moments() -> Iterator[Case]:
    for op in ("sum", "mean", "var_mean"):
        for name, (values, dims) in LAYOUTS.items():
            yield call(f"{op}/{name}", _reduce(op, dims), values)
        yield single(f"{op}/keepdim", _reduce(op, (1,), keepdim=True), X)
        yield single(f"{op}/nan-rows", _reduce(op, (1,)), NAN_ROWS)
        yield call(f"{op}/float64", _reduce(op, (0,)), normal(1031, 17), dtypes=("float64",))
    for op in ("var", "std"):
        for name in ("short-rows", "offset-rows", "long-rows"):
            yield call(f"{op}/{name}", _reduce(op, (1,)), LAYOUTS[name][0])
    for op in ("var", "std", "var_mean"):
        for correction in (0, 2):
            yield single(
                f"{op}/correction-{correction}", _reduce(op, (1,), correction=correction), normal(9, 6)
            )
    yield call("sum/millions", _reduce("sum", None), uniform(2, 1024, 1024, low=-0.04, high=0.08), heavy=True)
    # Adding these one by one in float32 loses a thousandth of the mean.
    large = uniform(3, 4, 256, 1024, low=100, high=200)
    yield call("mean/large-offset", _reduce("mean", None), large, heavy=True)
    yield call("var/large-offset", _reduce("var", None), large, dtypes=SINGLE, heavy=True)


CASES = [
    *_moments(),
    call("sum/all", torch.sum, uniform(37, 41)),
    call("sum/flat-rows", _reduce("sum", (1,)), FLAT_ROWS, dtypes=HALVES),
    call("mean/flat-rows", _reduce("mean", (1,)), FLAT_ROWS, dtypes=HALVES),
    call("sum/inf-rows", _reduce("sum", (1,)), INF_ROWS),
    call("sum/channels-last", _reduce("sum", (2, 3)), channels_last(normal(2, 5, 9, 7))),
    # The result does not fit float16 unless the dtype is honoured.
    call("sum/dtype", _reduce("sum", (1,), dtype=torch.float32), uniform(3, 999, high=300), dtypes=HALVES),
    single("sum/empty-dim", lambda x: x[:, :0].sum(1) + x[:, 0], normal(3, 4)),
    single("sum/booleans", _reduce("sum", (1,)), mask(3, 999)),
    single("sum/int32-widens", _reduce("sum", (1,)), integers(3, 99, high=2**31, dtype=torch.int32)),
    call("mean/all", torch.mean, uniform(37, 41)),
    # The sum does not fit float16, and the mean does.
    call("mean/large-sum", _reduce("mean", (1,)), uniform(5, 999, low=100, high=900)),
    call("mean/dtype", _reduce("mean", (1,), dtype=torch.float32), X, dtypes=HALVES),
    call("var/unbiased-flag", lambda x: (aten.var.dim(x, [1], False), aten.var.dim(x, [0], True, True)), X),
    single("var/far-from-zero", _reduce("var", (1,)), normal(16, 257, mean=3000)),
    call("var/correction-offset", _reduce("var", (1,), correction=0), FAR_FROM_ZERO),
    single("var_mean/far-from-zero", _reduce("var_mean", (1,), correction=0), FAR_FROM_ZERO),
    call("var/large-squares", _reduce("var", (1,)), normal(5, 257, std=150)),
    call(
        "var_mean/groups",
        _reduce("var_mean", (2, 3), correction=0, keepdim=True),
        normal(2, 8, 4, 64, mean=3),
    ),
    call("prod/all", torch.prod, uniform(2, 3, low=0.5, high=2)),
    call("prod/dim", lambda x: x.prod(1, keepdim=True), holding(NEAR_ONE, ((0, 5), 0), ((1, 2), -1.5))),
    single("prod/integers", lambda x: x.prod(0), integers(9, 5, low=5, high=30, dtype=torch.int32)),
    call("cumsum/dim", lambda x: x.cumsum(1), X),
    call("cumsum/long", lambda x: x.cumsum(-1), uniform(2, 4099)),
    call("cumsum/dtype", lambda x: x.cumsum(0, dtype=torch.float32), uniform(999, high=300), dtypes=HALVES),
    single("cumsum/nan-inf", lambda x: x.cumsum(1), INF_ROWS),
    single("cumsum/booleans", lambda x: x.cumsum(1), mask(3, 300)),
    call("cumprod/dim", lambda x: x.cumprod(1), NEAR_ONE),
    call("logsumexp/large", lambda x: x.logsumexp(1), normal(7, 67, mean=120, std=5)),
    single("logsumexp/inf-rows", lambda x: x.logsumexp(1), holding(INF_ROWS, (1, -INF))),
    call("vector_norm/large-squares", lambda x: torch.linalg.vector_norm(x, dim=1), normal(7, 67, std=300)),
    single(
        "vector_norm/orders", lambda x: [torch.linalg.vector_norm(x, p, dim=1) for p in (0, 1, 3, INF)], X
    ),
]


@each_case(CASES)
def test_reduction(check_numerics: Check, case: Case, dtype: str) -> None:
    check_numerics(*case.sample(dtype), dtype=dtype)
