"""`watch`: recording the calls that a running program makes to its outermost modules."""

import contextlib
import functools
import math
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn

from numerics._support.errors import counted, summarize
from numerics._support.formats.floats import name_of
from numerics._support.tensors import named_leaves
from numerics._support.torch_internals import is_tracing, tree_flatten, without_dispatch_modes
from numerics._support.torch_internals.module_calls import intercepting, is_compiled_function
from numerics.model.capture.autocast import active_autocast
from numerics.model.capture.copier import Copier
from numerics.model.decoding.prompts import CACHE_NAMES, by_name, generates
from numerics.model.program.locations import calling_line
from numerics.model.program.sample import Sample
from numerics.model.target import Target
from numerics.model.watching.between import Between, is_dense, peak
from numerics.model.watching.components import Component, RecordedCall, WatchedProgram
from numerics.model.watching.names import Name, name_of_module
from numerics.model.watching.transcripts import Transcriber, is_filled_cache

MOST_BYTES = 1 << 30
"""Of all the recorded arguments."""
_LARGE_MODULE = 1 << 24
"""In parameters."""
_MOST_CALLS = {(False, False): 50, (False, True): 16, (True, False): 16, (True, True): 7}
"""By whether the module is large, and whether an object holds tensors, so that each call is captured."""
_MOST_STATES, _MOST_COMPONENTS = 4, 256
_NOT_THE_PROGRAM = __name__, intercepting.__module__, "runpy", "threading"
_CONSTANTS = bool, int, float, str, type(None)


@contextlib.contextmanager
def watch() -> Iterator[WatchedProgram]:
    """Record the calls that the block makes to its outermost modules. Gives a target for `compare`,
    `diagnose`, `lint` and `check_numerics`, once the block has ended."""
    recorder = _Recorder(sys._getframe(2))
    try:
        with intercepting(recorder.call), recorder.between.following():
            yield recorder.program
    except BaseException as error:
        if not (isinstance(error, SystemExit) and not error.code):
            reason = f"the program stopped with {summarize(error, 200)}, so its later calls were not made"
            recorder.program.gaps["exit"] = reason
        raise
    finally:
        recorder.finish()


@dataclass
class _Seen:
    """A module of the program, and the component that takes its calls."""

    module: nn.Module
    name: Name
    components: list[Component] = field(default_factory=list)
    steps: int = 0
    state: object = None
    """As its last call left it."""
    has_state: bool = False
    """Whether a call has changed it."""


