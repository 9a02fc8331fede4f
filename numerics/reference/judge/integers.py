"""Judging integer and boolean outputs. An index is judged by the score that it selects."""

import math

import torch
from torch import Tensor

from numerics.reference.expectation import Expectation
from numerics.reference.judge.limits import Check
from numerics.reference.scales import without_fill
from numerics.reference.spreads.spread import size_of
from numerics.reference.ties import Selection
from numerics.reference.truth import Expected

_CHAINED = (
    "{count:,} of its indices follow from close decisions, and no sound run took the same path. "
    "Return the scores too, or compare one step at a time"
)


def material_differences(actual: Tensor, expected: Expected, limit: float) -> int:
    """How many elements differ, apart from indices whose score is within a share `limit` of the right one."""
    wrong, selection = actual != expected.value, expected.selection
    if selection and bool(wrong.any()):
        places, valid = selection.places_of(actual, expected.value)
        wrong &= ~(valid & (selection.gaps(places).abs() <= limit * _prominence(selection)))
    return int(wrong.sum())


def _prominence(selection: Selection) -> Tensor:
    """How far each right score is from its row's median, or a typical score if that is farther.

    A score's own size would not do, since an offset changes it and changes no index.
    """
    scores = selection.scores.double()
    live = without_fill(scores)
    scores = scores.where(scores.isfinite() if live is None else scores.isfinite() & live, math.nan)
    distance = (scores - scores.nanmedian(selection.dim, keepdim=True).values).abs()
    return size_of(distance.reshape(-1)[selection.places]).maximum(size_of(distance.nanmedian()))


def integer_conformance(actual: Tensor, name: str, expectation: Expectation, draws: int) -> Check:
    """An amount may differ as far as the allowed rounding moves it, and an index only in a near tie."""
    expected, lineage = expectation.truth.outputs[name], expectation.lineage[name]
    truth, factor = expected.value, _factor(expectation)
    wrong, valid = actual != truth, torch.ones_like(actual, dtype=torch.bool)
    if selection := expected.selection:
        places, valid = selection.places_of(actual, truth)
        wrong &= ~_are_near_ties(selection, places, name, expectation, draws)
    doubtful = torch.zeros_like(wrong)
    if bool(wrong.any()):
        runs = (expectation.baseline(), *expectation.draws(2 * draws, factor))
        seen = torch.stack([truth, *(run[name] for run in runs if run[name].shape == truth.shape)]).long()
        low, high = seen.amin(0), seen.amax(0)
        if lineage.is_amount:  # A few runs may all err to one side.
            low, high = low.minimum(2 * truth.long() - high), high.maximum(2 * truth.long() - low)
        wrong &= (
            (seen != actual).all(0) if lineage.indices else (actual.long() < low) | (actual.long() > high)
        )
        doubtful = wrong & (low != high) & lineage.indices & lineage.chained
    if count := int(((wrong & ~doubtful) | (~valid & (actual != truth))).sum()):
        what = (
            "indices select a score that is no near tie"
            if selection
            else "elements differ where rounding cannot flip them"
        )
        return Check(math.inf, f"not conformant: {count:,} of {actual.numel():,} {what}")
    return Check(0.0, "", _CHAINED.format(count=int(doubtful.sum())) if bool(doubtful.any()) else None)


def _factor(expectation: Expectation) -> float:
    """A real quantiser's steps may be twice those that are assumed for it, as with `reduce_range`."""
    return float(expectation.policy.tables["conformance.factor"].value * (2 if expectation.quantised else 1))


def _are_near_ties(
    selection: Selection, places: Tensor, name: str, expectation: Expectation, draws: int
) -> Tensor:
    """Which of the scores at `places` are as near the right ones as sound arithmetic errs."""
    gaps = selection.gaps(places)
    near = (gaps == 0) & selection.is_open
    weighed = (run.weighed.get(selection.key or "") for run in expectation.steady_runs(draws))
    sound = [
        selection.gaps(places, group[0])
        for group in weighed
        if group and group[0].numel() == selection.scores.numel()
    ]
    if not sound:
        return near
    if expectation.lineage[name].exact:  # Only the cast of the inputs can have made ties.
        return near | ((sound[0] == 0) & selection.is_open)
    noise = torch.stack([size_of(tensor - gaps) for tensor in sound]).square().mean(0).sqrt()
    return near | (gaps.abs() < _factor(expectation) * noise)
