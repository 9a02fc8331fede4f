"""A session of something that is called as the model is."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from numerics._support.formats.floats import float_name
from numerics._support.logs import Progress
from numerics._support.torch_internals.dynamo import (
    Activity,
    CompileExclusions,
    compiling,
    forget_compiles,
    restrain,
    unwrapped,
    wrapping_of,
)
from numerics._support.worker_process import report
from numerics.model.capture.copier import Copier
from numerics.model.capture.effects import observe_call
from numerics.model.capture.flat import copied_sample, copy_model
from numerics.model.capture.gradients import thaw
from numerics.model.program.sample import Sample
from numerics.model.runs import Run, Stopped
from numerics.runners.backends.base import CallableBackend
from numerics.runners.backends.build_request import BuildRequest
from numerics.runners.backends.cuda_flags import gpu_details
from numerics.runners.sessions.quantised_calls import CallAudit
from numerics.runners.sessions.session import Session
from numerics.runners.sessions.stages import Stages, finished

_SHOWN_BREAKS = 5


class CallableSession(Session):
    """In this process. Its outputs are left in `Ran.effects`, by its own names."""

    def __init__(
        self, backend: CallableBackend, request: BuildRequest, progress: Progress = report, owns: bool = False
    ) -> None:
        """With `owns`, the shipment is a copy made for this session, which may write to its parameters."""
        self._backend, self._request, self._owns = backend, request, owns
        flags = request.options if backend.is_on_cuda and backend.takes_flags else None
        self._stages = Stages(request.seed, request.default_dtype, progress, flags)
        self._built: Callable[..., Any] | Stopped | None = None
        self._modules: dict[str, nn.Module] = {}
        self._activity = Activity()
        self._calls, self._model = 0, request.target.model
        self._watch = CallAudit() if request.is_quantised else None

    def run(self, sample: Sample, timed: bool = False) -> Run | Stopped:
        before = Activity.now()
        start = time.perf_counter()
        if isinstance(built := self.built(), Stopped):
            return built
        outcome = self._stages.attempt(lambda: self._call(built, sample))
        self._activity += Activity.now().since(before)
        self._calls += 1
        if isinstance(outcome, Stopped):
            return outcome
        outcome = replace(outcome, compiles=int(Activity.now().since(before).graphs > 0))
        if timed:
            outcome = replace(outcome, seconds={**outcome.seconds, "first_call": time.perf_counter() - start})
        graphs, breaks = self._activity.graphs, self._activity.breaks
        if not (self._activity.frames or graphs or self._is_a_compile(built)):
            return outcome
        reasons = list(dict.fromkeys(name.strip().partition("\n")[0] for name in breaks))[:_SHOWN_BREAKS]
        details = {"graphs": graphs, "graph_breaks": breaks.total(), "break_reasons": reasons}
        details |= {"compiler": "Inductor"} if self._activity.inductor else {}
        return replace(outcome, details={**outcome.details, **details}, graphs=graphs, uncompiled=not graphs)

    def _is_a_compile(self, built: Callable[..., Any]) -> bool:
        return (self._backend.casts and self._backend.facts.compiles) or bool(wrapping_of(built))

    def built(self) -> Callable[..., Any] | Stopped:
        self._built = self._stages.attempt(self._build) if self._built is None else self._built
        return self._built

    def _build(self) -> Callable[..., Any]:
        backend, request = self._backend, self._request
        self._stages.enter("load")
        backend.load()
        self._stages.enter("compile", blames_user=True)
        if backend.wraps or request.exclusions != CompileExclusions():
            forget_compiles()
        if backend.wraps:
            device, call = (
                self._device(request.target.has_cuda_weights()),
                request.target.runnable(backend.place),
            )
            copier = Copier(
                request.precision,
                ([nn.Parameter] if self._owns else []),
                compiled=backend.keeps_compiles,
                device=device,
            )
            model, self._modules = copy_model(call, copier)
            self._model = model
            if call.gradients:
                thaw(model, call.gradients)
            restrain(self._modules, request.exclusions)
            request = replace(request, target=replace(call, model=model, sample=self._own(call.sample)))
        with self._running():
            built = backend.ship(request)
        if isinstance(built, nn.Module):  # It may hold other weights than those that it was made from.
            self._modules = dict((unwrapped(built) if wrapping_of(built) else built).named_modules())
        return built

    def _call(self, built: Callable[..., Any], sample: Sample) -> Run:
        # A compiler does its work in the first call.
        lazy = not self._calls and self._is_a_compile(built)
        self._stages.enter("compile" if lazy else "run")
        target = replace(self._request.target, sample=self._own(sample))

        def whole(*args: Any, **kwargs: Any) -> Any:
            return finished(self._backend, built(*args, **kwargs))

        with (
            self._running(),
            self._watch.call(self._is_a_compile(built)) if self._watch else contextlib.nullcontext(),
        ):
            effects = observe_call(target, whole, self._modules, self._model)
        ran_dtype = getattr(built, "ran_dtype", None)
        details, seconds = gpu_details() if self._backend.is_on_cuda else {}, {"run": effects.seconds}
        audit = self._watch.audit() if self._watch else None
        return Run((), ran_dtype and float_name(ran_dtype), details, seconds, effects=effects, audit=audit)

    def _device(self, is_placed: bool) -> torch.device | None:
        """Tensors that the user has put on a GPU stay there, and those that were left out stay out."""
        return None if is_placed and self._backend.is_on_cuda else self._backend.place

    def _own(self, sample: Sample) -> Sample:
        device = self._device(replace(self._request.target, sample=sample).has_cuda_inputs())
        copier = Copier(self._request.precision, device=device)
        return copied_sample(replace(self._request.target, sample=sample), copier)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        is_default = self._backend.is_on_cuda and self._request.target.defaults_to_cuda
        with (
            compiling(self._request.exclusions),
            torch.device("cuda") if is_default else contextlib.nullcontext(),
        ):
            yield
