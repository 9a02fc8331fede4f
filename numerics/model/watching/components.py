"""What was recorded of a program: its components, each with some of the calls that it got."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from numerics._support.errors import NumericsError, TargetError, unknown
from numerics._support.formats.floats import HALVES, name_of
from numerics._support.formats.precision import Precision
from numerics.model.capture.capture import CaptureError
from numerics.model.capture.eager import run_eagerly
from numerics.model.capture.flat import input_names
from numerics.model.decoding.prompts import CACHE_NAMES, by_name, forward_call
from numerics.model.program.sample import Sample
from numerics.model.target import Target
from numerics.model.watching.between import Birth
from numerics.model.watching.transcripts import Transcriber, is_filled_cache
from numerics.policy.rules import within


@dataclass(frozen=True, eq=False)
class RecordedCall:
    """One call, with copies of its arguments as they were before it."""

    step: int
    """How many calls the module had had."""
    sample: Sample
    kind: str
    """Calls of one kind differ only in their numbers and sizes."""
    size: int
    """In bytes."""
    peaks: tuple[float, float, float]
    """The largest magnitude among its inputs, its layers' outputs, and its own. NaN counts as infinite."""


@dataclass(eq=False)
class Component:
    """A module that the program calls from outside any other, in one state."""

    name: str
    scope: str
    """What a policy calls the module. Empty where it is the program's only model."""
    model: nn.Module
    """A copy from before its first call, which shares the parameters' memory."""
    autocast: str | None
    origin: tuple[str, int]
    """The line of its first call."""
    calls: list[RecordedCall] = field(default_factory=list)
    count: int = 0
    """How many calls it got, recorded or not."""
    gaps: dict[str, str] = field(default_factory=dict)
    """What the record lacks, as the name of a claim with its reason."""
    transcriber: Transcriber | None = None
    """For a model that generates."""
    reads_a_cache: bool = False
    """Whether any other module was given a filled cache of transformers."""

    @property
    def uncompiled(self) -> Any:
        return getattr(self.model, "_orig_mod", self.model)

    def on_its_prompts(self) -> "Component":
        """With only the calls that start from no cache, each as a plain forward pass."""
        assert self.transcriber
        calls = []
        for call in self.calls:
            given = by_name(Target(self.uncompiled, call.sample))
            if not any(is_filled_cache(given.get(name)) for name in CACHE_NAMES):
                if (ids := given.get("input_ids")) is not None:
                    given["attention_mask"] = self.transcriber.mask(given, ids, 0).to(ids.device)
                calls.append(replace(call, sample=replace(call.sample, args=(), kwargs=forward_call(given))))
        return replace(self, calls=calls)

    def first_of_each_kind(self) -> list[RecordedCall]:
        firsts = {call.kind: call for call in reversed(self.calls)}
        return sorted(firsts.values(), key=lambda call: call.step)

    def spare_call(self) -> RecordedCall | None:
        """The call whose loss leaves the smallest gap between steps.

        The last is never spare, nor the first of each kind, the largest, or one with the largest values.
        """
        calls = self.calls
        needed = {
            *self.first_of_each_kind(),
            max(calls, key=lambda call: call.size, default=None),
            *(max(calls, key=lambda call: call.peaks[side], default=None) for side in range(3)),
        }
        gaps = {
            call: after.step - before.step
            for before, call, after in zip(calls, calls[1:], calls[2:], strict=False)
            if call not in needed
        }
        return min(gaps, key=gaps.__getitem__, default=None)

    def target(self, dtype: str | None, seed: int) -> Target:
        """The module on its first call, to be cast to `dtype`. Raises `TargetError` where it has none."""
        if not self.calls:
            raise TargetError(next(iter(self.gaps.values())))
        sample = self.calls[0].sample
        target = replace(Target.checked(self.model, sample.args, sample.kwargs), origin=self.origin)
        if (stored := target.dtype()) in HALVES and next(self.model.parameters(), None) is not None:
            caveat = (
                f"the program holds its weights in {stored}, so the truth is float64 arithmetic on those "
                "rounded weights and inputs, and what rounding them cost was not judged. "
                f"To judge that too, load the model in float32 and give --dtype {stored}."
            )
            target = replace(target, caveats=(caveat,))
        return _with_uncast_inputs(target, dtype, seed) if dtype in HALVES else target


def _with_uncast_inputs(target: Target, dtype: str, seed: int) -> Target:
    """Leave a timestep or the like uncast, as a cast program does, if the cast module takes it so."""
    tensors = dict(zip(input_names(target), target.sample.tensors, strict=True))
    floats = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
    small = {name for name, tensor in floats.items() if tensor.dim() < 2 and name_of(tensor.dtype) != dtype}
    if not small or len(small) == len(floats):
        return target
    uncast = replace(target, uncast_inputs=frozenset(small))
    try:
        outputs = run_eagerly(uncast, seed, Precision(dtype)).outputs.values()
    except (TargetError, CaptureError):
        return target
    return uncast if any(name_of(output.dtype) == dtype for output in outputs) else target


@dataclass(eq=False)
class WatchedProgram:
    """A target that is made of components. `watch` gives it, and fills it as its block ends."""

    components: list[Component] = field(default_factory=list)
    """In the order of their first calls."""
    births: list[Birth] = field(default_factory=list)
    """The NaNs that arithmetic between the components made, or would make in float16."""
    gaps: dict[str, str] = field(default_factory=dict)
    """What the record of the whole program lacks."""
    outside: dict[str, str] = field(default_factory=dict)
    """The claims for a model's own arithmetic that ran outside every call."""
    is_complete: bool = False
    __name__ = "the watched program"

    def __repr__(self) -> str:
        return f"<calls of {', '.join(component.name for component in self.components) or 'no module'}>"

    def gaps_for(self, names: Sequence[str]) -> dict[str, str]:
        """What lies outside every component does not concern those that were asked for by name."""
        return self.gaps | ({} if names else self.outside)

    def chosen(self, names: Sequence[str]) -> list[Component]:
        """The components of these names, and those inside them. With no names, all."""
        if not self.is_complete:
            raise NumericsError("the program is still being watched. Judge it after the `with` block.")
        if not self.components:
            raise TargetError(
                "the program called no nn.Module in this process, so there is nothing to judge. "
                "Check its arguments, and call a model as model(x), not as model.forward(x)."
            )
        known = [component.name for component in self.components]
        for name in names:
            if not name or not any(within(other, name) for other in known):
                raise NumericsError(unknown("component", name, known))
        return [
            component
            for component in self.components
            if not names or any(within(component.name, name) for name in names)
        ]
