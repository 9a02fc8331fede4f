"""Why quantising a tensor loses what it does, read from its values before and after."""

import math

import torch
from torch import Tensor

from numerics.model.quantised.records import Operand

CLIPPING, OUTLIERS, CHANNELS = "clipping", "outlier_range", "per_tensor_scale"
COARSE_WEIGHTS, COARSE_ACTIVATIONS = "coarse_weights", "coarse_activations"
_BULK = 0.9
_STRETCH = 8.0
"""The largest value over the bulk's, from which it is an outlier. For a normal sample that is about 3."""
_SPREAD = 4.0
_SORTED = 1 << 16
"""About how many values stand for a large tensor, wherever they must be sorted."""


def loss_of(operand: Operand) -> float:
    """The relative L2 error, each value counted as no larger than the bulk, so that outliers hide nothing."""
    if operand.rounded is None:
        return 0.0
    exact = _finite(operand.exact)
    size = float(exact.abs().clamp(max=_bulk(exact)).norm())
    return float((_finite(operand.rounded) - exact).norm()) / size if size else 0.0


def cause_of(operand: Operand, levels: int | None) -> tuple[str, str]:
    """The cause, and its evidence. `levels` is how many values an integer format has."""
    x, name = _finite(operand.exact), operand.name
    bulk, largest = _bulk(x), float(x.abs().max())
    tail = f"{name} reaches {largest:.3g}, while 90% of its values are within {bulk:.3g}"
    if operand.rounded is None:
        if largest > _STRETCH * bulk:
            return OUTLIERS, f"{tail}, and the kernel takes its scale from the largest"
        return COARSE_ACTIVATIONS, f"the kernel rounds {name}, which reaches {largest:.3g}"
    y = _finite(operand.rounded)
    is_bulk = x.abs() <= bulk
    error, size = _rms((x - y)[is_bulk & (x != 0)]), _rms(x[is_bulk & (x != 0)])
    share, used = error / (size or 1), len(_some(y[is_bulk]).unique())
    whole = _rms(x - y) / (_rms(x) or 1)
    # A range that is wide for the bulk may still cut the tips off its outliers, which is the lesser loss.
    is_wide = share > whole and float(y.abs().max()) > _STRETCH * bulk
    if found := (None if is_wide else _clipping(x, y, operand)) or _channels(x, y, operand):
        return found
    # A normal sample spans 5.5 times its bulk, and rounding errs by a step over the root of 12.
    is_stretched = share > 0.5 or (levels is not None and error > 2 * 5.5 * bulk / levels / math.sqrt(12))
    loss = f"they err by {share:.1%}" + (
        f", on {used} of the format's values" if used <= (levels or 256) else ""
    )
    if is_stretched and largest > _STRETCH * bulk:
        return OUTLIERS, f"{tail}: {loss}"
    if is_stretched and not operand.is_weight and operand.reach > _STRETCH * bulk:
        return OUTLIERS, f"the scale was set for values up to {operand.reach:.3g}, and {tail}: {loss}"
    count = len(_some(y).unique())
    text = f"rounding moves {name} by {whole:.1%}" + (
        f", to {count} different values" if count <= 256 else ""
    )
    return COARSE_WEIGHTS if operand.is_weight else COARSE_ACTIVATIONS, text


def _clipping(x: Tensor, y: Tensor, operand: Operand) -> tuple[str, str] | None:
    """Where most of the error lies past the ends of the tensor's range, or of each channel's."""
    levels = _some(y).unique()
    if len(levels) < 2 and not y.any():
        return None
    least = float(levels.diff().min()) / 2 if len(levels) > 1 else 0.0
    for rows in (1, *([len(x)] if operand.is_weight and x.ndim > 1 and len(levels) > 256 else [])):
        ours, theirs = x.reshape(rows, -1), y.reshape(rows, -1)
        low, high, error = theirs.amin(1, True), theirs.amax(1, True), (ours - theirs).abs()
        half_step = (error * ((theirs > low) & (theirs < high))).amax(1, True).clamp(min=least)
        beyond = ((ours < low - 2 * half_step) | (ours > high + 2 * half_step)) & (low.ne(0) | high.ne(0))
        if error[beyond].square().sum() > error.square().sum() / 2:
            count = int(((ours < low - half_step) | (ours > high + half_step)).sum())
            return CLIPPING, (
                f"{count:,} of the {x.numel():,} values of {operand.name} ({count / x.numel():.1%}) are "
                f"clipped: the range is {float(y.min()):.3g} to {float(y.max()):.3g}, and they run from "
                f"{float(x.min()):.3g} to {float(x.max()):.3g}"
            )
    return None


def _channels(x: Tensor, y: Tensor, operand: Operand) -> tuple[str, str] | None:
    """With a scale for each channel, a small channel would be as accurate as a large one."""
    if not operand.is_weight or x.ndim < 2:
        return None
    x, y = x.flatten(1), y.flatten(1)
    typical = x.abs().kthvalue(math.ceil(0.75 * x.shape[1]), 1).values
    live = typical.argsort()[int((typical == 0).sum()) :]
    if len(live) < 2:
        return None
    small, large = live[: (len(live) + 3) // 4], live[-1]
    spread = float(typical[large] / typical[small[-1]])
    low, high = (_rms(x[tensor] - y[tensor]) / _rms(x[tensor]) for tensor in (small, large))
    if spread < _SPREAD or low < (_SPREAD - 1) * high:
        return None
    return CHANNELS, (
        f"the channels of {operand.name} share a scale, and differ by a factor of {spread:.3g}: "
        f"the smallest quarter err by {low:.1%}, and the largest by {high:.1%}"
    )


def _finite(values: Tensor) -> Tensor:
    return torch.atleast_1d(values.detach().cpu().double()).nan_to_num(0, 0, 0)


def _some(values: Tensor) -> Tensor:
    return values.flatten()[:: values.numel() // _SORTED | 1]


def _bulk(x: Tensor) -> float:
    sizes = _some(x[x != 0]).abs()
    return float(sizes.kthvalue(math.ceil(_BULK * len(sizes))).values) if len(sizes) else 0.0


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt()) if values.numel() else 0.0
