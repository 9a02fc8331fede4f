"""Comparisons, selection, and boolean and bitwise ops. All of them are exact."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .cases import Case, Check, call, each_case, single
from .inputs import INF, NAN, floats, holding, integers, mask, normal, quarters, uniform

TIES = holding(quarters(5, 13, limit=1), ((0, 0), NAN), ((1, 1), INF), ((2, 2), -INF), ((3, 3), -0.0))
ROW = holding(quarters(13, limit=1), (1, INF), (3, 0.0), (5, NAN))
BITS = integers(5, 13, low=-(2**31), high=2**31, dtype=torch.int32)
FLAGS = mask(5, 13)
RARE = holding(mask(4, 5, 6, share=0.05), (0, False), ((1, 1), True))
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _with_tensor_and_scalar(name: str, scalar: float) -> Callable[[Tensor, Tensor], Any]:
    return lambda x, y: (getattr(torch, name)(x, y), getattr(torch, name)(x, scalar))


CASES = [
    *(call(f"{name}/ties-nan-inf", _with_tensor_and_scalar(name, 0.25), TIES, ROW) for name in COMPARISONS),
    single("eq/large-integers", torch.eq, *[integers(31, low=2**53, high=2**53 + 3)] * 2),
    single("lt/integer-and-fraction", lambda x: (x < 2.5, x >= -1.5), integers(31, low=-4, high=5)),
    single("gt/neighbours", torch.gt, *[uniform(67, low=1, high=1 + 2**-21)] * 2),
    call("isnan/nan-inf", torch.isnan, TIES),
    call("isinf/nan-inf", lambda x: (x.isinf(), x.isfinite()), TIES),
    call("nan_to_num/values", lambda x: x.nan_to_num(0.5, 8, -4), TIES),
    # A product with the mask would spread the NaN of the side that is not chosen.
    call("where/nan-inf", torch.where, FLAGS, TIES, ROW),
    call("where/scalar", lambda flags, x: torch.where(flags, x, -1.5), mask(5, 1), normal(5, 13)),
    call("masked_fill/infinity", lambda x, flags: x.masked_fill(flags, -INF), normal(5, 13), mask(13)),
    *(
        case
        for name in ("and", "or", "xor")
        for case in (
            single(f"bitwise_{name}/integers", _with_tensor_and_scalar(f"bitwise_{name}", -86), BITS, BITS),
            single(f"bitwise_{name}/booleans", getattr(torch, f"bitwise_{name}"), FLAGS, mask(13)),
            single(f"logical_{name}/booleans", getattr(torch, f"logical_{name}"), FLAGS, mask(13)),
            single(f"logical_{name}/floats", getattr(torch, f"logical_{name}"), TIES, ROW),
        )
    ),
    single("bitwise_not/integers-and-booleans", lambda x, flags: (~x, ~flags), BITS, FLAGS),
    single("logical_not/floats-and-booleans", lambda x, y: (x.logical_not(), y.logical_not()), TIES, FLAGS),
    single("shift/negative", lambda x: (x >> 3, x << 2), integers(31, low=-1000, high=1000)),
    single("any/dims", lambda x: (x.any(), x.any(1), x.any((0, 2), keepdim=True)), RARE),
    call("any/floats", lambda x: x.any(1), floats([[0, 0], [0, 0.25], [1, -1], [NAN, 0]])),
    single("all/dims", lambda x: (x.all(), x.all(2, keepdim=True)), mask(4, 5, 6, share=0.9)),
]


@each_case(CASES)
def test_logic(check_numerics: Check, case: Case, dtype: str) -> None:
    check_numerics(*case.sample(dtype), dtype=dtype)