class _Recorder:
    def __init__(self, top: FrameType) -> None:
        self.program, self.between = WatchedProgram(), Between()
        self._top, self._thread, self._lock = top, threading.local(), threading.Lock()
        self._watcher = threading.get_ident()
        self._seen: dict[object, _Seen] = {}
        self._names: Counter[str] = Counter()
        self._shared: dict[Component, list[tuple[Tensor, int]]] = {}
        """The parameters whose memory a component shares, each with its count of writes."""

    def call(self, module: nn.Module, args: Any, kwargs: Any, make: Callable[[], Any]) -> Any:
        if is_tracing():
            return make()
        if getattr(self._thread, "is_inside", False):
            return self._measured(module, make())
        self._thread.is_inside, self._thread.peak = True, 0.0
        try:
            with without_dispatch_modes():
                return self._record(module, Sample(args, kwargs), make)
        finally:
            self._thread.is_inside = False

    def _measured(self, layer: nn.Module, result: Any) -> Any:
        """Note how large a layer's output is. A step that would overflow may show it only there."""
        if next(layer.children(), None) is None:
            with contextlib.suppress(RuntimeError):  # As under vmap, where no value can be read.
                self._thread.peak = max(self._thread.peak, peak(result))
        return result

    def _record(self, module: nn.Module, sample: Sample, make: Callable[[], Any]) -> Any:
        inputs, has_weights = _tensors((sample.args, sample.kwargs)), bool(_weights(module))
        if any(isinstance(value, fx.Proxy) for value in sample.args) or not (inputs or has_weights):
            return make()
        with self._lock, torch.inference_mode(False), torch.no_grad():
            seen = self._seen_as(module, has_weights)
            component = seen and self._component(seen, module)
            is_spoiled = self.between.is_spoiled(inputs)
            copy, largest = Copier(device=None).sample(sample), peak(inputs)
        if not seen:
            return make()
        step, seen.steps, outputs = seen.steps, seen.steps + 1, []
        if component and component.transcriber:
            given, named = (by_name(Target(component.uncompiled, one)) for one in (sample, copy))
            named |= {name: value for name, value in given.items() if name in CACHE_NAMES}
            make = functools.partial(component.transcriber.call, step, named, make)
        elif component and any(map(is_filled_cache, (*sample.args, *sample.kwargs.values()))):
            component.reads_a_cache = True
        try:
            outputs = _tensors(result := make())
            return result
        finally:  # The call that raises may be the one that shows the fault.
            with self._lock:
                self.between.passed_through(f"step {step} of {seen.name}", inputs, outputs)
                before, seen.state = seen.state, _state(module, self.between)
                seen.has_state |= step > 0 and before != seen.state  # A first call may fill a cache.
                if component and component.calls and is_spoiled and peak(outputs) == math.inf:
                    reason = f"at step {step} its inputs held NaN or inf already, and no such call was judged"
                    component.gaps.setdefault("spoiled", reason)
                elif component:
                    size, copy = sum(tensor.nbytes for tensor in inputs), replace(copy, name=f"step {step}")
                    peaks = largest, self._thread.peak, peak(outputs)
                    call = RecordedCall(step, copy, _kind(copy), size, peaks)
                    self._keep(component, call, len(inputs) > len(sample.tensors))

    def _seen_as(self, module: nn.Module, has_weights: bool) -> _Seen | None:
        # Such as nn.Softmax(dim=1)(x), which is made anew for each call.
        is_throwaway = not has_weights and type(module).__module__.startswith("torch.nn.modules.")
        key = repr(module) if is_throwaway and not any(module.children()) else id(module)
        if key not in self._seen and len(self._seen) >= _MOST_COMPONENTS:
            reason = f"only the first {_MOST_COMPONENTS} modules that the program called were recorded"
            self.program.gaps["components"] = reason
        elif key not in self._seen:
            # A thread, as for streaming, calls a model that the watching thread's variables name.
            frames = *self._frames(sys._getframe()), *self._frames(sys._current_frames().get(self._watcher))
            name = name_of_module(module, dict.fromkeys([self._top, *reversed(frames)]))
            self._seen[key] = _Seen(module, name)
        return self._seen.get(key)

    def _frames(self, frame: FrameType | None) -> list[FrameType]:
        """The program's own, from this one outwards."""
        frames: list[FrameType] = []
        while frame and frame is not self._top:
            frames += [] if frame.f_globals.get("__name__") in _NOT_THE_PROGRAM else [frame]
            frame = frame.f_back
        return frames

    def _component(self, seen: _Seen, module: nn.Module) -> Component | None:
        """The one that takes this call. A module that the program has changed since its last is a new one."""
        state, last = _state(module, self.between), seen.components[-1] if seen.components else None
        has_changed, seen.state = state != seen.state, state
        if last and not has_changed and "states" not in last.gaps:
            return self._counting(last)
        if last and self._was_overwritten(last):
            self.program.components.remove(seen.components.pop())
            del self._shared[last]
            gaps = {"weights": "the program wrote to its weights, and the calls before that were not judged"}
            return self._new(seen, module, last.name, gaps)
        if last and len(seen.components) == _MOST_STATES:
            last.gaps["states"] = (
                f"the program changed it between calls, and only its first {_MOST_STATES} states were judged"
            )
            return None
        self._names[name := str(seen.name)] += 1
        return self._new(seen, module, name + f"#{self._names[name]}" * (self._names[name] > 1), {})

    def _new(self, seen: _Seen, module: nn.Module, name: str, gaps: dict[str, str]) -> Component | None:
        if any(map(nn.parameter.is_lazy, _weights(module))):
            self.program.gaps[f"calls:{name}"] = f"the call that gave {name} its weights was not recorded"
            self._names[str(seen.name)] -= 1
            return None
        copy = Copier(share=[nn.Parameter], compiled=True, device=None).model(module)
        autocast = name_of(dtype) if (dtype := active_autocast()) else None
        component = Component(name, str(seen.name), copy, autocast, calling_line(), gaps=gaps)
        if generates(model := component.uncompiled):
            component.transcriber = Transcriber("decoder_" * model.config.is_encoder_decoder + "input_ids")
        shared = (weight.detach() for weight in module.parameters() if is_dense(weight))
        self._shared[component] = [(weight, self.between.writes_to(weight)) for weight in shared]
        seen.components.append(component)
        self.program.components.append(component)
        return self._counting(component)

    def _counting(self, component: Component) -> Component:
        component.count += 1
        if any(map(is_compiled_function, self._frames(sys._getframe()))):
            component.gaps["compile"] = (
                "it is called from a function that the program compiles, and was judged without that. "
                "To judge the compile, give that function as the model"
            )
        return component

    def _was_overwritten(self, component: Component) -> bool:
        return any(self.between.writes_to(weight) != count for weight, count in self._shared[component])

    def _keep(self, component: Component, call: RecordedCall, has_objects: bool) -> None:
        """Add the call, and thin out the record until it is within its bounds."""
        component.calls.append(call)
        is_large = sum(weight.numel() for weight, _ in self._shared.get(component, ())) > _LARGE_MODULE
        while len(component.calls) > _MOST_CALLS[is_large, has_objects]:
            component.calls.remove(component.spare_call() or _given_up(component, "kinds of call"))
        components = self.program.components
        while sum(map(_size, components)) > MOST_BYTES:
            spares = ((other, other.spare_call()) for other in sorted(components, key=_size, reverse=True))
            largest = max(components, key=_size)
            owner, spare = next((pair for pair in spares if pair[1]), (largest, None))
            owner.calls.remove(spare or _given_up(owner, "bytes"))

    def finish(self) -> None:
        program = self.program
        roots = {
            (seen.name.root, seen.name.is_attribute) for seen in self._seen.values() if _weights(seen.module)
        }
        for seen in self._seen.values():
            for component in seen.components:
                if component.transcriber:
                    component.transcriber.finish()
                if roots == {(seen.name.root, False)}:
                    component.scope = seen.name.path
                if self._was_overwritten(component):
                    component.gaps["weights"] = (
                        "the program wrote to its weights later, and its calls were judged with the new ones"
                    )
                if seen.has_state and len(component.calls) < component.count:
                    skipped = counted(component.count - len(component.calls), "call")
                    component.gaps["state"] = (
                        f"it keeps state, and what {skipped} added to that was not recorded"
                    )
        program.births, program.outside = self.between.lasting(), self.between.outside
        program.is_complete = True


