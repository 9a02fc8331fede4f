"""A device as a policy describes it."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import torch

from numerics._support.errors import NumericsError, unknown
from numerics._support.formats.floats import name_of
from numerics._support.torch_internals import Args, Kwargs, OpOverload, named_arguments
from numerics.policy.arithmetic import Arithmetic, gpu_name
from numerics.policy.load import PolicyLike, load_policy
from numerics.policy.lookup import Policy
from numerics.policy.ops import family
from numerics.policy.rules import Origin, Site
from numerics.runners.simulation.conditions import (
    SCALAR_OPS,
    call_traits,
    has_traits,
    scalar_traits,
    torch_flags,
)


@dataclass(frozen=True)
class Device:
    """A policy, with what it leaves to its user settled."""

    policy: Policy
    gpu: str | None = None
    choices: frozenset[str] = frozenset()
    flags: frozenset[str] | None = None
    """None reads the torch flags at each op."""
    _known: dict[Site, tuple[Arithmetic, tuple[Origin, ...]]] = field(
        default_factory=dict, init=False, compare=False
    )
    _open: dict[Site, frozenset[str]] = field(default_factory=dict, init=False, compare=False)

    def site(
        self, op: OpOverload, args: Args, kwargs: Kwargs, dtype: torch.dtype, where: Site | None
    ) -> Site:
        name = family(str(op))
        conditions = set(self.choices)
        if has_traits(str(op)):
            conditions.update(torch_flags(dtype) if self.flags is None else self.flags)
            with contextlib.suppress(IndexError, TypeError):  # A malformed call, which PyTorch will refuse.
                conditions.update(call_traits(name, named_arguments(op, args, kwargs)))
        elif name in SCALAR_OPS:
            conditions.update(scalar_traits(name, named_arguments(op, args, kwargs), dtype))
        return replace(
            where or Site("", ""), op=str(op), dtype=name_of(dtype), conditions=frozenset(conditions)
        )

    def arithmetic(self, site: Site) -> tuple[Arithmetic, tuple[Origin, ...]]:
        """How the device computes at `site`, and the rules that say so. No rule means not modelled."""
        if site not in self._known:
            decided = self.policy.decide("model", site)
            settings = {
                key: decision.value
                for key, decision in decided.items()
                if key in Arithmetic.__dataclass_fields__
            }
            if settings.get("accumulate") == "input":
                settings["accumulate"] = site.dtype
            origins = dict.fromkeys(decision.origin for decision in decided.values() if decision.origin)
            self._known[site] = Arithmetic(**settings), tuple(origins)
        return self._known[site]

    def open_choices(self, site: Site) -> frozenset[str]:
        """The choices that were not taken, and that would change how the device computes at `site`."""
        if site not in self._open:
            self._open[site] = frozenset(
                choice
                for choice in self.policy.choices()
                if self.arithmetic(replace(site, conditions=site.conditions | {choice}))[0]
                != self.arithmetic(site)[0]
            )
        return self._open[site]


def device_for(policy: PolicyLike, gpu: str | None = None, choices: Collection[str] = ()) -> Device:
    loaded = load_policy(policy)
    if not loaded.has("model"):
        raise NumericsError(
            f"the policy {loaded.name} has no model rule, so there is nothing to simulate. "
            "Use pytorch-cpu, pytorch-cuda, tensorrt, or a file from `numerics probe --write-policy`."
        )
    chosen = [choices] if isinstance(choices, str) else choices
    for choice in chosen:
        if choice not in loaded.choices():
            raise NumericsError(
                f"the policy {loaded.name} has an {unknown('choice', choice, loaded.choices())}"
            )
    return Device(loaded, gpu and gpu_name(gpu), frozenset(chosen))
