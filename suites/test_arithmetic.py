"""Arithmetic on two operands: scalars, broadcasting, promotion and rounding modes."""

from collections.abc import Callable
from functools import partial

import torch

from .cases import HALVES, Case, Check, aten, call, each_case, single
from .inputs import (
    INF,
    NAN,
    binades,
    by_dtype,
    channels_last,
    fixed,
    floats,
    integers,
    mask,
    normal,
    quarters,
    transposed,
    uniform,
)

X, ROW = normal(5, 13), normal(13)
DIVISOR = binades(13, low=-2, high=2)
DIVIDEND, STEP = quarters(5, 13, limit=12), quarters(13, zero=False)
WHOLE, NONZERO = integers(6, 6, low=-50, high=50), fixed([-7, -2, -1, 1, 3, 8])
_SPECIAL = [NAN, INF, -INF, 0.0, 1.0, -2.0, 0.5]
DOWN, ACROSS = floats([[each] for each in _SPECIAL]), floats(_SPECIAL)

DIVISIONS: dict[str, Callable[..., torch.Tensor]] = {
    "div-floor": partial(torch.div, rounding_mode="floor"),
    "div-trunc": partial(torch.div, rounding_mode="trunc"),
    "remainder": torch.remainder,
    "fmod": torch.fmod,
}

CASES = [
    call("add/broadcast", torch.add, normal(5, 1, 7), normal(3, 1)),
    call("add/alpha", lambda x, y: torch.add(x, y, alpha=0.75), X, ROW),
    call("add/scalar", lambda x: (x + 0.3, aten.add.Scalar(x, 1.5, 2)), X),
    call("add/mixed-layouts", torch.add, channels_last(normal(2, 3, 5, 5)), transposed(normal(2, 3, 5, 5))),
    call("add/float32-operand", lambda x, y: x + y.float(), X, ROW, dtypes=HALVES),
    call("add/integer-operand", torch.add, X, integers(13, high=9)),
    single("add/large-integers", torch.add, integers(13, low=2**53, high=2**60), integers(13, high=9)),
    single("add/uint8-wraps", torch.add, *[integers(31, high=256, dtype=torch.uint8)] * 2),
    call("sub/alpha", lambda x, y: torch.sub(x, y, alpha=3), X, ROW),
    call("sub/scalar", lambda x: (1 - x, aten.sub.Scalar(x, 1.5, 2)), X),
    call("sub/cancellation", torch.sub, *[normal(67, mean=100)] * 2),
    single("rsub/alpha", lambda x, y: torch.rsub(x, y, alpha=2), X, ROW),
    call("mul/broadcast", torch.mul, X, ROW),
    call("mul/scalar", lambda x: (x * 0.18215, aten.mul.Scalar(x, -3)), X),
    # The scalar is out of float16's range, and the product is not.
    call("mul/large-scalar", lambda x: x * 1e5, uniform(67, low=-0.5, high=0.5)),
    call("mul/mask", torch.mul, X, mask(5, 13)),
    single("mul/integers", torch.mul, *[integers(13, low=-40_000, high=40_000, dtype=torch.int32)] * 2),
    call("div/broadcast", torch.div, X, DIVISOR),
    call("div/scalar", lambda x: (x / 7, aten.div.Scalar(x, -0.3)), X),
    # The divisor's reciprocal is subnormal.
    call(
        "div/huge",
        torch.div,
        *[by_dtype(binades(67, low=126, high=127), float16=binades(67, low=14, high=15))] * 2,
    ),
    single("div/integers", torch.div, WHOLE, NONZERO),
    *(
        case
        for name, function in DIVISIONS.items()
        for case in (
            call(f"{name}/signs", function, DIVIDEND, STEP),
            single(f"{name}/integers", function, WHOLE, NONZERO),
            single(f"{name}/large-integers", function, integers(6, low=2**25, high=2**30), NONZERO),
        )
    ),
    call("div-floor/scalar", lambda x: aten.div.Scalar_mode(x, -2, rounding_mode="floor"), DIVIDEND),
    single("div-trunc/scalar", lambda x: aten.div.Scalar_mode(x, 2, rounding_mode="trunc"), DIVIDEND),
    single("floor_divide/integers", lambda x, y: x // y, WHOLE, NONZERO),
    call("remainder/scalar", lambda x: (x % 1.5, x % -2), DIVIDEND),
    call("fmod/scalar", lambda x: torch.fmod(x, -1.5), DIVIDEND),
    single("fmod/large-quotient", torch.fmod, uniform(67, low=1e5, high=1e6), uniform(67, low=1, high=2)),
    call("pow/tensors", torch.pow, uniform(5, 13, low=0.2, high=4), ROW),
    call("pow/whole-exponents", lambda x: (x**2, x**3, x**-1, x**-2, x**0), DIVISOR),
    call("pow/fractions", lambda x: (x**0.5, x**-0.5, x**1.7), uniform(67, low=0.1, high=30)),
    call("pow/scalar-base", lambda x: torch.pow(10000.0, x), uniform(67)),
    call("pow/negative-base", torch.pow, uniform(5, 1, low=-3, high=-0.5), floats([-2, -1, 0, 1, 2, 3])),
    single("pow/integers", lambda x: x**3, integers(31, low=-1200, high=1200)),
    call("atan2/quadrants", torch.atan2, X, ROW),
    single("atan2/axes", torch.atan2, floats([0, 0, 1, -1, 0]), floats([1, -1, 0, 0, 0])),
    single("atan2/out", lambda x, y: torch.atan2(x, y, out=torch.empty_like(x)), X, ROW),
    call("maximum/broadcast", torch.maximum, X, ROW),
    call("minimum/broadcast", torch.minimum, X, ROW),
    call("clamp/scalars", lambda x: (x.clamp(-0.5, 1.25), x.clamp(min=0.25), x.clamp(max=0)), X),
    call("clamp/tensors", torch.clamp, X, uniform(13, low=-1, high=0), uniform(5, 1)),
    single("clamp/crossed-limits", lambda x: x.clamp(1, -1), X),
    single("clamp/nan-inf", lambda x: x.clamp(-1, 1), ACROSS),
    call("lerp/weights", torch.lerp, X, X, uniform(13)),
    call("addcmul/value", lambda x, y, z: torch.addcmul(x, y, z, value=0.5), X, X, ROW),
    single("logaddexp/large", torch.logaddexp, *[normal(67, mean=200, std=3)] * 2),
    *(
        call(f"{name}/nan-inf", getattr(torch, name), DOWN, ACROSS, dtypes=("float32", "float16"))
        for name in ("add", "mul", "div", "pow", "maximum", "minimum")
    ),
]


@each_case(CASES)
def test_arithmetic(check_numerics: Check, case: Case, dtype: str) -> None:
    check_numerics(*case.sample(dtype), dtype=dtype)
