"""The dispatch mode of a rerun: simulated CUDA, wherever a run on a GPU would use one."""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from numerics._support.formats.floats import name_of
from numerics._support.tensors import results_of, tensors_in
from numerics._support.torch_internals import (
    Args,
    Kwargs,
    OpOverload,
    decomposed,
    is_tracing,
    pure_form,
    traced,
)
from numerics.model.program.locations import calling_line
from numerics.policy.ops import SUMMING
from numerics.pytest_plugin.portability.marks import COMPUTED, ON_HOST, memories_in, pointwise_key
from numerics.pytest_plugin.portability.placement import LIFT, Placement
from numerics.pytest_plugin.portability.records import Objection
from numerics.pytest_plugin.portability.refusals import refusal
from numerics.pytest_plugin.portability.roles import LSTSQ, role_of
from numerics.pytest_plugin.portability.scenarios import Scenario
from numerics.pytest_plugin.portability.stand_ins import can_stand_in, is_exact, stand_in
from numerics.pytest_plugin.portability.streams import Draw, keeps_its_stream, redrawn
from numerics.pytest_plugin.portability.watch import Differences
from numerics.runners.simulation.device import Device
from numerics.runners.simulation.engine import Simulation
from numerics.runners.simulation.interception import Use
from numerics.runners.simulation.kernels.call import OpCall

_ONE_BLOCK = 512
"""So few threads are taken to reach their atomics in the same order each time, though nothing promises it."""


