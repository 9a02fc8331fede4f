"""Functions of one element: on ordinary values, where the plain formula fails, and on NaN and inf."""

import torch

from .cases import Case, Check, call, each_case, over, single
from .inputs import INF, NAN, Input, binades, by_dtype, floats, integers, normal, quarters, strided, uniform

N = 131  # A prime, so that a vectorised loop has a tail.
ORDINARY = normal(N, std=2)
TINY = by_dtype(binades(N, low=-24, high=-12), float16=binades(N, low=-13, high=-7))
HUGE = by_dtype(binades(N, low=60, high=100), float16=binades(N, low=9, high=13))
UNIT = uniform(N, low=-0.99, high=0.99)
POSITIVE = uniform(N, low=0.05, high=8)
SMALL_POSITIVE = by_dtype(
    binades(N, low=-100, high=-60, signed=False), float16=binades(N, low=-13, high=-7, signed=False)
)
LARGE_POSITIVE = by_dtype(
    binades(N, low=60, high=100, signed=False), float16=binades(N, low=9, high=13, signed=False)
)
NEAR_ONE = uniform(N, low=0.97, high=1.03)
BELOW_ONE = uniform(N, low=0.96, high=0.995)
BEFORE_OVERFLOW = by_dtype(uniform(N, low=80, high=88), float16=uniform(N, low=8, high=11))
BEFORE_UNDERFLOW = by_dtype(uniform(N, low=-80, high=-70), float16=uniform(N, low=-9, high=-6))
MANY_TURNS = uniform(N, low=-1000, high=1000)  # As in a timestep or rotary embedding.
SPECIAL = floats([NAN, INF, -INF, 0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0])

_LOG = {"ordinary": POSITIVE, "near_one": NEAR_ONE, "tiny": SMALL_POSITIVE, "huge": LARGE_POSITIVE}
_ROOT = {"ordinary": POSITIVE, "tiny": SMALL_POSITIVE, "huge": LARGE_POSITIVE}
_WHOLE = {"ordinary": ORDINARY, "tiny": TINY, "huge": HUGE}
_ROUNDING = {
    **_WHOLE,
    "ties": quarters(N, limit=6),
    # Adding 0.5 to these rounds, so `floor(x + 0.5)` is wrong on them.
    "last_fraction": by_dtype(
        floats([0.5 - 2**-25, 2**23 + 1, -(2**23) - 1, 2**22 + 0.5]),
        float16=floats([0.5 - 2**-12, 1025, -1025, 512.5]),
        bfloat16=floats([0.5 - 2**-9, 129, -129, 64.5]),
    ),
}
RANGES: dict[str, dict[str, Input]] = {
    "exp": {"ordinary": ORDINARY, "high": BEFORE_OVERFLOW, "low": BEFORE_UNDERFLOW},
    "expm1": {"ordinary": ORDINARY, "tiny": TINY, "high": BEFORE_OVERFLOW},
    "log": _LOG,
    "log2": _LOG,
    "log10": _LOG,
    "log1p": {"ordinary": POSITIVE, "tiny": TINY, "negative": uniform(N, low=-0.99, high=0)},
    "sqrt": _ROOT,
    "rsqrt": _ROOT,
    "reciprocal": _WHOLE,
    "sin": {"ordinary": ORDINARY, "tiny": TINY, "many_turns": MANY_TURNS},
    "cos": {"ordinary": ORDINARY, "tiny": TINY, "many_turns": MANY_TURNS},
    "tan": {
        "ordinary": uniform(N, low=-1.4, high=1.4),
        "tiny": TINY,
        "later": uniform(N, low=30.2, high=32.6),
    },
    "asin": {"ordinary": UNIT, "tiny": TINY, "edge": BELOW_ONE},
    "acos": {"ordinary": UNIT, "edge": BELOW_ONE},
    "atan": _WHOLE,
    "sinh": {"ordinary": ORDINARY, "tiny": TINY, "high": BEFORE_OVERFLOW},
    "cosh": {"ordinary": ORDINARY, "high": BEFORE_OVERFLOW},
    "tanh": _WHOLE,
    "asinh": _WHOLE,
    "acosh": {
        "ordinary": uniform(N, low=1.1, high=9),
        "edge": uniform(N, low=1, high=1.05),
        "huge": LARGE_POSITIVE,
    },
    "atanh": {"ordinary": UNIT, "tiny": TINY, "edge": BELOW_ONE},
    "erf": _WHOLE,
    "sigmoid": {"ordinary": ORDINARY, "wide": uniform(N, low=-20, high=20), "huge": HUGE},
    "abs": _WHOLE,
    "neg": _WHOLE,
    "sign": _WHOLE,
    "ceil": _ROUNDING,
    "floor": _ROUNDING,
    "round": _ROUNDING,
    "trunc": _ROUNDING,
}

CASES = [
    *(over(f"{name}/ranges", getattr(torch, name), **ranges) for name, ranges in RANGES.items()),
    *(single(f"{name}/nan-inf", getattr(torch, name), SPECIAL) for name in RANGES),
    over("erfc/ranges", torch.erfc, ordinary=ORDINARY, tail=uniform(N, low=2, high=2.7)),
    call("exp/strided", torch.exp, strided(normal(7, 26))),
    single("sqrt/integers", torch.sqrt, integers(N, high=1000)),
    single("abs/integers", lambda x: (x.abs(), -x, x.sign()), integers(N, low=-(2**30), high=2**30)),
    single("round/decimals", lambda x: torch.round(x, decimals=1), floats([0.12, 1.26, -3.44, 17.78, -0.97])),
]


@each_case(CASES)
def test_unary(check_numerics: Check, case: Case, dtype: str) -> None:
    check_numerics(*case.sample(dtype), dtype=dtype)
