"""Conversions between dtypes, which round to the nearest even float and truncate to integers."""

from collections.abc import Callable

import torch
from torch import Tensor

from .cases import HALVES, Case, Check, aten, call, each_case, single
from .inputs import INF, NAN, Input, binades, floats, integers, mask, normal, quarters, transposed, uniform

X = normal(7, 19, std=30)


def _to(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    return lambda x: x.to(dtype)


def _ties(bits: int) -> Input:
    """Values halfway between neighbours in a format of `bits` significant bits, and just off halfway."""
    halfway = [1 + odd * 2.0**-bits for odd in (1, 3, 5, 7)]
    return floats([sign * (x + off) for x in halfway for off in (0, 2**-23, -(2**-23)) for sign in (1, -1)])


CASES = [
    single("to/float16", _to(torch.float16), X),
    single("to/bfloat16", _to(torch.bfloat16), X),
    single("to/float16-ties", _to(torch.float16), _ties(11)),
    single("to/bfloat16-ties", _to(torch.bfloat16), _ties(8)),
    single("to/float16-overflow", _to(torch.float16), floats([65504, 65519, 65520, -1e5, INF, NAN, 1])),
    single("to/float16-subnormals", _to(torch.float16), binades(67, low=-24, high=-14)),
    single("to/bfloat16-nan-inf", _to(torch.bfloat16), floats([NAN, INF, -INF, 3e38, 1e-30, 1])),
    # A compiler that removes the pair of casts changes what the program means.
    single("to/float16-and-back", lambda x: x.half().float(), X),
    single("to/bfloat16-and-back", lambda x: x.bfloat16().float(), X),
    call("to/float32", _to(torch.float32), binades(67, low=-14, high=15), dtypes=HALVES),
    single("to/float64", _to(torch.float64), X),
    call("to/int32", _to(torch.int32), quarters(67, limit=9)),
    call("to/int64", _to(torch.int64), X),
    call("to/uint8", _to(torch.uint8), uniform(67, high=255)),
    call("to/bool", _to(torch.bool), floats([0, -0.0, 0.25, -0.25, 256, NAN, INF])),
    single("to/int64-and-back", lambda x: x.long().float(), X),
    call("to/from-integers", lambda x, y: x.to(y.dtype) * y, integers(67, low=-5000, high=5000), normal(1)),
    call("to/from-booleans", lambda x, y: x.type_as(y) * y, mask(67), normal(1)),
    single("to/from-uint8", lambda x: x.float() / 255, integers(67, high=256, dtype=torch.uint8)),
    single(
        "to/narrower-integers",
        lambda x: (x.to(torch.int8), x.to(torch.uint8)),
        integers(67, low=-999, high=999),
    ),
    call("_to_copy/float32", lambda x: aten._to_copy(x, dtype=torch.float32), transposed(X)),
    single("_to_copy/float16", lambda x: aten._to_copy(x, dtype=torch.float16), X),
    single(
        "_to_copy/channels-last",
        lambda x: aten._to_copy(x, memory_format=torch.channels_last),
        normal(2, 3, 4, 5),
    ),
    call("copy/broadcast", lambda x, y: aten.copy(x, y), X, normal(19)),
    single("copy/to-integers", lambda x, y: aten.copy(x, y), integers(7, 19, high=9), X),
]


@each_case(CASES)
def test_cast(check_numerics: Check, case: Case, dtype: str) -> None:
    check_numerics(*case.sample(dtype), dtype=dtype)
