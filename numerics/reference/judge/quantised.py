"""The checks of a quantised model's output. Its noise is what a quantiser's steps explain."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from numerics._support.errors import counted
from numerics._support.formats.floats import HALVES
from numerics._support.tensors import is_inexact
from numerics.model.quantised.records import Audit
from numerics.reference.expectation import Expectation, Unquantised
from numerics.reference.judge.checks import OutputChecks
from numerics.reference.judge.faithfulness import own_checks
from numerics.reference.judge.limits import Check, share, worst_check
from numerics.reference.judge.measure import real_parts
from numerics.reference.judge.noise import Noise
from numerics.reference.judge.patterns import slicings
from numerics.reference.judge.records import Measurement
from numerics.reference.scales import STEP, typical_size
from numerics.reference.spreads.spread import rms, size_of

_COARSER = 4.0
"""How many times coarser than assumed an unseen quantiser may be, where its error is even."""
_OFFSET = 8
"""Scores are logits if their rows lie this many times further from zero than they spread."""
_SLICE_GATES, _STANDS_OUT = 2, 4
"""A slice may be off by so many gates, or by so many times as much as the median slice."""
_FEWEST = 16
_STRAY_FLIPS = 2
_NEGLIGIBLE = 2.0**-20


class QuantisedChecks(OutputChecks):
    """The limits of one output of a quantised model."""

    def adequacy(self, actual: Tensor, found: Measurement) -> Check:
        """Also against the spread of logits, in each channel with a scale of its own, and in each slice."""
        whole, truth = super().adequacy(actual, found), self.expected.value
        if not whole.holds or not truth.is_floating_point() or not found.max_abs_error:
            return whole
        live = truth.isfinite() & (True if self._live is None else self._live)
        error, truth = (actual.double() - truth).where(live, 0), truth.where(live, 0)
        limit, checks = self.tables[f"gate.{self.gate}.relative_l2"], [whole]

        def gated(what: str, errors: Tensor, values: Tensor, times: int = 1) -> Check:
            seen, allowed = share(rms(errors), rms(values)), times * limit.value
            return Check(
                seen / allowed,
                f"not adequate: relative L2 {what} is {seen:.3g}, and {limit.origin} allows {allowed:g}",
            )

        if "logits" not in self.name.lower():
            for dim, channels in _own_scales(truth):
                where = (
                    f"in the {counted(len(channels), 'channel')} of dimension {dim} with a scale of their own"
                )
                checks.append(
                    gated(where, error.index_select(dim, channels), truth.index_select(dim, channels))
                )
            if (small := _far_below(truth)) is not None:
                where = f"in the {int(small.sum()):,} values with a scale of their own"
                checks.append(gated(where, error[small], truth[small]))
        if self._is_logits(truth):
            count = live.sum(-1, keepdim=True).clamp(min=1)
            error, truth = ((part - part.sum(-1, keepdim=True) / count) * live for part in (error, truth))
            checks.append(gated("against the spread of its logits", error, truth))
        for dims in slicings(truth.shape):
            errors, sizes = (part.square().mean(dims).sqrt().flatten() for part in (error, truth))
            relative = (errors / sizes.clamp(min=rms(truth))).nan_to_num(0)
            if (worst := relative.max()) > _STANDS_OUT * relative.median():
                checks.append(
                    gated(f"in a slice along dimensions {list(dims)}", worst, torch.ones(()), _SLICE_GATES)
                )
        return worst_check(checks)

    def _is_logits(self, truth: Tensor) -> bool:
        if not truth.ndim or truth.shape[-1] < 2:
            return False
        offset = truth.mean(-1, keepdim=True)
        return "logits" in self.name.lower() or rms(offset) > max(_OFFSET * rms(truth - offset), 1)

    def resolution(self, noise: Noise | None) -> float | None:
        """An even error inside the gate cannot be told from a coarse quantiser's."""
        return (
            float(self.tables[f"gate.{self.gate}.relative_l2"].value)
            if is_inexact(self.expected.value) or self.lineage.is_amount
            else None
        )

    def _float_conformance(self, actual: Tensor, truth: Tensor, noise: Noise | None, draws: int) -> Check:
        if noise is None:
            return super()._float_conformance(actual, truth, noise, draws)
        error = torch.sub(*real_parts(actual.to(truth.dtype), truth)).nan_to_num_(0, 0, 0)
        gain = min(max(share(_even_part(error, truth), noise.level), 1.0), _COARSER)
        noise = Noise(
            noise.size, noise.floor.clamp(min=noise.level), [gain * drawn for drawn in noise.errors]
        )
        check = super()._float_conformance(actual, truth, noise, draws)
        if (
            check.holds
            or truth.is_complex()
            or (clipped := self._expectation.clipped()[self.name]).shape != truth.shape
        ):
            return check
        move = 2 * (clipped.double() - truth).nan_to_num(0, 0, 0)
        move = move * (move.abs() > 2 * self.factor * noise.level)  # Less is within the noise anyway.
        # An offset that the unclipped elements have too is not clipping's.
        offset = error[move == 0].median().nan_to_num(0)
        rest = actual.double() - (error - offset).clamp(move.clamp(max=0), move.clamp(min=0))
        return min(check, super()._float_conformance(rest, truth, noise, draws), key=lambda found: found.used)


