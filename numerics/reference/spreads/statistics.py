"""Variances, norms and products: sums whose terms are themselves computed."""

import math

import torch
from torch import Tensor

from numerics.reference.spreads.spread import Spread, WideCall, drift_of_equal_terms, rounded, size_of, summed


def _mean_and_variance(terms: float, mean: Tensor, variance: Tensor) -> tuple[Spread, Spread]:
    """Welford's algorithm and two passes both lose a share of mean times deviation, never of mean squared."""
    deviation = variance.sqrt()
    of_mean = summed(terms, mean + deviation, mean)
    drift = Spread(2 * mean * deviation, mean * deviation / min(math.sqrt(terms), 2))
    return of_mean, summed(terms, variance, variance) + rounded(2 * variance) + drift


def variance(call: WideCall) -> list[Spread]:
    values, size = call.first, size_of(call.results[0])
    dims = call.given.get("dim") or None
    mean = size_of(values.mean(dims)).reshape(size.shape)
    is_root = call.name.startswith("std")
    of_mean, of_variance = _mean_and_variance(call.terms_per_result(), mean, size**2 if is_root else size)
    # Two passes over constant data give the square of the mean's error, which this covers.
    if is_root:
        return [of_variance * (0.5 / size).nan_to_num(0, 0) + of_mean * (size == 0), of_mean]
    return [of_variance + of_mean * (mean * 2.0**-16 * (size < mean**2 * 2.0**-32)), of_mean]


def relative(call: WideCall) -> list[Spread]:
    """Vector norms and products, in which nothing cancels. Each factor of a product is one more rounding."""
    size = size_of(call.results[0])
    if call.name not in ("prod", "cumprod"):
        order = call.given.get("ord", call.given.get("p"))
        root = 1 / abs(order) if isinstance(order, int | float) and 0 < abs(order) < 1 else 1
        powered = size * size_of(size.log()) if order not in (None, 1, 2, "fro") else 0.0
        return [summed(call.terms_per_result(), size, size) * root + rounded(size + powered)]
    along = call.first.shape[call.given["dim"]] if call.name == "cumprod" and call.first.ndim else 1
    return [rounded(size * math.sqrt(max(call.terms_per_result(), along)))]


def normalized(call: WideCall) -> list[Spread]:
    """(x - mean) * rstd * weight + bias."""
    given, values = call.given, call.first
    weight, bias = (None if given.get(key) is None else size_of(given[key]) for key in ("weight", "bias"))
    if not values.numel():
        return [Spread()]
    grouped, dims, channel = _grouping(call)
    eps = given.get("eps") or 0.0
    fixed = given.get("running_var") is not None and not given.get(
        "training", given.get("use_input_stats", "with_update" in str(call.op))
    )
    terms = math.prod(grouped.shape[dim] for dim in dims)
    if fixed:
        mean, var = (given[key].reshape(channel) for key in ("running_mean", "running_var"))
        of_mean, of_var = Spread(inner=size_of(mean)), rounded(size_of(var))
    elif call.name == "rms_norm":
        mean, var = values.new_zeros(()), grouped.abs().square().mean(dims, keepdim=True)
        of_mean, of_var = Spread(), summed(terms, size_of(var), size_of(var))
    else:
        var, mean = torch.var_mean(grouped, dims, correction=0, keepdim=True)
        of_mean, of_var = _mean_and_variance(terms, size_of(mean), size_of(var))
        of_mean = of_mean + drift_of_equal_terms(terms, size_of(mean), size_of(var).sqrt())
        if call.name in ("batch_norm", "instance_norm"):  # These store the mean before they use it.
            of_mean = of_mean + Spread(inner=size_of(mean))
    rstd = size_of((var + eps).rsqrt())
    unit = size_of((grouped - mean) * rstd)
    of_rstd = of_var * (0.5 * rstd**2) + rounded(2.0)
    spread = (
        (of_mean + rounded(size_of(grouped) + size_of(mean))) * rstd + of_rstd * unit + Spread(inner=unit)
    )
    spread = _reshaped(spread, grouped.shape, values.shape)
    if weight is not None:
        spread = spread * (weight.reshape(channel) if channel else weight)
    if bias is not None:
        spread = spread + Spread(inner=bias.reshape(channel) if channel else bias)

    def saved(index: int, statistic: Spread) -> Spread:
        result = call.results[index]
        fits = isinstance(result, Tensor) and result.numel() == var.numel()
        return _reshaped(statistic, var.shape, result.shape) if fits else Spread()

    # A running mean also keeps the errors that a channel's values shared in earlier calls.
    running = [of_mean + rounded(size_of(var).sqrt()), of_var]
    statistics = [of_rstd * rstd] if call.name == "rms_norm" else [of_mean, of_rstd * rstd, *running]
    if "with_update" in str(call.op):
        statistics.insert(2, Spread())
    return [
        spread,
        *(saved(index, statistic) for index, statistic in enumerate(statistics[: len(call.results) - 1], 1)),
    ]


def _grouping(call: WideCall) -> tuple[Tensor, tuple[int, ...], tuple[int, ...]]:
    """The input laid out so that the given dims are reduced, and the shape of a per-channel value."""
    values, given = call.first, call.given
    channel = (-1, *[1] * (values.ndim - 2))
    if call.name in ("layer_norm", "rms_norm"):
        return values, tuple(range(-len(given["normalized_shape"]), 0)), ()
    if call.name == "group_norm":
        return values.reshape(len(values), given.get("num_groups", given.get("group")), -1), (2,), channel
    spatial = tuple(range(2, values.ndim))
    return values, spatial if call.name == "instance_norm" else (0, *spatial), channel


def _reshaped(spread: Spread, old: torch.Size, new: torch.Size) -> Spread:
    parts = (spread.worst, spread.typical, spread.inner)
    return Spread(*(torch.as_tensor(part, dtype=torch.float64).expand(old).reshape(new) for part in parts))
