"""A stage on the way, which spells some ops as others."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from numerics._support.torch_internals import Args, DispatchMode, Kwargs, OpOverload, decomposed, is_mutating
from numerics.policy.ops import family
from numerics.reference.calls import NamedCall

Spelling = Callable[[NamedCall], Tensor | None]
"""Computes a call from other ops. None leaves the call as it is."""


class Respelling(DispatchMode):
    """The ops of a spelling go on to the next stage, and never come back to this one."""

    def __init__(self, name: str, spellings: Mapping[str, Spelling], evidence: str, source: str) -> None:
        super().__init__()
        self._name, self._spellings, self._evidence, self._source = name, spellings, evidence, source
        self.changed: set[str] = set()
        """The ops that it has changed so far."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        return self.run(op, args, kwargs or {})

    def run(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        """Called directly, it also sees the composite ops that PyTorch would take apart first."""
        if not isinstance(op, OpOverload):
            return op(*args, **kwargs)
        spelling = self._spellings.get(family(str(op)))
        call = NamedCall(op, args, kwargs)
        if spelling and not is_mutating(op) and _is_real(call) and (result := spelling(call)) is not None:
            self.changed.add(call.name)
            return result
        parts = decomposed(self, op, args, kwargs)
        return op(*args, **kwargs) if parts is NotImplemented else parts

    def evidence(self) -> list[Mapping[str, Any]]:
        """An entry like those of a policy's rules, if it has changed anything."""
        rule = f"{self._name} changes {', '.join(sorted(self.changed))}"
        return [{"rule": rule, "evidence": self._evidence, "source": self._source}] if self.changed else []


def _is_real(call: NamedCall) -> bool:
    first = call.first
    return not isinstance(first, Tensor) or (first.is_cpu and first.is_floating_point() and first.numel() > 0)
