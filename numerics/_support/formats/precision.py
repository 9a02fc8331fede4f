"""How a model's precision is lowered before it is checked."""

from dataclasses import dataclass

from numerics._support.errors import NumericsError
from numerics._support.formats.floats import FLOATS, HALVES, float_name, name_of
from numerics._support.formats.quantised import QUANTISED, gate_name


@dataclass(frozen=True)
class Precision:
    """A cast of a model's floating weights and inputs, or an autocast. With neither, nothing is lowered."""

    dtype: str | None = None
    autocast: str | None = None
    """The dtype that autocast lowers ops to. Without it, the model's own autocast regions are lifted."""
    device: str = "cpu"
    """Whose lists say which ops those are."""
    quantised: str | None = None
    """The format that a candidate is declared to be quantised to. The model itself stays as it is."""

    @classmethod
    def of(cls, spelling: object, autocast: object = None) -> "Precision":
        lowered = None if autocast is None else float_name(autocast)
        if lowered not in (None, *HALVES):
            raise NumericsError(f"autocast cannot lower ops to {lowered}. Give float16 or bfloat16.")
        name = None if spelling is None else gate_name(spelling)
        return cls(None, lowered, quantised=name) if name in QUANTISED else cls(name, lowered)

    def stored(self, dtype: object) -> str:
        """The dtype that a weight or an input of `dtype` gets."""
        return self.dtype if self.dtype and name_of(dtype) in FLOATS else name_of(dtype)


AS_IS = Precision()
