"""Judging a gradient, which differs from an output in two ways.

A rounding that takes a value across a kink, such as ReLU's, changes the gradient by a whole term. And a
gradient is a sum of terms of either sign, which may cancel by luck or by the model's symmetry.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from numerics._support.formats.floats import FORMATS
from numerics.model.program.outputs import ValueKind, is_gradient, kind_of, label_of
from numerics.reference.judge.checks import OutputChecks
from numerics.reference.judge.limits import Check, share, worst_check
from numerics.reference.judge.measure import real_parts
from numerics.reference.judge.noise import Noise
from numerics.reference.judge.records import Measurement
from numerics.reference.spreads.spread import rms
from numerics.reference.truth import Truth

_WIDE = (
    "it is off by {:.3g} in relative L2, beyond the gate. Close decisions move sound runs as far, so a fault "
    "of that size would not show. Check the gradients in float32"
)
_LUCK = 1e-3
"""The chance that n sums are all below a share s of their usual size is about s to the n."""
_ROUNDS = 0, 1, 4
"""How many draws lend their errors to the kinks, in turn."""
_LONGER = 0.1
_ZERO = 2.0**-36
"""A truth this far below the model's largest gradient is float64's own rounding."""


def gradient_sizes(truth: Truth) -> dict[str, float]:
    return {name: rms(output.value) for name, output in truth.outputs.items() if is_gradient(name)}


def vanishing(truth: Truth) -> set[str]:
    """The gradients that are zero but for the rounding of float64."""
    sizes = gradient_sizes(truth)
    least = _ZERO * max(sizes.values(), default=0.0)
    return {name for name, size in sizes.items() if size < least}


@dataclass(frozen=True)
class _Flips:
    """The most that close decisions do to a gradient: overall, to one element, along it, and to its norm."""

    overall: float
    peak: float
    along: float
    stretch: float


class GradientChecks(OutputChecks):
    """The limits of one gradient."""

    _flipped = 0.0
    """The root mean square error that was put down to flips."""

    def reported(self, actual: Tensor, found: Measurement) -> Measurement:
        """The error of a gradient that is zero in truth is given as a share of the model's largest."""
        if found.nonfinite_mismatches or found.relative_l2 < 1 or not self._is_zero:
            return found
        return replace(found, relative_l2=self._error(actual) / self._largest, cosine=1.0, max_ulp=0.0)

    def adequacy(self, actual: Tensor, found: Measurement) -> Check:
        plain = super().adequacy(actual, found)
        if plain.holds or found.nonfinite_mismatches:
            return plain
        if self._is_zero:
            return Check(0.0, "")
        error = self._error(actual)
        if error <= self._gate:
            return Check(share(error, self._gate), "") if self._size > rms(self.expected.value) else plain
        # The dtype must be good enough where no decision flips.
        if not self._expectation.truth.outcomes or not (steady := self._samples(0)):
            return plain
        for draws in _ROUNDS if self._error(steady[0]) <= self._gate else ():
            rest = math.sqrt(max(error**2 - self._flips(draws).overall ** 2, 0))
            if rest <= self._gate:
                return Check(
                    share(max(rest, self._error(steady[0])), self._gate), "", _WIDE.format(found.relative_l2)
                )
        return plain

    def _truth_is_zero(self) -> bool:
        """Gradients are often small. One that the baseline comes near is not zero, and needs no draws."""
        is_near = any(self._error(sample) < rms(self.expected.value) / 2 for sample in self._samples(0))
        return not is_near and super()._truth_is_zero()

    def _error(self, value: Tensor) -> float:
        lost = value.isfinite() != self.expected.value.isfinite()
        return math.inf if bool(lost.any()) else rms(value - self.expected.value)

    @cached_property
    def _gate(self) -> float:
        return float(self._size * self.tables[f"gate.{self.lineage.gate}.relative_l2"].value)

    def _other_sizes(self) -> dict[str, float]:
        sizes = self._expectation.memo.kept("gradient sizes", lambda: gradient_sizes(self._expectation.truth))
        return {name: size for name, size in sizes.items() if name != self.name}

    @cached_property
    def _largest(self) -> float:
        return max(self._other_sizes().values(), default=0.0)

    @cached_property
    def _is_zero(self) -> bool:
        """Such as that of a bias before a batch norm. Then only conformance means anything."""
        return rms(self.expected.value) <= _ZERO * self._largest > 0 and self._truth_is_zero()

    @cached_property
    def _size(self) -> float:
        """What the gate is a share of. A few elements may be small by luck, beside those of their module."""
        own, path = rms(self.expected.value), _parameter_path(self.name)
        if not path or own < FORMATS[self.lineage.gate].smallest_normal:
            return own
        others = [
            (theirs, size) for name, size in self._other_sizes().items() if (theirs := _parameter_path(name))
        ]
        around = (
            [size for theirs, size in others if theirs[:-1][:depth] == path[:depth]]
            for depth in reversed(range(len(path)))
        )
        usual = max(next(filter(None, around), [0.0]))
        return max(own, min(usual, own * _LUCK ** (-1 / self.expected.value.numel())))

    def _flips(self, draws: int) -> _Flips:
        """Errors that are the factor larger either way flip all that is close. A backend flips some of it."""
        truth, found = self.expected.value, [(0.0, 0.0, 0.0, 0.0)]
        for own, *pushed in self._expectation.moves_by_flips(self.name, draws):
            for given, gain in (([own], 2.0), (pushed, 1.0)):
                moves = [tensor for tensor in given if tensor is not None and tensor.shape == truth.shape]
                found.append(
                    (
                        gain * math.hypot(*map(rms, moves)),
                        gain * sum(float(move.abs().max()) for move in moves),
                        gain * sum(_along(move, truth) for move in moves),
                        gain * sum(_stretch(move, truth) for move in moves),
                    )
                )
        return _Flips(*map(max, zip(*found, strict=True)))

    def _float_conformance(self, actual: Tensor, truth: Tensor, noise: Noise | None, draws: int) -> Check:
        if noise is None:
            return super()._float_conformance(actual, truth, noise, draws)
        actual, truth = real_parts(actual.to(truth.dtype), truth)
        error = (actual - truth).nan_to_num_(0, 0, 0)
        worst, self._flipped = self.against(noise, error, truth), 0.0
        if not worst.holds and (flips := self._flips(min(draws, _ROUNDS[-1]))).overall:
            worst, self._flipped = self._beside(flips, noise, error, truth), flips.overall
        return Check(
            worst.used, f"not conformant: {worst.text} by {self.tables['conformance.factor'].origin}"
        )

    def _beside(self, flips: _Flips, noise: Noise, error: Tensor, truth: Tensor) -> Check:
        """Flips give an error any shape, so only its size, its peak and its scale are held to a limit."""
        rounding, scale = noise.allowed(self.factor), rms(truth) or 1.0
        allowed = math.hypot(rounding, flips.overall)
        anyway = rounding + self.factor * flips.overall / math.sqrt(truth.numel())
        # Many flips turn a gradient and keep its norm. A few may lengthen it, as any unrelated error does.
        stretch = anyway + flips.stretch + min(flips.overall**2 / (2 * scale), _LONGER * scale)
        checks = [
            Check(share(seen, most), f"{name} is {seen / scale:.3g} and {most / scale:.3g} is allowed")
            for name, seen, most in (
                ("relative L2", rms(error), allowed),
                ("relative L2 along the truth", _along(error, truth), min(allowed, anyway + flips.along)),
                ("the relative change of its norm", _stretch(error, truth), min(allowed, stretch)),
            )
        ]
        checks.append(replace(noise, floor=noise.floor + 2 * flips.peak).peak(error, self.factor))
        worst = worst_check(checks)
        return replace(worst, text=f"beyond what close decisions explain, {worst.text}")

    def resolution(self, noise: Noise | None) -> float | None:
        if self._is_zero or (plain := super().resolution(noise)) is None:
            return None
        return math.hypot(plain, self._flipped / rms(self.expected.value))


def _parameter_path(gradient: str) -> list[str]:
    """The parts of the parameter's name. There are none for the gradient of an input."""
    source = label_of(gradient)
    return label_of(source).split(".") if kind_of(source) is ValueKind.PARAMETER else []


def _along(error: Tensor, truth: Tensor) -> float:
    """The root mean square of the part of an error that only scales the truth."""
    direction = truth.nan_to_num(0, 0, 0) / (rms(truth) or 1.0)
    return abs(float(torch.mean(error * direction)))


def _stretch(error: Tensor, truth: Tensor) -> float:
    """How far an error changes the root mean square of the truth."""
    return abs(rms(truth + error) - rms(truth))
