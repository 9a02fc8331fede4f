"""Extremes, their places, and sorting."""

from collections.abc import Iterator

import torch

from .cases import Case, Check, call, each_case, single
from .inputs import INF, NAN, distinct, holding, integers, normal, quarters, transposed, uniform

X = distinct(4, 37, 5)
TIES = quarters(9, 67, limit=1)
NAN_ROWS = holding(distinct(4, 37), ((0, 0), NAN), ((1, 36), NAN), ((2, 5), INF), ((2, 9), -INF))


def _extremes(name: str, beyond: float) -> Iterator[Case]:
    """`beyond` is on the side of zero where a wrong initial value wins."""
    values, place, both = (getattr(torch, each) for each in (f"a{name}", f"arg{name}", name))
    one_sided = uniform(5, 37, low=beyond, high=2 * beyond)
    yield call(f"a{name}/dims", lambda x: (values(x, (0, 2)), values(x, -1, keepdim=True), values(x)), X)
    yield call(f"a{name}/one-sided", lambda x: values(x, 1), one_sided)
    yield call(f"a{name}/nan-inf", lambda x: values(x, 1), NAN_ROWS)
    yield call(f"arg{name}/dims", lambda x: (place(x, 1), place(x, 0, keepdim=True), place(x)), X)
    # PyTorch documents that the first of equal values wins.
    yield call(f"arg{name}/ties", lambda x: place(x, 1), TIES)
    yield single(f"arg{name}/nan-inf", lambda x: place(x, 1), NAN_ROWS)
    yield single(f"arg{name}/neighbours", lambda x: place(x, 1), uniform(9, 37, low=1, high=1.0002))
    yield call(f"{name}/dim", lambda x: both(x, 1, keepdim=True), X)
    yield single(f"{name}/ties", lambda x: both(x, 1), TIES)
    yield single(f"{name}/all", both, transposed(X))


CASES = [
    *_extremes("max", -20_000),
    *_extremes("min", 20_000),
    # CLIP finds the end of a prompt in this way.
    single(
        "argmax/token-ids",
        lambda x: x.argmax(-1),
        integers(4, 77, low=49_390, high=49_408, dtype=torch.int32),
    ),
    call("argmax/long-row", lambda x: x.argmax(-1), holding(normal(2, 4099), ((0, 4097), 9), ((1, 2049), 9))),
    call("sort/dim", lambda x: x.sort(1), X),
    call("sort/descending", lambda x: x.sort(descending=True), X),
    single("sort/stable", lambda x: x.sort(stable=True, dim=1, descending=True), TIES),
    single("sort/nan-inf", lambda x: x.sort(), NAN_ROWS),
    single("argsort/dim", lambda x: x.argsort(0), X),
    call("topk/largest", lambda x: x.topk(5, dim=1), X),
    single("topk/smallest", lambda x: x.topk(3, largest=False), X),
    single("topk/ties", lambda x: x.topk(12), TIES),
    single("median/even-length", lambda x: x.median(1), distinct(5, 12)),
    single("cummax/dim", lambda x: x.cummax(1), X),
]


@each_case(CASES)
def test_ordering(check_numerics: Check, case: Case, dtype: str) -> None:
    check_numerics(*case.sample(dtype), dtype=dtype)
