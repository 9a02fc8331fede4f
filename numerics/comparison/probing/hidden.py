"""Probing ops whose sum is hidden behind other arithmetic: variance, softmax and the norms.

Permuting a row changes only what its sum loses, so the size of the change tells the accumulator.
One large term swallows the small ones that follow it in its run, and the loss tells the order.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from numerics._support.formats.floats import FORMATS, HALVES, is_wider
from numerics.comparison.probing.records import UNKNOWN, Reading

TERMS = 4096
KEPT = 32
"""How many of a row's results are read, which keeps a recording of the probes small."""
_STRIDES = (1, 4, 8, 16, 32, 64, 128, 256)
ROWS = 16 * len(_STRIDES)
_CHANGED = 0.04
"""The share of results that a permutation changes, above which the sums are no wider than the results."""
_RUN = 8
"""Losing this many terms takes a run of them."""


@dataclass(frozen=True)
class HiddenSum:
    """An op whose sum is read through the arithmetic that follows it."""

    function: Callable[[Tensor], Tensor]
    power: float
    """The first result of a row goes as the sum to this power."""
    squares: bool = True
    """Whether the terms are the squares of the inputs, and not their exponentials."""
    centred: bool = False

    def kept(self, rows: Tensor) -> Tensor:
        return self.function(rows)[:, :KEPT]


def read_hidden(run: Callable[[list[Tensor]], list[Tensor]], op: HiddenSum, dtype: str) -> Reading:
    random = np.random.RandomState(0)  # NumPy promises this stream, so a recording holds on any machine.
    values = torch.from_numpy(sum(random.random_sample((3, ROWS, TERMS))) - 1)
    order = torch.from_numpy(np.concatenate([np.arange(KEPT), KEPT + random.permutation(TERMS - KEPT)]))
    stalls = {name: _stall_table(op, name, random) for name in ("bfloat16", "float16", "float32", "float64")}
    plain, permuted, *stalled = run([values, values[:, order], *(table for table, _ in stalls.values())])
    reading = _format(plain, permuted, dtype)
    if reading.accumulate == UNKNOWN:
        return reading
    if is_wider(reading.accumulate, dtype):
        return replace(reading, note=f"{dtype} results are too coarse to show the order")
    (table, small), got = (
        stalls[reading.accumulate],
        dict(zip(stalls, stalled, strict=True))[reading.accumulate],
    )
    exact = op.function(table.to(getattr(torch, dtype)).double())
    total = 1 + TERMS * small
    lost = (
        ((1 - (got[:, 0] / exact[:, 0]) ** (1 / op.power)) * total / small)
        .reshape(len(_STRIDES), -1)
        .mean(-1)
    )
    if float(lost[0]) > 0.7 * TERMS:
        return replace(reading, order="sequential")
    if reading.accumulate in (*HALVES, "float64") or not bool(lost.isfinite().all()):
        return replace(reading, note="not sequential, but these inputs cannot tell which tree")
    if float(lost.abs().max()) > _RUN:
        return replace(reading, order="blocked")
    # A centred op has two sums. Its mean may have shown the format, while wider squares lost nothing.
    doubt = "or the squares are summed wider than the mean" if op.centred else None
    return replace(reading, order="pairwise", note=doubt)


def _format(before: Tensor, after: Tensor, dtype: str) -> Reading:
    if not bool((before.isfinite() & after.isfinite()).all()):
        return Reading(note="ordinary inputs gave NaN or inf")
    if float((before != after).double().mean()) < _CHANGED:
        return Reading("float32", indistinguishable=("float64",)) if dtype in HALVES else Reading("float64")
    change = float((before - after).norm() / before.norm())
    if dtype in HALVES or change < 2**8 * FORMATS[dtype].roundoff:
        return Reading(dtype)
    if change < 2**8 * FORMATS["float32"].roundoff:
        return Reading("float32")
    return Reading("float16", indistinguishable=("bfloat16",))


def _stall_table(op: HiddenSum, accumulator: str, random: np.random.RandomState) -> tuple[Tensor, Tensor]:
    """Large terms that add up to just over 1, then terms of just under half a step. Gives those too."""
    jitter = torch.from_numpy(random.random_sample((2, ROWS)))
    small, large = (0.7 + 0.15 * jitter[0]) * FORMATS[accumulator].roundoff, 1.02 + 0.1 * jitter[1]
    terms = small[:, None].repeat(1, TERMS)
    if not op.centred:
        terms[:, 0] = large if op.squares else 1.0
        # Rounding to float32 hides the last bits of the machine's own functions.
        return (terms.sqrt() if op.squares else terms.log()).float().double(), small
    # Signs that cancel at every stride keep the mean of each lane at zero.
    signs = torch.tensor([1 - 2 * (index.bit_count() % 2) for index in range(TERMS)])
    rows, partners = torch.arange(ROWS), torch.tensor(_STRIDES).repeat_interleave(ROWS // len(_STRIDES))
    terms[:, 0] = terms[rows, partners] = large / 2
    return terms.sqrt().float().double() * signs, small
