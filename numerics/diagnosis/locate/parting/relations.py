"""What one tensor is of another, where that is quickly said."""

from collections.abc import Iterator

import torch
from torch import Tensor

from numerics._support.formats.floats import HALVES
from numerics.diagnosis.locate.parting.layouts import EXACT, alike, distance, figures, plain

LAYOUT, POSITION, MASK = "wrong_layout", "wrong_position", "wrong_mask"
SCALE, OFFSET, CLAMP, CAST = "wrong_scale", "wrong_offset", "wrong_clamp", "narrow_cast"
Relation = tuple[str, str]
"""A cause, and the words that go on from `its result`."""


def relation(own: Tensor, wanted: Tensor, tolerance: float) -> Relation | None:
    """The first simple change to `wanted` that gives `own`."""
    if own.shape != wanted.shape or own.is_complex() or wanted.is_complex():
        return None
    if own.dtype == torch.bool or _is_mask(own) or _is_mask(wanted):
        return _of_masks(own, wanted)
    limit = min(tolerance, distance(own, wanted) / 4)
    found = next((said for said, changed in _changes(own, wanted) if distance(own, changed) <= limit), None)
    if found is None and alike(figures(own), figures(wanted), EXACT):
        return LAYOUT, "has the target's values in another order"
    return found


def _is_mask(tensor: Tensor) -> bool:
    return float(tensor.min()) <= -1e4 and bool(((tensor == 0) | (tensor <= -1e4)).all())


def _of_masks(own: Tensor, wanted: Tensor) -> Relation:
    first, second = own != 0, wanted != 0
    how = f"differs from the target's in {int((first != second).sum()):,} of {own.numel():,} places"
    if first.equal(~second):
        how = "is the target's, inverted"
    elif own.dim() and (first[..., 1:].equal(second[..., :-1]) or first[..., :-1].equal(second[..., 1:])):
        how = "is the target's, shifted by one position"
    return MASK, f"is a mask that {how}"


def _changes(own: Tensor, wanted: Tensor) -> Iterator[tuple[Relation, Tensor]]:
    ours, true = plain(own)[0], plain(wanted)[0]
    gap = ours - true
    if not own.is_floating_point():
        yield (POSITION, f"is the target's index shifted by {gap.mean():+.0f}"), true + gap.mean().round()
    scale = float((ours * true).sum() / true.square().sum())
    yield (SCALE, f"is {scale:.4g} times the target's"), scale * true
    yield (OFFSET, f"is the target's with an offset of {gap.mean():+.4g}"), true + gap.mean()
    if own.dim() > 1 and own.shape[-1] == own.shape[-2]:
        yield (LAYOUT, "is the target's, transposed"), true.mT
    if own.dim() == 2:
        yield (LAYOUT, "is the target's transposed, and then reshaped"), true.mT.reshape(own.shape)
        yield (
            (LAYOUT, "is the target's reshaped, where it should be transposed"),
            true.reshape(own.mT.shape).mT,
        )
    for dim, size in enumerate(own.shape):
        if size % 2 == 0:
            yield (
                (LAYOUT, f"is the target's with the halves of dimension {dim} swapped"),
                true.roll(size // 2, dim),
            )
        for step in (1, -1) if size > 2 else ():
            moved, edge = true.roll(step, dim), min(step, 0)
            moved.select(dim, edge).copy_(ours.select(dim, edge))
            yield (POSITION, f"is the target's shifted by one position along dimension {dim}"), moved
        if 1 < size <= own.numel() // 2:
            others = [other for other in range(own.dim()) if other != dim]
            said = OFFSET, f"is the target's with an offset for each index of dimension {dim}, as from a bias"
            yield said, true + gap.mean(others, keepdim=True)
    low, high = map(float, true.aminmax())
    if low < high and distance(ours.clamp(low, high), true) < distance(ours, true) / 100:
        yield (CLAMP, f"lacks a clamp: the target's stays between {low:.4g} and {high:.4g}"), own
    low, high = map(float, ours.aminmax())
    yield (
        (CLAMP, f"is clamped to between {low:.4g} and {high:.4g}, and the target's is not"),
        true.clamp(low, high),
    )
    for name in HALVES:
        yield (CAST, f"is the target's rounded to {name}"), true.to(getattr(torch, name))
