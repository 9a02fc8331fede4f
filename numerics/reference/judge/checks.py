"""Two checks of one output against one truth: is it adequate, and is it conformant?"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from numerics._support.formats.floats import FORMATS, HALVES, format_of, name_of
from numerics._support.formats.rounding import roundoff, ulp
from numerics._support.tensors import identical, is_inexact
from numerics.reference.bounds import underflow
from numerics.reference.expectation import Expectation
from numerics.reference.judge.integers import integer_conformance, material_differences
from numerics.reference.judge.limits import Check, share, worst_check
from numerics.reference.judge.measure import measure, real_parts
from numerics.reference.judge.noise import Noise
from numerics.reference.judge.patterns import pattern_checks
from numerics.reference.judge.records import Measurement
from numerics.reference.judge.truncation import TRUNCATED, truncation
from numerics.reference.scales import by_scale, without_fill
from numerics.reference.spreads.spread import rms, size_of

_DRAWS = 1, 12
"""How many draws are looked at first, and before any failure is declared."""
_DRAWS_IF_LARGE, _LARGE = (1, 3, 7, 12), 1 << 18
"""A large 16-bit output is looked at twice in between, since its draws are dear and tell more."""
_LEVELS = 16
"""Integers of this size may each be off by one level."""
_MANY = 100
"""With this many elements, an error is seldom small by luck."""
_NOISE = 30
"""A truth within this many times the rounding noise of float64 is zero."""
_NO_DIGITS = 0.5
"""An output whose relative L2 is less agrees with its truth in part, so that is no mere rounding noise."""
_FEW_FLIPS = 16
"""Where one sound run flips up to this many decisions, another may well flip none."""

NAN_TRUTH = "the truth is NaN throughout. Check the inputs and weights"
_OVERFLOWS_OTHERWISE = "sound arithmetic overflows too, in another way"
EMPTY_TRUTH = "it is empty, so only its shape and dtype were checked. Give a sample on which it is not"
_UNCHECKED = (
    "it comes from code that the graph does not show, such as a wrapped engine, and would be held against "
    "itself. Give the PyTorch model as the target, and the engine as a candidate"
)


def malformed(actual: Any, shape: torch.Size, dtype: torch.dtype | None) -> str | None:
    """How a result differs in kind, shape or dtype from what the graph gives."""
    if not isinstance(actual, Tensor):
        return f"got a {actual} in place of a tensor"
    if actual.shape != shape:
        return f"wrong shape: got {list(actual.shape)}, expected {list(shape)}"
    if actual.dtype != dtype:
        return f"wrong dtype: got {name_of(actual.dtype)}, expected {name_of(dtype)}"
    return None


class OutputChecks:
    """The limits of one output, against which any value for it can be held."""

    spares_draws = False
    """Whether the baseline alone is tried first. That is as strict, but leaves the resolution unknown."""

    def __init__(self, name: str, expectation: Expectation) -> None:
        self.name, self.expected, self._expectation = name, expectation.truth.outputs[name], expectation
        self.lineage = expectation.lineage[name]
        self.gate = expectation.quantised or self.lineage.gate
        """The name of the gate that it must meet."""
        self.tables = expectation.policy.tables
        self.factor = self.tables["conformance.factor"].value
        self._live = without_fill(self.expected.value) if is_inexact(self.expected.value) else None

    def conformance(
        self, actual: Tensor, found: Measurement | None = None, adequate: bool = True
    ) -> tuple[Check, Noise | None]:
        """Whether sound arithmetic explains a value's error, and the noise that this rests on."""
        truth = self.truth_for(actual)
        found = found or measure(actual, truth)
        if found.nonfinite_mismatches and self.is_out_of_range():
            # No backend is to blame for an infinity where the truth rounds to one.
            truth = torch.where(truth.to(actual.dtype).isinf(), truth.to(actual.dtype), truth)
            found = measure(actual, truth)
        if (
            found.max_abs_error
            and actual.is_floating_point()
            and (baseline := self._overflowed_baseline()) is not None
        ):
            return self._beside_overflows(actual, truth, baseline, adequate)
        return self._conformance(actual, truth, found, adequate)

    def _overflowed_baseline(self) -> Tensor | None:
        """The baseline, if an overflow or a NaN has changed it."""
        if (baseline := self.baseline()) is None:
            return None
        if self._expectation.overflows():
            is_harmless = identical(baseline, self._expectation.in_range().outputs[self.name])
            if not is_harmless:
                return baseline
        return baseline if bool((~baseline.isfinite() & self.expected.value.isfinite()).any()) else None

    def has_a_sound_shape(self, actual: Any) -> bool:
        """Whether close decisions give a sound run this shape too, as they do a list of detections."""
        if (
            not isinstance(actual, Tensor)
            or actual.dtype != self.lineage.dtype
            or not self.lineage.sized_by_data
        ):
            return False
        runs = (self._expectation.baseline(), *self._expectation.draws(_DRAWS[-1], self.factor))
        shapes = [self.expected.value.shape, *(run[self.name].shape for run in runs)]
        sizes = zip(actual.shape, zip(*shapes, strict=False), strict=False)
        return actual.ndim == len(shapes[0]) and all(min(seen) <= size <= max(seen) for size, seen in sizes)

    def measured(self, value: Tensor) -> Measurement:
        return measure(value, self.truth_for(value))

    def _beside_overflows(
        self, actual: Tensor, truth: Tensor, baseline: Tensor, strictly: bool
    ) -> tuple[Check, Noise | None]:
        """An element may lie between its truth and what the overflow makes of it. The rest is noise."""
        actual, baseline = actual.double(), baseline.double()
        whole = self._expectation.in_range().outputs[self.name].double()
        move = (baseline - (whole if whole.shape == truth.shape else truth)).nan_to_num_(0, 0, 0)
        is_lost, was_lost = (~value.isfinite() & truth.isfinite() for value in (actual, baseline))
        damaged = was_lost | (move != 0)
        if bool(is_lost.any()) and not bool(damaged.any()):
            return Check(math.inf, ""), None
        explained = (actual - truth).nan_to_num(0, 0, 0).clamp(move.clamp(max=0), move.clamp(min=0))
        rest = torch.where(is_lost, truth, actual - explained)
        check, noise = self._conformance(rest, truth, measure(rest, truth), strictly)
        if not (
            check.holds or strictly
        ):  # Sound kernels overflow in many ways, so only the rest can blame one.
            rest = torch.where(damaged, truth, rest)
            check, _ = self._conformance(rest, truth, measure(rest, truth), adequate=False)
            return replace(check, doubt=_OVERFLOWS_OTHERWISE if check.holds else None), None
        is_astray = check.holds and bool((is_lost & ~was_lost).any())
        return replace(check, doubt=_OVERFLOWS_OTHERWISE) if is_astray else check, noise

    def reported(self, actual: Tensor, found: Measurement) -> Measurement:
        return found

    def lack_of_truth(self) -> str | None:
        """Why agreement with the truth shows nothing, if so."""
        selection = self.expected.selection
        values = selection.scores if selection else self.expected.value
        if values.numel() and bool(values.isnan().all()) and not self.expected.lost:
            return NAN_TRUTH
        if self.expected.lost:
            return f"{self.expected.lost}. Check the inputs and weights"
        truths = self._expectation.truth.outputs.values()
        if not values.numel() and (
            self.lineage.sized_by_data or not any(truth.value.numel() for truth in truths)
        ):
            return EMPTY_TRUTH
        return _UNCHECKED if self.lineage.unchecked else None

    def resolution(self, noise: Noise | None) -> float | None:
        """The relative L2 error from which this output fails, as far as the runs so far tell."""
        noise = noise or self._noise(self.expected.value, 0)
        if noise is None or not (size := rms(noise.size)):
            return None
        # A failure must stand against draws too. They round at random, which doubles the variance.
        allowed = noise.allowed(self.factor * (math.sqrt(2) if len(noise.errors) == 1 else 1))
        return float(min(allowed / size, self.tables[f"gate.{self.gate}.relative_l2"].value))

    def is_out_of_range(self) -> bool:
        """Whether even the truth misses the gate once it is rounded to the output's dtype."""
        best = self.expected.value.to(self.lineage.dtype)
        return is_inexact(best) and not self.adequacy(best, measure(best, self.expected.value)).holds

    def truth_for(self, actual: Tensor) -> Tensor:
        selection, truth = self.expected.selection, self.expected.value
        return selection.reconcile(actual, truth) if selection else truth

    def baseline(self) -> Tensor | None:
        value = self._expectation.baseline()[self.name]
        return value if value.shape == self.expected.value.shape else None

    def baseline_adequacy(self) -> Check:
        """Whether a sound backend meets the gate at the requested precision."""
        baseline = self.baseline()
        if baseline is None:
            return Check(math.inf, "it changes shape")
        return self.adequacy(baseline, measure(baseline, self.truth_for(baseline)))

    def baseline_is_unlucky(self) -> bool:
        """Whether the baseline misses the gate only since a few close decisions went the other way."""
        (steady,) = self._expectation.steady_runs(0)
        value = steady.outputs[self.name]
        if not 0 < steady.flips <= _FEW_FLIPS or value.shape != self.expected.value.shape:
            return False
        limit = self.tables[f"gate.{self.lineage.gate}.relative_l2"].value
        close = all(
            own.shape == exact.shape and measure(own, exact).relative_l2 <= limit
            for key, call in self._expectation.run_with_fixed_decisions().calls.items()
            for own, exact in zip(steady.weighed.get(key, ()), call.weighed, strict=False)
        )
        return close and self.adequacy(value, measure(value, self.truth_for(value))).holds

    def adequacy(self, actual: Tensor, found: Measurement) -> Check:
        gate = f"gate.{self.gate}"
        limit, cosine = self.tables[f"{gate}.relative_l2"], self.tables[f"{gate}.cosine"]
        if found.nonfinite_mismatches:
            where = f"{found.nonfinite_mismatches:,} of {found.elements:,} elements"
            return Check(math.inf, f"not adequate: NaN or inf differs from the truth in {where}")
        if format_of(actual.dtype) is None:
            wrong = material_differences(actual, self.expected, limit.value)
            text = (
                f"not adequate: {wrong:,} of {found.elements:,} elements differ, "
                f"and {limit.origin} allows a share of {limit.value:g}"
            )
            used = share(wrong, limit.value * found.elements)
            if self.lineage.is_amount:
                is_fine = found.max_abs_error <= 1 and rms(self.expected.value.double()) >= _LEVELS
                used = min(used, share(found.relative_l2, limit.value), 1.0 if is_fine else math.inf)
            return Check(used, text)
        if self._expectation.ignores_shifts and self._live is None:
            error = (actual.double() - self.expected.value).nan_to_num_(0, 0, 0)
            found = measure(actual := actual.double() - error.mean(-1, keepdim=True), self.expected.value)
        checks = [
            Check(
                share(found.relative_l2, limit.value),
                f"not adequate: relative L2 is {found.relative_l2:.3g}, "
                f"and {limit.origin} allows {limit.value:g}",
            ),
            Check(
                # The root makes this a share of the angle, as the other is of the length.
                math.sqrt(share(max(1 - found.cosine - 2.0**-50, 0), 1 - cosine.value)),
                f"not adequate: cosine is {found.cosine:.9g}, "
                f"and {cosine.origin} asks for {cosine.value:.12g}",
            ),
        ]
        if self._live is not None:
            apart = measure(actual[self._live], self.expected.value[self._live]).relative_l2
            text = (
                f"relative L2 apart from the mask's fill is {apart:.3g}, "
                f"and {limit.origin} allows {limit.value:g}"
            )
            checks.append(Check(share(apart, limit.value), f"not adequate: {text}"))
        worst = worst_check(checks)
        may_be_zero = found.max_abs_error <= limit.value and found.relative_l2 >= _NO_DIGITS
        if not worst.holds and may_be_zero and self._truth_is_zero():
            return Check(share(found.max_abs_error, limit.value), "")
        return worst

    def _truth_is_zero(self) -> bool:
        """A result such as `x - x.mean()` summed has no size for an error to be relative to."""
        truth = self.expected.value
        noise = [rms(sample - truth) for sample in self._samples(_DRAWS[-1])]
        return rms(truth) <= _NOISE * max(noise, default=0.0) * roundoff("float64") / roundoff(
            self.lineage.gate
        )

    def _samples(self, draws: int) -> list[Tensor]:
        values = [run.outputs[self.name] for run in self._expectation.noise_runs(draws)]
        truth = self.expected.value
        return [value.to(truth.dtype) for value in values if value.shape == truth.shape]

    def _noise(self, truth: Tensor, draws: int) -> Noise | None:
        """None for integers, and where no sound run has the truth's shape."""
        form = format_of(self.lineage.dtype)
        if form is None or not (samples := self._samples(draws)):
            return None
        size = size_of(real_parts(truth, truth)[0])
        steps = 0 if self.lineage.exact else self.tables["conformance.floor_ulp"].value

        def error(sample: Tensor) -> Tensor:
            return torch.sub(*real_parts(sample.to(truth.dtype), truth)).nan_to_num_(0, 0, 0)

        noise = Noise(size, steps * ulp(size, form).clamp_(min=underflow(form)), list(map(error, samples)))
        if self._expectation.blocked_tolerance is None:
            return noise
        wide = self._expectation.steady_runs(0)[0].outputs[self.name]
        return replace(noise, without_sums=error(wide)) if wide.shape == truth.shape else noise

    def _conformance(
        self, actual: Tensor, truth: Tensor, found: Measurement, adequate: bool
    ) -> tuple[Check, Noise | None]:
        """The check, and the noise that it rests on. Draws are made only until it holds."""
        if found.nonfinite_mismatches or not found.max_abs_error:
            return Check(math.inf if found.nonfinite_mismatches else 0.0, ""), None
        many = found.elements >= _MANY
        rounds: tuple[int, ...] = _DRAWS
        # In 16 bits, rounding the results is most of the error, and the baseline alone describes that.
        if self.lineage.gate in HALVES and many:
            rounds = 0, *(_DRAWS_IF_LARGE if found.elements >= _LARGE else _DRAWS)
        elif self.spares_draws and many:
            rounds = 0, *_DRAWS
        for draws in rounds:
            noise = self._noise(truth, draws)
            if is_inexact(actual):
                check = self._float_conformance(actual, truth, noise, draws)
            else:
                check = integer_conformance(actual, self.name, self._expectation, draws)
            if (
                not (draws or check.holds)
                and self.gate == "float32"
                and check.used < self._expectation.leeway
            ):
                check = replace(check, used=check.used / self._expectation.leeway)
            if check.holds and not check.doubt:
                break
            # An output that fails anyway is spared the last round, unless flips may be why.
            if draws and noise and many and not adequate and not self._expectation.reach(self.name, draws):
                break
        if check.holds and self.lineage.is_nonnegative and (count := int((actual < 0).sum())):
            check = Check(
                math.inf, f"not conformant: {count:,} values are negative, which its last op never gives"
            )
        if check.holds and not self.lineage.may_truncate and (cut := truncation(actual, truth)):
            check = Check(TRUNCATED, f"not conformant: {cut}")
        return check, noise

    def _float_conformance(self, actual: Tensor, truth: Tensor, noise: Noise | None, draws: int) -> Check:
        if noise is None:
            return Check(math.inf, "not conformant: the baseline has another shape")
        actual, truth = real_parts(actual.to(truth.dtype), truth)
        error = (actual - truth).nan_to_num_(0, 0, 0)
        worst = self.against(noise, error, truth)
        if not worst.holds and (reach := self._expectation.reach(self.name, draws)):
            worst = self.against(noise, reach.beyond(error), truth)
            worst = replace(worst, text=f"beyond what close decisions explain, {worst.text}")
        origin = self.tables["conformance.factor"].origin
        return Check(worst.used, f"not conformant: {worst.text} by {origin}")

    def against(self, noise: Noise, error: Tensor, truth: Tensor) -> Check:
        checks = [noise.overall(error, self.factor), noise.peak(error, self.factor)]
        # Small elements have their own noise. Functions such as sigmoid are only good to an absolute error.
        least = 2 * roundoff(self.lineage.gate) * min(float(noise.size.max()), 1.0)
        if self.lineage.is_exponential:  # It is good to a relative error, but may be flushed to zero.
            least = min(least, FORMATS[self.lineage.gate].smallest_normal)
        for sizes, (own, floors, *others) in by_scale(noise.size, [error, noise.floor, *noise.errors], least):
            among = f"among values up to {float(sizes.max()):.3g}, "
            band = Noise(sizes, floors.clamp(min=least), others)
            found = band.overall(own, 2 * self.factor), band.peak(own, 2 * self.factor)
            checks += [Check(check.used, among + check.text) for check in found]
        worst = worst_check(checks)
        # In float32 the noise is that of a kernel's own algorithm, which may well be uneven or biased.
        if worst.holds and self.gate not in ("float32", "float64") and error.numel() >= _MANY:
            return worst_check([worst, *pattern_checks(error, truth, noise.to_nearest(), self.factor, least)])
        return worst
