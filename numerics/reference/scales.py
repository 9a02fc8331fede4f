"""The parts of an output that its largest values would drown."""

from collections.abc import Iterator

import torch
from torch import Tensor

from numerics.reference.spreads.spread import rms, size_of

STEP = 16
"""How much smaller each band of elements is than the last. At the default factor of 4, an error of two
factors in a band would hide in the noise of the one above."""
_FILL = 1000.0
"""A mask's fill is at least this large: models use -1e4 or more, and logits seldom reach it."""
_GAP = 64
"""Live values are this many times below a fill, where they no longer count in an L2 norm at a 1% gate."""
_LUCK = 1e-6
"""The chance that all n elements of a slice are below a share s of their usual size is about s to the n."""


def without_fill(truth: Tensor) -> Tensor | None:
    """Which elements are live, if the others are a mask's fill: huge, alike, and far from the rest."""
    size = size_of(truth)
    top = float(size.max()) if size.numel() else 0.0
    if top < _FILL:
        return None
    live, fill = size < top / _GAP, size > 0.9 * top
    return live if int(fill.sum()) > 1 and bool(live.any()) and bool((live | fill).all()) else None


def typical_size(size: Tensor) -> float:
    """The root mean square, as far as it is not owed to a mask's fill or to a few outliers."""
    live = without_fill(size)
    rest = size if live is None else size[live]
    return min(rms(rest), STEP * float(rest[rest > 0].median())) if bool(rest.any()) else 0.0


def typical_sizes(size: Tensor) -> Tensor:
    """`typical_size` for each element, but no more than its row, column or channel makes likely.

    The fewer elements such a slice has, the smaller all of them may be by luck, as where sums cancel.
    """
    sizes = torch.full_like(size, typical_size(size))
    live = without_fill(size)
    rest, count = (size, torch.ones_like(size)) if live is None else (size * live, live.double())
    for dim in range(size.ndim if size.ndim > 1 and size.numel() else 0):
        others = [number for number in range(size.ndim) if number != dim]
        elements = count.sum(others, keepdim=True).clamp_(min=1)
        sizes = sizes.minimum(rest.amax(others, keepdim=True) * _LUCK ** (-1 / elements))
    return sizes


def by_scale(size: Tensor, columns: list[Tensor], least: float) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Ever smaller elements, down to `least`: their sizes, and the same elements of each column.

    Zeros go along while half of the other elements do. Fewer do not show what noise may flip a ReLU.
    """
    nonzero = int(size.count_nonzero())
    while size.numel() and (top := float(size.max()) / STEP) > least:
        smaller = (size <= top) & (size > 0)
        if 2 * int(smaller.sum()) >= nonzero:
            smaller = size <= top
        size, columns = size[smaller], [column[smaller] for column in columns]
        if size.numel():
            yield size, columns
