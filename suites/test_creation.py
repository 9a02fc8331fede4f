"""Ranges and constants. Each is joined to an input, since some runtimes refuse a graph that has none."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .cases import (
    DTYPES,
    SINGLE,
    Case,
    Check,
    aten,
    call,
    each_case,
    single,
)
from .inputs import (
    INF,
    NAN,
    fixed,
    floats,
    integers,
    normal,
)


def _made(id: str, make: Callable[..., Tensor], dtypes: tuple[str, ...] = DTYPES) -> Case:
    return call(id, lambda x: torch.cat((x, make(dtype=x.dtype).flatten())), floats([1]), dtypes=dtypes)


def _counted(id: str, make: Callable[..., Tensor], dtype: torch.dtype = torch.int64) -> Case:
    return single(id, lambda x: torch.cat((x, make(dtype=dtype).flatten())), fixed([1], dtype))


def _timestep_embedding(steps: Tensor, like: Tensor) -> Tensor:
    frequencies = torch.exp(-math.log(10000) * torch.arange(16, dtype=torch.float32) / 16)
    angles = steps[:, None].float() * frequencies
    return torch.cat((angles.cos(), angles.sin()), dim=-1).to(like.dtype) + like


X = normal(3, 5)

CASES = [
    _made("arange/end", partial(torch.arange, 77)),
    _made("arange/start", partial(torch.arange, -3, 12)),
    _made("arange/fraction", partial(torch.arange, 0.5, 7.3, 0.25)),
    _made("arange/descending", partial(torch.arange, 10, -4.1, -0.7)),
    # Adding the step again and again drifts, and stalls in 16 bits.
    _made("arange/long", partial(torch.arange, 0, 409.55, 0.1)),
    _made("arange/past-whole-numbers", partial(torch.arange, 4099)),
    _made("arange/empty", partial(torch.arange, 3, 3), SINGLE),
    _counted("arange/int64", partial(torch.arange, 2, 50, 7)),
    _counted("arange/int64-descending", partial(torch.arange, 981, 0, -20)),
    _counted("arange/int64-large", partial(torch.arange, 2**40, 2**40 + 9)),
    _counted("arange/int32", partial(torch.arange, -5, 6, 2), torch.int32),
    single(
        "arange/inferred-dtype", lambda x: (x + torch.arange(5), x + torch.arange(5.0)), integers(5, high=9)
    ),
    call("arange/timestep-embedding", _timestep_embedding, fixed([1, 21, 501, 981]), normal(32)),
    _made("linspace/unit", partial(torch.linspace, 0, 1, 50)),
    _made("linspace/descending", partial(torch.linspace, 3.5, -10, 37)),
    _made("linspace/noise-schedule", partial(torch.linspace, 0.00085**0.5, 0.012**0.5, 1000)),
    _made("linspace/long", partial(torch.linspace, -1, 1, 4099)),
    _made("linspace/one-step", partial(torch.linspace, 2, 5, 1), SINGLE),
    _made("linspace/two-steps", partial(torch.linspace, 2, 5, 2), SINGLE),
    _counted("linspace/int64", partial(torch.linspace, -10, 11, 9)),
    _made("full/fraction", partial(torch.full, (2, 3), 0.1)),
    _made("full/infinity", partial(torch.full, (3,), -INF)),
    _made("full/lowest", lambda dtype: torch.full((3,), torch.finfo(dtype).min, dtype=dtype)),
    _counted("full/int64-large", partial(torch.full, (3,), 2**53 + 1)),
    _counted("full/bool", partial(torch.full, (3,), True), torch.bool),
    _made("scalar_tensor/fraction", partial(torch.scalar_tensor, -2.7)),
    _made("eye/wide", partial(torch.eye, 3, 5), SINGLE),
    call("full_like/fraction", lambda x: x * torch.full_like(x, 1.7), X),
    single("full_like/dtype", lambda x: x * torch.full_like(x, 2.7, dtype=torch.int32), X),
    single(
        "zeros_like/nan-inf", lambda x: (torch.zeros_like(x), torch.ones_like(x), -x), floats([NAN, INF, 1])
    ),
    call("fill/scalar", lambda x: x + aten.fill.Scalar(x, 0.375), X),
    # What `empty` holds is undefined, so only its shape and dtype reach the output.
    call("empty/filled", lambda x: x + aten.fill.Scalar(torch.empty(3, 5, dtype=x.dtype), 2), X),
    call(
        "empty_strided/filled", lambda x: aten.copy(torch.empty_strided((3, 5), (1, 3), dtype=x.dtype), x), X
    ),
]


@each_case(CASES)
def test_creation(check_numerics: Check, case: Case, dtype: str) -> None:
    check_numerics(*case.sample(dtype), dtype=dtype)
