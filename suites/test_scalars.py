"""Shape arithmetic on 0-D tensors, and sizes that are only known at run time."""

from typing import Any

import torch
from torch import Tensor

from .cases import Case, Check, aten, call, each_case, single
from .inputs import fixed, floats, integers, normal, quarters

X = normal(4, 6)
HEIGHT, WIDTH = fixed(37), fixed(-5)


def _size_as_tensor(x: Tensor) -> Any:
    rows, columns = (torch.tensor(size) for size in x.shape)
    return x / (rows * columns), x[:, 0] * torch.div(columns + 1, rows, rounding_mode="floor")


def _resized(height: Tensor, scale: Tensor) -> Any:
    return (height * scale).floor().long(), (height / 8).ceil().long(), (height + 7) // 8 * 8


def _narrowed(x: Tensor, length: Tensor) -> Tensor:
    size = length.item()
    aten.sym_constrain_range(size, min=1, max=6)
    return x.narrow(1, 0, size)  # type: ignore[arg-type]


CASES = [
    single("0-d/integers", lambda h, w: (h + w, h - w, h * w, -h, w.abs()), HEIGHT, WIDTH),
    single(
        "0-d/division",
        lambda h, w: (h // w, h % w, h / w, torch.div(h, w, rounding_mode="trunc")),
        HEIGHT,
        WIDTH,
    ),
    single("0-d/resized", _resized, HEIGHT, floats(1.5)),
    single("0-d/stacked", lambda h, w: torch.stack((h, w, h * 2)).prod(), HEIGHT, WIDTH),
    single(
        "0-d/comparisons", lambda h, w: (h > w, torch.where(h < w, h, w), torch.maximum(h, w)), HEIGHT, WIDTH
    ),
    # The product fits neither int32 nor the whole numbers of float32.
    single("0-d/large-product", lambda h, w: h * w + 1, fixed(70_001), fixed(65_537)),
    single("0-d/views", lambda h: (h.unsqueeze(0), h.view(1, 1).squeeze(), h.expand(2, 3)), HEIGHT),
    single("0-d/index", lambda x, i: x[i - 1], X, fixed(3)),
    call("0-d/reductions", lambda x: (x.sum(), x.mean(), x.amax(), x.softmax(0), x.cumsum(0)), floats(1.375)),
    call("0-d/size-as-tensor", _size_as_tensor, X),
    # A 0-D tensor does not widen the result, although one with a dimension would.
    call("0-d/promotion", lambda x, scale, h: (x * scale, x + h), X, fixed(0.375, torch.float32), HEIGHT),
    single("0-d/integer-promotion", torch.add, integers(5, high=99, dtype=torch.int32), HEIGHT),
    call("0-d/attention-scale", lambda x, width: x * width.to(x.dtype).rsqrt(), X, fixed(40)),
    single("item/integer", lambda x, h: x * h.item(), X, HEIGHT),
    single("item/length", _narrowed, X, fixed(4)),
    call("_local_scalar_dense/float", lambda x, y: x + aten._local_scalar_dense(y), X, floats(0.375)),
    # Capture turns a static size into a constant. That of `nonzero` stays in the graph.
    single("sym_size/nonzero", lambda x: x + x.nonzero().shape[0], quarters(4, 6, limit=1)),
    single("sym_numel/nonzero", lambda x: x + x.nonzero().numel(), quarters(4, 6, limit=1)),
]


@each_case(CASES)
def test_scalar(check_numerics: Check, case: Case, dtype: str) -> None:
    check_numerics(*case.sample(dtype), dtype=dtype)
