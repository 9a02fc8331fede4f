"""What one call of a backend or a candidate came to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from numerics.model.capture.effects import Effects
from numerics.model.quantised.records import Audit


@dataclass(frozen=True)
class Run:
    """What one call gave."""

    outputs: tuple[Any, ...]
    ran_dtype: str | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    """For the report. No verdict depends on them."""
    seconds: Mapping[str, float] = field(default_factory=dict)
    changed_inputs: tuple[int, ...] = ()
    """The places of the inputs that it wrote to."""
    unmodelled: tuple[str, ...] = ()
    """The ops that a simulation left to eager PyTorch."""
    compiles: int = 0
    """How often the backend compiled for this call."""
    names: tuple[str, ...] | None = None
    """A shipped thing's own name for each output. A program's outputs come in its order, and have none."""
    digits: int | None = None
    """How many significant digits are left of outputs that were saved as text."""
    effects: Effects | None = None
    """All that a shipped thing was seen to do."""
    exposed: Mapping[str, Any] = field(default_factory=dict)
    """Each tensor that a candidate gave, by its own name. Saved outputs may hold intermediate ones."""
    graphs: int = 0
    """How many graphs `torch.compile` has made for it."""
    uncompiled: bool = False
    """Whether `torch.compile` was asked, and left all of it to eager PyTorch."""
    is_deployed: bool = False
    """Whether it is the very thing that ships, so that it may keep values as wide as it likes."""
    side_effects: tuple[str, ...] = ()
    """What it did that the eager model does not."""
    unjudged: Mapping[str, str] = field(default_factory=dict)
    """The Python numbers that the model returns and that could not be compared, each with why."""
    repeated: tuple[Any, ...] | None = None
    """The outputs of the first timed call that gave other ones."""
    notes: tuple[str, ...] = ()
    """For the report, such as that a flipped decision was held."""
    audit: Audit | None = None
    """Set if it is quantised: whether it computed what its quantised graph says."""
    narrow_sums: bool | None = None
    """Whether it summed any product in 16 bits. Only a simulation knows."""

    def reported(self) -> dict[str, Any]:
        """The details, with the facts that reports and recordings list among them."""
        facts: dict[str, Any] = {"changed_inputs": self.changed_inputs, "unmodelled": self.unmodelled}
        facts["side_effects"] = self.side_effects
        facts["kernel_faults"] = [fault.op.node for fault in self.audit.kernel_faults] if self.audit else ()
        listed: dict[str, Any] = {key: list(value) for key, value in facts.items() if value}
        listed |= {} if self.narrow_sums is None else {"narrow_sums": self.narrow_sums}
        return {**self.details, **listed, **({"unjudged": dict(self.unjudged)} if self.unjudged else {})}


@dataclass(frozen=True)
class Stopped:
    """A call that gave no outputs."""

    stage: str
    reason: str
    at_limit: bool = False
    """Whether time or memory ran out, which says nothing of the backend."""
    uncompiled: bool = False
    """Whether the backend would have left the whole program to PyTorch."""
    spoils_device: bool = False
    """Whether the GPU's context is lost to its process."""
    has_crashed: bool = False
    """Whether its process died."""
    lacks_backward: bool = False
    is_absent: bool = False
    """Whether outputs that come from elsewhere have none for this call."""
    is_unfaithful: bool = False
    """Whether the candidate's own graph cannot make a call that its model makes."""
    compiles: int = 0
