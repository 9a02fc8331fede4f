"""Matrix products and distances."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from .cases import HALVES, Case, Check, aten, call, each_case, layer, single
from .inputs import INF, NAN, binades, holding, integers, normal, strided, transposed, uniform

A, B, BIAS = normal(13, 37), normal(37, 11), normal(11)
LEFT, RIGHT = normal(3, 7, 19), normal(3, 19, 5)
POINTS = normal(7, 9)

CASES = [
    call("mm/odd-sizes", torch.mm, A, B),
    call("mm/tiles", torch.mm, normal(64, 128), normal(128, 64)),
    call("mm/transposed", torch.mm, transposed(normal(37, 13)), strided(normal(37, 22))),
    # Terms of one sign, so that a narrow accumulator stalls.
    call("mm/long", torch.mm, uniform(5, 4099), uniform(4099, 6)),
    call("mm/long-cancelling", torch.mm, normal(5, 4099), normal(4099, 6)),
    call("mm/one-term", torch.mm, normal(13, 1), normal(1, 11)),
    call("mm/uneven-rows", lambda x, scale, y: (x * scale) @ y, A, binades(13, 1, low=-8, high=8), B),
    # The partial sums do not fit float16, and the result does.
    call(
        "mm/large-partial-sums",
        torch.mm,
        uniform(5, 128, low=40, high=60),
        lambda data: torch.cat([uniform(64, 6, low=low, high=low + 20)(data) for low in (40, -55)]),
    ),
    call("mm/nan-inf", torch.mm, holding(A, ((0, 3), NAN), ((1, 36), INF)), holding(B, ((36, 2), 0))),
    single("mm/integers", torch.mm, integers(5, 9, high=9999), integers(9, 4, high=9999)),
    call("mm/float64", torch.mm, A, B, dtypes=("float64",)),
    call("bmm/odd-sizes", torch.bmm, LEFT, RIGHT),
    call("bmm/attention-scores", torch.bmm, normal(4, 64, 40), transposed(normal(4, 77, 40))),
    call("bmm/long", torch.bmm, uniform(2, 3, 4096, high=1 / 2048), normal(2, 4096, 4, mean=1)),
    call("addmm/bias", torch.addmm, BIAS, A, B),
    call("addmm/alpha-beta", partial(torch.addmm, beta=0.5, alpha=-1.25), normal(13, 1), A, B),
    # With a beta of zero the bias is not read, so its NaN must not spread.
    single("addmm/zero-beta", partial(torch.addmm, beta=0), holding(BIAS, (2, NAN)), A, B),
    call("baddbmm/alpha-beta", partial(torch.baddbmm, beta=2, alpha=0.125), normal(3, 1, 5), LEFT, RIGHT),
    call("matmul/broadcast", torch.matmul, normal(2, 1, 7, 19), RIGHT),
    call("matmul/long", torch.matmul, uniform(2, 3, 2053), uniform(2053, 5)),
    single("matmul/vectors", lambda x, v: (x @ v, v @ x.mT, v @ v), LEFT, normal(19)),
    single("einsum/heads", lambda x, y: torch.einsum("bik,bkj->jbi", x, y), LEFT, RIGHT),
    call("linear/inputs", F.linear, normal(2, 5, 37), normal(11, 37), BIAS),
    layer("linear/weights", lambda: nn.Linear(64, 48), normal(2, 9, 64)),
    call("linear/long", F.linear, uniform(4, 3072), uniform(8, 3072, high=0.05)),
    call("linear/long-cancelling", F.linear, normal(9, 3072), normal(16, 3072, std=0.02), dtypes=HALVES),
    layer(
        "linear/feed-forward",
        lambda: nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32, bias=False)),
        normal(9, 32),
    ),
    # PyTorch has no 16-bit distances on the CPU.
    single(
        "_cdist_forward/orders",
        lambda x, y: [aten._cdist_forward(x, y, p, None) for p in (1.0, 2.0, 3.0, INF)],
        POINTS,
        normal(5, 9),
    ),
    # Expanding the square into a matrix product cancels here, which is why the mode forbids it.
    single(
        "cdist/close-points",
        partial(torch.cdist, compute_mode="donot_use_mm_for_euclid_dist"),
        *[normal(30, 9, mean=100)] * 2,
    ),
    single("_pdist_forward/orders", lambda x: [aten._pdist_forward(x, p) for p in (1.0, 2.0)], POINTS),
    call("cosine_similarity/rows", F.cosine_similarity, normal(7, 67, mean=1), normal(7, 67, mean=1)),
]


@each_case(CASES)
def test_product(check_numerics: Check, case: Case, dtype: str) -> None:
    check_numerics(*case.sample(dtype), dtype=dtype)
