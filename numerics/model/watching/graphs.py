"""The distinct graphs of a program, for the commands that look at a graph and judge no call."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from numerics._support.errors import TargetError
from numerics.model.capture.flat import input_names
from numerics.model.target import Target
from numerics.model.watching.components import Component, WatchedProgram

_LOST_GRAPHS = "calls", "states"
"""The gaps in a component's record that may hide a graph."""


class _Nested(nn.Module):
    """Calls a module from its place in the program, so that its parts have the program's names."""

    def __init__(self, scope: str, module: nn.Module) -> None:
        super().__init__()
        self._scope = scope
        *above, name = scope.split(".")
        owner: nn.Module = self
        for part in above:
            owner.add_module(part, inner := nn.Module())
            owner = inner
        owner.add_module(name, module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.get_submodule(self._scope)(*args, **kwargs)


def graphs_of(
    program: WatchedProgram, modules: Sequence[str], dtype: str | None, seed: int
) -> Iterator[tuple[str | None, Target | str]]:
    """Each component's name with a target for each kind of its calls, or with why one is missing."""
    for component in program.chosen(modules):
        try:
            yield from ((component.name, target) for target in _targets(component, dtype, seed))
        except TargetError as error:
            yield component.name, str(error)
        yield from ((component.name, component.gaps[gap]) for gap in _LOST_GRAPHS if gap in component.gaps)
    yield from ((None, reason) for reason in program.gaps_for(modules).values())


def _targets(component: Component, dtype: str | None, seed: int) -> Iterator[Target]:
    first = replace(component.target(dtype, seed), autocast=None if dtype else component.autocast)
    for call in component.first_of_each_kind():
        target = replace(first, sample=call.sample)
        nested = replace(target, model=_Nested(component.scope, target.model)) if component.scope else target
        names = zip(input_names(target), input_names(nested), strict=True)
        yield replace(
            nested, uncast_inputs=frozenset(new for old, new in names if old in first.uncast_inputs)
        )
