"""Probing ops whose result is the plain sum of a row.

A huge value M and its negative swallow every small term that is added to either before they meet.
What is left tells the accumulator's precision, and which terms share a subtree with the two.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from numerics.comparison.probing.records import UNKNOWN, Reading

ROWS = 96
_HUGE = 2.0**15
_GAPS = {6: "bfloat16", 9: "float16", 15: "float32", 27: "float64"}
"""The narrowest format in which M + M / 2**gap is exact."""
_MARKED = 128
_STRIDES = (1, 2, 4, 8, 16, 32, 64)

Run = Callable[[list[Tensor]], list[Tensor]]
"""From tables of rows to the sum of each row, as float64."""


def read_linear(run: Run, terms: int, dtype: str, products: bool) -> Reading:
    random = np.random.RandomState(0)  # NumPy promises this stream, so a recording holds on any machine.
    marked = np.concatenate([np.arange(65), 65 + random.choice(terms - 65, _MARKED - 65, replace=False)])
    pairs = [(0, stride) for stride in _STRIDES]
    pairs += [tuple(random.choice(marked, 2, replace=False)) for _ in range(ROWS - len(pairs))]
    # float16 has the range to swamp a float32 accumulator, but not a float64 one.
    modest, vast = (_HUGE, 2.0**-17), (_HUGE, 2.0**-17) if dtype == "float16" else (2.0**60, 2.0**-10)
    tables = [_order_table(terms, marked, pairs, *sizes) for sizes in (modest, modest, vast)]
    gaps, first, second, wide, factors = run([_format_table(terms, random), *tables, _factor_table(terms)])
    reading = Reading(_format(gaps), tf32=_tf32(factors) if products and dtype == "float32" else None)
    if reading.accumulate == UNKNOWN:
        return replace(reading, note="even short exact sums came out wrong")
    if not torch.equal(first, second):
        return replace(reading, note="the order changes from run to run")
    if reading.accumulate == "float64" and dtype == "float16":
        return replace(reading, note="float16 has too little range to show the order of float64 sums")
    left = wide / vast[1] if reading.accumulate == "float64" else first / modest[1]
    return _order(reading, left.numpy(), marked, pairs)


def _format_table(terms: int, random: np.random.RandomState) -> Tensor:
    """Whatever the tree, one of three places meets one of the other two before those meet each other."""
    triples = [(0, 1, 2), (0, terms // 2, terms - 1), (1, 33, 65)]
    triples += [tuple(random.choice(terms, 3, replace=False)) for _ in range(ROWS // len(_GAPS) // 3 - 3)]
    table = torch.zeros(len(_GAPS), len(triples), 3, terms, dtype=torch.float64)
    for level, gap in enumerate(_GAPS):
        for index, triple in enumerate(triples):
            for turn in range(3):
                places = list(np.roll(triple, turn))
                table[level, index, turn, places] = torch.tensor([_HUGE, -_HUGE, _HUGE / 2**gap]).double()
    return table.reshape(ROWS, terms)


def _format(sums: Tensor) -> str:
    found = UNKNOWN
    for (gap, name), level in zip(_GAPS.items(), sums.reshape(len(_GAPS), -1), strict=True):
        if not bool(((level * 2**gap / _HUGE - 1).abs() < 0.25).all()):
            break
        found = name
    return found


def _factor_table(terms: int) -> Tensor:
    """Three quarters of a TF32 step above 1."""
    table = torch.zeros(ROWS, terms, dtype=torch.float64)
    table[:, 0] = 1 + 3 * 2.0**-12
    return table


def _tf32(sums: Tensor) -> str | None:
    return {1.0: "truncate", 1 + 2.0**-10: "nearest"}.get(float(sums[0]))


def _order_table(
    terms: int, marked: np.ndarray, pairs: list[tuple[int, int]], huge: float, small: float
) -> Tensor:
    table = torch.zeros(ROWS, terms, dtype=torch.float64)
    table[:, marked] = small
    for row, (first, second) in enumerate(pairs):
        table[row, first], table[row, second] = huge, -huge
    return table


def _order(reading: Reading, left: np.ndarray, marked: np.ndarray, pairs: list[tuple[int, int]]) -> Reading:
    """`left` counts the small terms that were added only after each pair had cancelled."""

    def fits(swallowed: Callable[[int, int], np.ndarray]) -> bool:
        return all(
            (~swallowed(int(i), int(j))).sum() == count for (i, j), count in zip(pairs, left, strict=True)
        )

    if fits(lambda i, j: marked <= max(i, j)):
        return replace(reading, order="sequential")
    if fits(lambda i, j: marked >= min(i, j)):
        return replace(reading, order="sequential", note="from last to first")
    if fits(lambda i, j: marked >> (i ^ j).bit_length() == i >> (i ^ j).bit_length()):
        return replace(reading, order="pairwise")
    if not (np.isin(left, np.arange(_MARKED - 1)).all() and len(set(left)) > 1):
        return replace(reading, note="the sums are not those of any tree of plain additions")
    lanes = next(
        (stride for stride, count in zip(_STRIDES, left, strict=False) if count == _MARKED - 2), None
    )
    return replace(reading, order="blocked", block=lanes if lanes != 1 else None)
