"""The quantised formats, each of which has a gate. Importing this does not import torch."""

from typing import Any

from numerics._support.errors import NumericsError, unknown
from numerics._support.formats.floats import FLOATS, float_name, name_of

QUANTISED = {
    "int4": 16,
    "float4_e2m1fn": None,
    "float8_e5m2": None,
    "float8_e5m2fnuz": None,
    "float8_e4m3fn": None,
    "float8_e4m3fnuz": None,
    "int8": 256,
}
"""The coarsest first, with the number of values where they are evenly spaced."""
_ALIASES = {
    **dict.fromkeys(("i8", "uint8", "qint8", "quint8"), "int8"),
    **dict.fromkeys(("i4", "uint4", "quint4x2"), "int4"),
    **dict.fromkeys(("fp8", "float8", "e4m3", "float8_e4m3", "mxfp8"), "float8_e4m3fn"),
    "e5m2": "float8_e5m2",
    **dict.fromkeys(("fp4", "float4", "float4_e2m1", "float4_e2m1fn_x2", "nvfp4", "mxfp4"), "float4_e2m1fn"),
}
INT16 = 2**15


def quantised_name(spelling: object) -> str | None:
    word = name_of(str(spelling).strip().lower())
    word = _ALIASES.get(word, word)
    return word if word in QUANTISED else None


def gate_name(spelling: object) -> str:
    """The canonical name of a floating or a quantised format."""
    try:
        return quantised_name(spelling) or float_name(spelling)
    except NumericsError:
        raise NumericsError(unknown("dtype", str(spelling), (*FLOATS, *QUANTISED))) from None


def largest_pair(weights: Any) -> int:
    """Of the sums of each two neighbours along the last axis, in an array or a tensor of wide integers."""
    pairs = weights[..., :-1:2] + weights[..., 1::2]
    return 0 if 0 in pairs.shape else int(abs(pairs).max())
