"""Without VNNI, AVX2 adds each two neighbouring products of uint8 and int8 in 16 bits, and clamps the sum."""

import torch
from torch import Tensor

from numerics._support.formats.quantised import INT16, largest_pair

TIE = 0.01
"""A value within this share of a step from a rounding boundary may go either way."""
ORT_REMEDY = "session.x64quantprecision=1"


def clamps_pairs() -> bool:
    """Whether this processor has to."""
    has = torch.cpu.get_capabilities()
    return bool(has.get("avx2")) and not (has.get("avx512_vnni") or has.get("avx_vnni"))


def can_saturate(weights: Tensor, largest_input: int = 255) -> bool:
    return weights.dtype == torch.int8 and largest_input * largest_pair(weights.int()) > INT16


def pair_evidence(weights: Tensor) -> str:
    pair = largest_pair(weights.int())
    return (
        "without VNNI, each two products of uint8 and int8 are added in int16, which ends at 32,767, "
        f"and these reach 255 x {pair} = {255 * pair:,}"
    )