def _even_part(error: Tensor, truth: Tensor) -> float:
    """The size of an error, apart from what scales the truth, shifts a channel or stands out."""
    if truth.is_complex() or error.numel() < _FEWEST:
        return rms(error)
    truth = truth.nan_to_num(0, 0, 0)
    error = error - truth * float((error * truth).sum() / truth.square().sum().clamp(min=1e-300))
    for dims in slicings(error.shape):
        error = error - error.mean(dims, keepdim=True)
    return rms(
        error.clamp(
            *(
                sign * 3 * float(error.abs().flatten().kthvalue(error.numel() * 9 // 10).values)
                for sign in (-1, 1)
            )
        )
    )


def _own_scales(truth: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each dimension with groups of its channels that are small throughout, as scores are beside boxes.

    Probabilities share one scale however small they are, as do channels that are mostly zero.
    """
    top = float(truth.abs().max())
    for dim in (dim for dim, size in enumerate(truth.shape) if size > 1 and top):
        if bool((truth >= 0).all()) and bool(((truth.sum(dim) - 1).abs() < 1e-3).all()):
            continue
        rows = truth.movedim(dim, 0).reshape(truth.shape[dim], -1).abs()
        peaks, is_live = rows.amax(1), rows.median(1).values > _NEGLIGIBLE * top
        bands = ((top / peaks).log() / math.log(STEP)).floor()
        for band in bands[is_live & (bands > 0)].unique():
            channels = (is_live & (bands == band)).nonzero()[:, 0]
            if rows.shape[1] >= _FEWEST or (
                rows.shape[1] >= 4 and len(channels) * rows.shape[1] >= _FEWEST and _is_block(channels)
            ):
                yield dim, channels


def _far_below(truth: Tensor) -> Tensor | None:
    """The values that lie beneath a gap in size, in whatever layout and however few the rows.

    They must be a quarter of all, since the very smallest of any tensor have gaps between them.
    """
    sizes = truth.abs()
    top = float(sizes.max())
    if top <= 1 and bool((truth >= 0).all()):  # Probabilities.
        return None
    is_live = sizes > _NEGLIGIBLE * top
    counts = torch.bincount((top / sizes[is_live]).log2().long()).tolist()
    for octave in range(int(math.log2(STEP)), len(counts)):
        if not any(counts[octave - 2 : octave]) and sum(counts[octave:]) >= max(sum(counts) / 4, 4):
            return sizes <= top / 2**octave
    return None


def _is_block(channels: Tensor) -> bool:
    return int(channels[-1] - channels[0]) + 1 == len(channels) > 1


def quantised_checks(
    checks: OutputChecks, expectation: Expectation, actual: Tensor, audit: Audit, adequate: bool
) -> tuple[Check | None, Check]:
    """Whether it is faithful, where it shows a graph, and whether it is conformant."""
    graph, name = expectation.graph, checks.name
    kernels = Check(audit.used, f"not conformant: {audit.kernel_faults[0]}" if audit.kernel_faults else "")
    if graph is not None:
        model = QuantisedChecks(name, replace(graph.model(), quantised=expectation.quantised))
        own = own_checks(name, replace(expectation, quantised=None))
        conformant = kernels if audit.is_whole else own.conformance(actual)[0]
        return _faithfulness(model, graph.unquantised(), own, actual), conformant
    if audit.is_whole or not kernels.holds:
        return None, kernels
    check, _ = checks.conformance(actual, adequate=adequate)
    if not (check.holds or adequate) and (unquantised := audit.unquantised.get(name)) is not None:
        # It fails either way. If it is right with its quantisers left out, they are what is to blame.
        check = min(check, checks.conformance(unquantised)[0], key=lambda found: found.used)
    return None, worst_check([check, kernels])


def _faithfulness(
    model: QuantisedChecks, unquantised: Unquantised | None, own: OutputChecks, actual: Tensor
) -> Check:
    """The graph with its quantisers left out, against the model. Failing that, the graph as it is."""
    truth = model.expected.value
    value = unquantised.outputs.get(model.name) if unquantised else None
    how = "with its quantisers left out" if value is not None else "beyond what its quantisers explain"
    value = (own.expected.value if value is None or value.shape != truth.shape else value).to(truth.dtype)
    found = model.measured(value)
    if found.nonfinite_mismatches and own.lineage.gate in HALVES:  # Its float parts overflow.
        return Check(0.0, "")
    if unquantised and unquantised.is_exact and truth.is_floating_point() and not found.nonfinite_mismatches:
        # Biases stay rounded, which costs far less than the quantisers that were left out.
        steps = (actual.double() - value).nan_to_num(0, 0, 0) / model.factor
        least = (
            model.tables[f"gate.{own.lineage.gate}.relative_l2"].value
            / model.factor
            * typical_size(size_of(truth))
        )
        noise = Noise(size_of(truth), torch.full_like(truth, max(rms(steps), least)), [steps])
        check = (
            model.against(noise, (value - truth).nan_to_num(0, 0, 0), truth)
            if truth.numel()
            else Check(0.0, "")
        )
    else:
        check, _ = model.conformance(value.to(model.lineage.dtype))
        if unquantised and unquantised.is_exact and not is_inexact(truth) and actual.shape == value.shape:
            # Nor do rounded biases flip as many decisions as the quantisers did.
            wrong, flipped = (int((value != other).sum()) for other in (model.truth_for(value), actual))
            check = worst_check([check, Check(wrong / (flipped + _STRAY_FLIPS), "")])
    return Check(check.used, f"{how}, the file is off the model by {found.relative_l2:.3g} in relative L2")