def _given_up(component: Component, limit: str) -> RecordedCall:
    component.gaps["calls"] = (
        f"a call that no other stands for was not recorded, as there were too many {limit}"
    )
    return component.calls[-1]


def _size(component: Component) -> int:
    return sum(call.size for call in component.calls)


def _tensors(value: Any) -> list[Tensor]:
    return [
        leaf for _, leaf in named_leaves(value) if isinstance(leaf, Tensor) and leaf.layout == torch.strided
    ]


def _weights(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _state(module: nn.Module, between: Between) -> object:
    """All that a call depends on besides its arguments, as far as it can be told without reading values."""

    def mark(value: Any) -> object:
        if is_dense(value):
            return value.data_ptr(), value.dtype, value.shape, between.writes_to(value)
        return (
            repr(value)
            if isinstance(value, _CONSTANTS)
            else len(value)
            if isinstance(value, dict)
            else type(value)
        )

    attributes = (value for inner in module.modules() for value in (inner, *vars(inner).values()))
    return active_autocast(), [mark(value) for value in (*_weights(module), *attributes)]


def _kind(sample: Sample) -> str:
    leaves, layout = tree_flatten((sample.args, dict(sample.kwargs)))

    def kind(leaf: Any) -> object:
        if isinstance(leaf, Tensor):
            return leaf.dtype, leaf.dim()
        return leaf if isinstance(leaf, bool | str) else (type(leaf), bool(_tensors(leaf)))

    return repr((layout, list(map(kind, leaves))))