class RerunMode(Simulation):
    """A simulation of one scenario."""

    def __init__(
        self, scenario: Scenario, cuda: Device, differences: Differences, placement: Placement | None
    ) -> None:
        super().__init__(cuda, 0, scenario.adjustment(), scenario.only, trace=True)
        self._scenario, self._differences, self._placement = scenario, differences, placement
        self._alike: dict[Hashable, bool] = {}
        """Whether the CPU's kernel serves each kind of pointwise call."""
        self._racing, self._repeating = self._generator, torch.Generator()
        self.run: set[str] = set()
        self.lacking: set[str] = set()
        """Ops with neither a model nor a stand-in."""
        self.stood_in: set[str] = set()
        self.objections: dict[Use, Objection] = {}
        self.draws: list[Draw] = []
        self.inherited = 0
        """The effects behind the tensors it was given that were computed before it, as bits."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        role = role_of(op) if isinstance(op, OpOverload) else None
        if role is None or (role.is_view and op is not LIFT):
            return op(*args, **kwargs)
        if is_tracing():
            return traced(op, args, kwargs)
        self.run.update(role.names)
        memories = memories_in((*args, *kwargs.values()) if kwargs else args)
        is_on_host = self._placement is not None and self._placement.runs_on_host(op, memories)
        if role.draws:
            is_on_device = not (is_on_host or keeps_its_stream(args, kwargs, self._placement is not None))
            self.draws.append(Draw(Use(str(op), "", *calling_line()), is_on_device))
        if is_on_host:
            result = NotImplemented if role.is_exact else decomposed(self, op, args, kwargs)
            result = op(*args, **kwargs) if result is NotImplemented else result
            for memory in memories_in((result,)):
                if memory is not None:
                    setattr(memory, ON_HOST, True)
            return result
        for memory in memories:
            self.inherited |= getattr(memory, COMPUTED, 0)
        if self._scenario.stream:
            if role.draws and is_on_device:
                return redrawn(op, args, kwargs, self._scenario.stream)
            return op(*args, **kwargs)
        if role.may_be_refused and self._scenario.refuses:
            kwargs = self._accepted(op, args, kwargs)
        is_simple = role.is_pointwise and not kwargs and not types and None not in memories
        if role.is_exact or (is_simple and self._alike.get(pointwise_key(op, args))):
            return op(*args, **kwargs)
        given = args
        if role.writes and not kwargs and isinstance(args[0], Tensor) and args[0].is_complex():
            given = (args[0].clone(), *args[1:])
        result = super().__torch_dispatch__(op, types, args, kwargs)
        while self.unmodelled:
            pure = op if given is args else pure_form(op) or op
            self._stand_in(self.unmodelled.pop(), pure, given, kwargs, result)
        return result

    def _takes(self, use: Use) -> bool:
        return self._scenario.only is None or use in self._scenario.only

    def _heeds(self, op: OpOverload, objection: Objection) -> bool:
        use = Use(str(op), "", *calling_line())
        if self._takes(use):
            self.uses.setdefault(use, ())
            self.objections[use] = objection
        return self._takes(use)

    def _accepted(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Kwargs:
        """The keyword arguments that CUDA runs this call with. It raises where CUDA surely would."""
        if objection := refusal(op, args, kwargs):
            if self._heeds(op, objection) and objection.is_certain:
                error = NotImplementedError if objection.lacks_kernel else RuntimeError
                raise error(f"{op} {objection.reason} (simulated)")
        elif op is LSTSQ and self._takes(Use(str(op), name_of(args[0].dtype), *calling_line())):
            return {**kwargs, "driver": "gels"}
        return kwargs

    def _stand_in(self, name: str, op: OpOverload, args: Args, kwargs: Kwargs, result: Any) -> None:
        if is_exact(op, args, result):
            return
        dtypes = [tensor.dtype for tensor in tensors_in(result)]
        use = Use(name, name_of(dtypes[0]) if dtypes else "", *calling_line())
        if self._scenario.exact or not self._takes(use):
            return
        is_possible = name not in self.exempt and can_stand_in(op, args, kwargs)
        if is_possible and stand_in(op, args, kwargs, result, self._scenario.mirrored):
            self.uses.setdefault(use, ())
            self.stood_in.update([name] if dtypes else [])
        else:
            self.lacking.add(name)

    def _values(self, call: OpCall, kind: str | None) -> Any:
        values = super()._values(call, kind)
        if not self._scenario.screens or kind not in SUMMING or call.how.order != self._scenario.order:
            return values
        found, here = list(results_of(values)), results_of(call.run_in(call.working))
        for order in ("pairwise", "shuffled") if kind == "scatter" else ("pairwise",):
            others = results_of(super()._values(replace(call, how=replace(call.how, order=order)), kind))
            found = list(map(_further, found, others, here))
        return found

    def _is_alike(self, op: OpOverload, args: Args, kwargs: Kwargs, dtype: torch.dtype) -> bool:
        if kwargs or not role_of(op).is_pointwise:
            return self._differences.of(op, args, kwargs, dtype, "pointwise") is None
        if (key := pointwise_key(op, args)) not in self._alike:
            self._alike[key] = self._differences.of(op, args, kwargs, dtype, "pointwise") is None
        return self._alike[key]

    def compute(
        self, op: OpOverload, args: Args, kwargs: Kwargs, dtype: torch.dtype, kind: str | None
    ) -> Any:
        may_be_alike = kind == "pointwise" and dtype.itemsize > 2 and not self._scenario.exact
        if may_be_alike and self._is_alike(op, args, kwargs, dtype):
            return op(*args, **kwargs)
        if kind != "pointwise":
            is_small = all(value.numel() <= _ONE_BLOCK for value in tensors_in(args))
            repeats = is_small and not self._scenario.chosen
            self._generator = self._repeating.manual_seed(0) if repeats else self._racing
        if not self._scenario.spoilt:
            return super().compute(op, args, kwargs, dtype, kind)
        before = self.rules.total()
        result = super().compute(op, args, kwargs, dtype, kind)
        for tensor in tensors_in(result) if self.rules.total() > before else ():
            if tensor.is_floating_point():
                tensor.fill_(math.nan)
        return result


def _further(one: Tensor | None, other: Tensor | None, here: Tensor | None) -> Tensor | None:
    """Of each pair of elements, the one further from the CPU's. A NaN is further than any number."""
    if one is None or other is None or here is None or one.numel() != here.numel() or torch.equal(one, other):
        return one
    here = here.reshape(one.shape)
    return torch.where(((one - here).abs() >= (other - here).abs()) | one.isnan(), one, other)
