"""Results that are cut where they should be rounded. No bound sees that, since they err by under a step."""

from torch import Tensor

from numerics._support.formats.floats import FORMATS, HALVES, name_of
from numerics._support.formats.rounding import round_to, ulp

TRUNCATED = 2.0
"""The share of its tolerance that such a result is said to use: it errs twice as much as a rounded one."""
_WITNESSES, _NEARLY_ALL = 16, 0.98


def truncation(actual: Tensor, exact: Tensor) -> str | None:
    """A description, if `actual` is the float64 `exact` cut to 16 bits. Tensor cores may cut float32."""
    name = name_of(actual.dtype)
    if name not in HALVES or actual.numel() < _WITNESSES:
        return None
    same = actual == (cut := round_to(exact, name, "truncate"))
    if int(same.sum()) < _NEARLY_ALL * int(exact.isfinite().sum()):
        return None
    # Double rounding moves only near ties, and a repeated value is one witness.
    clear = (exact - cut).abs() > 0.75 * ulp(exact, FORMATS[name])
    clear &= exact.abs() >= FORMATS[name].smallest_normal
    witnesses = clear & same
    if int(witnesses.sum()) < _NEARLY_ALL * int(clear.sum()) or len(cut[witnesses].unique()) < _WITNESSES:
        return None
    return f"it is truncated to {name}, not rounded to nearest, which biases it towards zero"
