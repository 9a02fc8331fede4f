"""Scaled dot-product attention, fused and spelled out."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .cases import Case, Check, call, each_case, layer, single
from .inputs import INF, holding, integers, mask, normal

attend = F.scaled_dot_product_attention
SELF = [normal(2, 3, 17, 16)] * 3
CROSS = [normal(1, 2, 16, 40), *[normal(1, 2, 77, 40)] * 2]
KEEP = holding(mask(2, 1, 17, 17, share=0.7), ((..., 0), True))


def _spelled_out(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    """The pattern that compilers look for and replace with a fused kernel. Its scale is not the usual one."""
    return torch.softmax(query @ key.mT * 0.2 + bias, dim=-1) @ value


def _rotary(x: Tensor, positions: Tensor) -> Tensor:
    angles = positions[:, None].float() * 10000.0 ** (-torch.arange(0, 16, 2).float() / 16)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)


CASES = [
    call("attention/self", attend, *SELF),
    call("attention/cross", attend, *CROSS),
    call("attention/causal", partial(attend, is_causal=True), *SELF),
    # With more keys than queries, PyTorch's triangle starts at the top left.
    single("attention/causal-more-keys", partial(attend, is_causal=True), *CROSS),
    call("attention/boolean-mask", attend, *SELF, KEEP),
    call("attention/additive-mask", attend, *SELF, holding(normal(17, 17), ((..., slice(12, None)), -INF))),
    # PyTorch gives zeros for a query that may see no key.
    single("attention/fully-masked-row", attend, *SELF, holding(KEEP, ((0, 0, 4), False))),
    call("attention/scale", partial(attend, scale=0.2), *SELF),
    single(
        "attention/grouped-queries",
        partial(attend, enable_gqa=True),
        normal(1, 6, 9, 8),
        *[normal(1, 2, 9, 8)] * 2,
    ),
    single("attention/narrow-values", attend, normal(3, 9, 16), normal(3, 11, 16), normal(3, 11, 5)),
    call(
        "attention/heads-last",
        lambda *inputs: attend(*(x.transpose(1, 2) for x in inputs)),
        *[normal(2, 17, 3, 16)] * 3,
    ),
    call(
        "attention/long",
        attend,
        normal(1, 1, 4, 8, std=0.3),
        normal(1, 1, 2053, 8),
        normal(1, 1, 2053, 8, mean=1),
    ),
    # The scores are near 130, and their exponentials overflow.
    call("attention/large-scores", attend, *[normal(1, 2, 9, 64, mean=4, std=0.25)] * 2, normal(1, 2, 9, 64)),
    call("attention/spelled-out", _spelled_out, *SELF, normal(17, 17)),
    call("attention/rotary", _rotary, normal(2, 9, 16), integers(9, high=4096)),
    layer(
        "attention/encoder-layer",
        lambda: nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True),
        normal(2, 9, 32),
    ),
]


@each_case(CASES)
def test_attention(check_numerics: Check, case: Case, dtype: str) -> None:
    check_numerics(*case.sample(dtype), dtype=dtype)
