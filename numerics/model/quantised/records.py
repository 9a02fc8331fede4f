"""What is known of a quantised op, whichever library made it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

SATURATION, WRONG_KERNEL = "int16_saturation", "wrong_kernel"


@dataclass(frozen=True)
class QuantisedOp:
    """An op that reads quantised values, and can be left in float by itself."""

    node: str
    op: str
    module: str = ""
    file: str | None = None
    line: int | None = None
    op_type: str | None = None
    """That of an ONNX node."""


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor before and after quantisation. A weight has its output channels first."""

    name: str
    exact: Tensor
    rounded: Tensor | None
    """None where a kernel quantises it out of sight."""
    is_weight: bool = False
    reach: float = 0.0
    """The largest magnitude that a fixed scale allows, where that is known."""


@dataclass(frozen=True)
class KernelFault:
    """A result that is not what the quantised graph says."""

    op: QuantisedOp
    cause: str
    evidence: str
    used: float
    """Its error over what is allowed."""
    remedy: str | None = None
    """A session entry of ONNX Runtime's, with which the same call was seen to be right."""

    def __str__(self) -> str:
        remedy = f". With the session entry {self.remedy} it is right" if self.remedy else ""
        return f"{self.cause} in {self.op.node}: {self.evidence}{remedy}"


@dataclass(frozen=True)
class Audit:
    """Whether one call computed what its quantised graph says."""

    format: str = "int8"
    """The narrowest that it is quantised to, which picks the gate."""
    used: float = 0.0
    """The largest share of any allowance."""
    kernel_faults: tuple[KernelFault, ...] = ()
    """The worst first."""
    is_checked: bool = False
    """Whether anything could be held against its own arithmetic."""
    note: str | None = None
    """Why less could be than was meant."""
    is_whole: bool = False
    """Whether the whole call was, from its inputs to its outputs."""
    unquantised: Mapping[str, Tensor] = field(default_factory=dict)
    """What a callable gives with its quantisers left out, where that was asked."""


def worst_first(kernel_faults: list[KernelFault]) -> tuple[KernelFault, ...]:
    """One for each op."""
    ranked = sorted(kernel_faults, key=lambda fault: fault.used)
    return tuple(sorted({fault.op: fault for fault in ranked}.values(), key=lambda fault: -fault.used))
