"""Noting, without changing anything, which ops a test uses that another device computes differently."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from numerics._support.formats.floats import HALVES
from numerics._support.torch_internals import Args, Kwargs, OpOverload, pure_form
from numerics.model.program.locations import is_inside_torch_testing
from numerics.policy.ops import SUMMING
from numerics.policy.rules import Site
from numerics.pytest_plugin.portability.records import Objection
from numerics.pytest_plugin.portability.refusals import refusal
from numerics.pytest_plugin.portability.roles import role_of
from numerics.runners.simulation.device import Device, device_for
from numerics.runners.simulation.interception import SAME_EVERYWHERE, Interceptor


class Effect(NamedTuple):
    """How an op in one dtype depends on the device."""

    op: str
    dtype: str = ""
    modelled: bool = False
    differs: bool = False
    sums: bool = False
    weak: bool = False
    """Both devices round it more than once."""
    is_open: bool = False
    """The device has a choice of how to compute it, or its atomics race."""
    retypes: bool = False
    """A result has another dtype there."""
    draws: bool = False


@dataclass(frozen=True)
class Touched:
    """The ops of a run whose results may depend on the device."""

    effects: frozenset[Effect] = frozenset()
    unseen: frozenset[str] = frozenset()
    """Where ops ran that could not be watched."""

    @property
    def differing(self) -> set[str]:
        return {effect.op for effect in self.effects if effect.differs}

    @property
    def unmodelled(self) -> set[str]:
        return {effect.op for effect in self.effects if not effect.modelled}

    @property
    def sums(self) -> set[tuple[str, str]]:
        """Each op that accumulates, with its dtype."""
        return {(effect.op, effect.dtype) for effect in self.effects if effect.sums}

    def draws(self) -> bool:
        return any(effect.draws for effect in self.effects)

    def has_choice(self) -> bool:
        return any(effect.is_open for effect in self.effects)

    def half_precision(self) -> bool:
        """Whether an op may lose more than one rounding of a 16-bit format."""
        return any(effect.weak or (effect.sums and effect.dtype in HALVES) for effect in self.effects)


class Differences:
    """What the two devices' policies say of a call."""

    def __init__(self, cuda: Device) -> None:
        self.cuda, self._cpu = cuda, device_for("pytorch-cpu")
        self._known: dict[Site, Effect | None] = {}

    def of(
        self, op: OpOverload, args: Args, kwargs: Kwargs, dtype: torch.dtype, kind: str | None
    ) -> Effect | None:
        site = self.cuda.site(pure_form(op) or op, args, kwargs, dtype, None)
        if site not in self._known:
            self._known[site] = self._at(site, kind)
        return self._known[site]

    def _at(self, site: Site, kind: str | None) -> Effect | None:
        there, rules = self.cuda.arithmetic(site)
        here, _ = self._cpu.arithmetic(site)
        if not rules:
            return None if kind in SAME_EVERYWHERE else Effect(site.op, site.dtype)
        sums, is_open = kind in SUMMING, there.order == "shuffled" or bool(self.cuda.open_choices(site))
        differs = sums or is_open or there != here
        weak = site.dtype in HALVES and there == here and bool(there.rounds)
        effect = Effect(site.op, site.dtype, True, differs, sums, weak, is_open, bool(there.saved_statistics))
        return effect if differs or weak else None


class Watch(Interceptor):
    """The dispatch mode of a test's first run."""

    def __init__(self, differences: Differences) -> None:
        super().__init__(differences.cuda.policy)
        self._differences = differences
        self._effects: set[Effect] = set()
        self.refused: dict[str, Objection] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        may_be_refused = isinstance(op, OpOverload) and role_of(op).may_be_refused
        if may_be_refused and (objection := refusal(op, args, kwargs or {})):
            self.refused[str(op)] = objection
        return super().__torch_dispatch__(op, types, args, kwargs)

    @property
    def touched(self) -> Touched:
        return Touched(frozenset({*self._effects, *map(Effect, self.unmodelled)}))

    def compute(
        self, op: OpOverload, args: Args, kwargs: Kwargs, dtype: torch.dtype, kind: str | None
    ) -> Any:
        if (effect := self._differences.of(op, args, kwargs, dtype, kind)) and not is_inside_torch_testing():
            self._effects.add(effect)
        return op(*args, **kwargs)
