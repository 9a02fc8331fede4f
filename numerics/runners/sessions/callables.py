"""A session of something that is called as the model is."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from numerics._support.formats.floats import float_name
from numerics._support.logs import Progress
from numerics._support.torch_internals.dynamo import (
    Activity,
    Restraint,
    compiling,
    forget_compiles,
    restrain,
    unwrapped,
    wrapping_of,
)
from numerics._support.worker_process import report
from numerics.model.capture.copier import Copier
from numerics.model.capture.effects import observe_call
from numerics.model.capture.flat import copy_model
from numerics.model.capture.gradients import thaw
from numerics.model.program.sample import Sample
from numerics.model.runs import Ran, Stopped
from numerics.runners.backends.base import Shipping
from numerics.runners.backends.build_request import Shipment
from numerics.runners.backends.cuda_flags import gpu_details
from numerics.runners.sessions.quantised_calls import CallAudit
from numerics.runners.sessions.session import Session
from numerics.runners.sessions.stages import Stages, finished

_SHOWN_BREAKS = 5


class ShippedSession(Session):
    """In this process. Its outputs are left in `Ran.effects`, by its own names."""

    def __init__(
        self, backend: Shipping, shipment: Shipment, progress: Progress = report, owns: bool = False
    ) -> None:
        """With `owns`, the shipment is a copy made for this session, which may write to its parameters."""
        self._backend, self._shipment, self._owns = backend, shipment, owns
        flags = shipment.options if backend.is_on_cuda and backend.takes_flags else None
        self._stages = Stages(shipment.seed, shipment.default_dtype, progress, flags)
        self._built: Callable[..., Any] | Stopped | None = None
        self._modules: dict[str, nn.Module] = {}
        self._activity = Activity()
        self._calls, self._model = 0, shipment.call.model
        self._watch = CallAudit() if shipment.is_quantised else None

    def run(self, sample: Sample, timed: bool = False) -> Ran | Stopped:
        before = Activity.now()
        if isinstance(built := self.built(), Stopped):
            return built
        outcome = self._stages.attempt(lambda: self._call(built, sample))
        self._activity += Activity.now().since(before)
        self._calls += 1
        if isinstance(outcome, Stopped):
            return outcome
        graphs, breaks = self._activity.graphs, self._activity.breaks
        if not (self._activity.frames or graphs or self._is_a_compile(built)):
            return outcome
        reasons = list(dict.fromkeys(each.strip().partition("\n")[0] for each in breaks))[:_SHOWN_BREAKS]
        details = {"graphs": graphs, "graph_breaks": breaks.total(), "break_reasons": reasons}
        details |= {"compiler": "Inductor"} if self._activity.inductor else {}
        return replace(outcome, details={**outcome.details, **details}, graphs=graphs, uncompiled=not graphs)

    def _is_a_compile(self, built: Callable[..., Any]) -> bool:
        return (self._backend.casts and self._backend.facts.compiles) or bool(wrapping_of(built))

    def built(self) -> Callable[..., Any] | Stopped:
        self._built = self._stages.attempt(self._build) if self._built is None else self._built
        return self._built

    def _build(self) -> Callable[..., Any]:
        backend, shipment = self._backend, self._shipment
        self._stages.enter("load")
        backend.load()
        self._stages.enter("compile", blames_user=True)
        if backend.wraps or shipment.restraint != Restraint():
            forget_compiles()
        if backend.wraps:
            device, call = (
                self._device(shipment.call.has_cuda_weights()),
                shipment.call.runnable(backend.place),
            )
            copier = Copier(
                shipment.precision,
                [nn.Parameter] * self._owns,
                compiled=backend.keeps_compiles,
                device=device,
            )
            model, self._modules = copy_model(call, copier)
            self._model = model
            if call.gradients:
                thaw(model, call.gradients)
            restrain(self._modules, shipment.restraint)
            shipment = replace(shipment, call=replace(call, model=model, sample=self._own(call.sample)))
        with self._running():
            built = backend.ship(shipment)
        if isinstance(built, nn.Module):  # It may hold other weights than those that it was made from.
            self._modules = dict((unwrapped(built) if wrapping_of(built) else built).named_modules())
        return built

    def _call(self, built: Callable[..., Any], sample: Sample) -> Ran:
        # A compiler does its work in the first call.
        lazy = not self._calls and self._is_a_compile(built)
        self._stages.enter("compile" if lazy else "run")
        call = replace(self._shipment.call, sample=self._own(sample))

        def whole(*args: Any, **kwargs: Any) -> Any:
            return finished(self._backend, built(*args, **kwargs))

        with self._running(), self._watch.call() if self._watch else contextlib.nullcontext():
            effects = observe_call(call, whole, self._modules, self._model)
        ran_dtype = getattr(built, "ran_dtype", None)
        details, seconds = gpu_details() if self._backend.is_on_cuda else {}, {"run": effects.seconds}
        audit = self._watch.audit() if self._watch else None
        return Ran((), ran_dtype and float_name(ran_dtype), details, seconds, effects=effects, audit=audit)

    def _device(self, is_placed: bool) -> torch.device | None:
        """Tensors that the user has put on a GPU stay there, and those that were left out stay out."""
        return None if is_placed and self._backend.is_on_cuda else self._backend.place

    def _own(self, sample: Sample) -> Sample:
        device = self._device(replace(self._shipment.call, sample=sample).has_cuda_inputs())
        return Copier(self._shipment.precision, device=device).sample(sample)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        is_default = self._backend.is_on_cuda and self._shipment.call.defaults_to_cuda
        with (
            compiling(self._shipment.restraint),
            torch.device("cuda") if is_default else contextlib.nullcontext(),
        ):
            yield
