"""Floating-point formats and the spellings of dtypes. Importing this does not import torch."""

from dataclasses import dataclass

from numerics._support.errors import NumericsError, unknown


@dataclass(frozen=True)
class Format:
    """A binary floating-point format."""

    name: str
    precision: int
    """Significant bits, the hidden one included."""
    min_exponent: int
    max: float

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounding to nearest."""
        return 2.0**-self.precision

    @property
    def smallest_normal(self) -> float:
        return 2.0**self.min_exponent

    @property
    def smallest(self) -> float:
        return 2.0 ** (self.min_exponent - self.precision + 1)


def _ieee(name: str, precision: int, max_exponent: int) -> Format:
    return Format(name, precision, 1 - max_exponent, (2 - 2.0 ** (1 - precision)) * 2.0**max_exponent)


FORMATS = {
    other.name: other
    for other in (
        _ieee("float64", 53, 1023),
        _ieee("float32", 24, 127),
        _ieee("tf32", 11, 127),
        _ieee("float16", 11, 15),
        _ieee("bfloat16", 8, 127),
        _ieee("float8_e5m2", 3, 15),
        Format("float8_e4m3fn", 4, -6, 448.0),
        Format("float8_e4m3fnuz", 4, -7, 240.0),
        Format("float8_e5m2fnuz", 3, -15, 57344.0),
        Format("float8_e8m0fnu", 1, -127, 2.0**127),
    )
}
FLOATS = ("bfloat16", "float16", "float32", "float64")
HALVES = ("bfloat16", "float16")

_COMPONENTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
_ALIASES = {
    **dict.fromkeys(("f16", "fp16", "half"), "float16"),
    **dict.fromkeys(("bf16", "bfp16"), "bfloat16"),
    **dict.fromkeys(("f32", "fp32", "float", "single"), "float32"),
    **dict.fromkeys(("f64", "fp64", "double"), "float64"),
}


def name_of(dtype: object) -> str:
    """`float16` for `torch.float16`."""
    return str(dtype).removeprefix("torch.")


def float_name(spelling: object) -> str:
    """The canonical name of a floating dtype, from a torch dtype or any usual spelling."""
    word = name_of(str(spelling).strip().lower())
    word = _ALIASES.get(word, word)
    if word not in FLOATS:
        raise NumericsError(unknown("dtype", str(spelling), FLOATS))
    return word


def format_of(dtype: object) -> Format | None:
    """The format of a floating dtype or of a complex dtype's parts; None for any other."""
    name = name_of(dtype)
    return FORMATS.get(_COMPONENTS.get(name, name))


def is_wider(first: str, second: str) -> bool:
    """Whether format `first` has more precision than `second`."""
    return FORMATS[first].precision > FORMATS[second].precision
