"""Softmax, its logarithm, and the losses built on them."""

from functools import partial

import torch
from torch.nn import functional as F

from .cases import HALVES, Case, Check, aten, call, each_case, single
from .inputs import INF, NAN, Input, channels_last, fixed, holding, normal, uniform

X = normal(3, 7, 37, std=2)
LABELS = fixed([3, 0, 36, 5, 5, 17, 0])
HAZARDS: dict[str, tuple[Input, int]] = {
    "last-dim": (X, -1),
    "middle-dim": (X, 1),
    # Their exponentials overflow, or all vanish, unless the largest is taken off first.
    "large-logits": (normal(7, 37, mean=200, std=4), -1),
    "negative-logits": (normal(7, 37, mean=-200, std=4), -1),
    "long-rows": (normal(2, 8209, std=0.5), -1),
    "masked": (holding(X, ((..., slice(20, None)), -INF), ((0, 0, slice(1, None)), -INF)), -1),
}

CASES = [
    *(
        call(f"{op}/{name}", partial(getattr(torch, op), dim=dim), values)
        for op in ("softmax", "log_softmax")
        for name, (values, dim) in HAZARDS.items()
    ),
    # Terms of one size all round the same way in a narrow sum.
    call("softmax/flat-rows", lambda x: x.softmax(-1), normal(2, 8209, std=0.01)),
    call("log_softmax/vocabulary", lambda x: x.log_softmax(-1), normal(1, 32_003, std=0.3), dtypes=HALVES),
    call("softmax/dtype", lambda x: x.softmax(-1, dtype=torch.float32), X, dtypes=HALVES),
    single("softmax/channels-last", lambda x: x.softmax(1), channels_last(normal(2, 5, 3, 4))),
    single("softmax/nan-rows", lambda x: x.softmax(-1), holding(X, ((0, 0), -INF), ((1, 1, 1), NAN))),
    # The logarithm of a softmax is infinite here.
    call("log_softmax/wide-spread", lambda x: x.log_softmax(-1), normal(7, 37, std=60)),
    call("_softmax/first-dim", lambda x: aten._softmax(x, 0, False), X),
    call("_log_softmax/first-dim", lambda x: aten._log_softmax(x, 0, False), X),
    call("cross_entropy/mean", F.cross_entropy, normal(7, 37, std=3), LABELS),
    single("cross_entropy/ignore-index", partial(F.cross_entropy, ignore_index=5), normal(7, 37), LABELS),
    single("cross_entropy/smoothing", partial(F.cross_entropy, label_smoothing=0.1), normal(7, 37), LABELS),
    single("cross_entropy/weights", F.cross_entropy, normal(7, 37), LABELS, uniform(37, low=0.2, high=3)),
]


@each_case(CASES)
def test_softmax(check_numerics: Check, case: Case, dtype: str) -> None:
    check_numerics(*case.sample(dtype), dtype=dtype)
