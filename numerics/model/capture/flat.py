"""A private copy of a call that takes and gives flat tensors, which is what gets captured."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from numerics._support.overlaps import blocks_of
from numerics._support.tensors import named_leaves
from numerics._support.torch_internals import tree_flatten, tree_unflatten
from numerics.model.capture.autocast import called_under
from numerics.model.capture.copier import Copier
from numerics.model.capture.devices import OnCpu
from numerics.model.capture.gradients import Leaves, differentiated
from numerics.model.program.outputs import ValueKind, output_name
from numerics.model.program.sample import Sample
from numerics.model.target import Target

Preparation = Callable[[dict[str, nn.Module], Copier], None]
"""Changes the copied modules, given by name, before they are captured."""


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any], referred: list[nn.Module]) -> None:
        super().__init__()
        self.function, self.referred = function, nn.ModuleList(referred)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def copy_model(target: Target, copier: Copier) -> tuple[Any, dict[str, nn.Module]]:
    """A copy of the model, and its modules. Those of a function go by the names that it has for them."""
    for tensor, cast in target.carried:
        copier.cast_as(tensor, cast)
    model = copier.model(target.model)
    if isinstance(model, nn.Module):
        return model, dict(model.named_modules())
    referred = (root.named_modules(prefix=name) for name, root in copier.modules.items())
    return model, {"": _Function(model, list(copier.modules.values())), **dict(itertools.chain(*referred))}


def copied_sample(target: Target, copier: Copier) -> Sample:
    """A copy of the arguments, for a model that `copier` has cast."""
    return copier.sample(target.sample, _uncast_places(target))


def _uncast_places(target: Target) -> list[int]:
    names = input_names(target) if target.uncast_inputs else ()
    return [place for place, name in enumerate(names) if name in target.uncast_inputs]


def with_assigned(target: Target, function: Callable[..., Any], made_from: Any) -> Iterator[tuple[str, Any]]:
    """Call `function`. Gives each leaf of its result, and each tensor that it put into an argument.

    `made_from` is the copy of the model that `function` was made from, whose parameters it may use.
    """

    def held() -> dict[str, Any]:
        return {path: leaf for name, value in _arguments(target) for path, leaf in named_leaves(value, name)}

    def forward(sample: Sample) -> Leaves:
        with called_under(target.autocast):
            return list(named_leaves(function(*sample.args, **sample.kwargs), "output"))

    before = held()
    if target.gradients:
        owners = made_from, function
        yield from differentiated(target.gradients, forward, target.sample, list(input_names(target)), owners)
    else:
        yield from forward(target.sample)
    for path, leaf in held().items():
        if isinstance(leaf, Tensor) and leaf is not before.get(path):
            yield output_name(ValueKind.ASSIGNED, path), leaf


class Flat(nn.Module):
    """A private copy of a call, which takes flat tensors and returns flat tensors."""

    def __init__(self, target: Target, copier: Copier, prepare: Preparation | None = None) -> None:
        super().__init__()
        modules = copy_model(target, copier)[1]
        self.model, self.shared = modules[""], copier.shared
        theirs = {id(module): name for name, module in modules.items()}
        if prepare:
            prepare(modules, copier)
        paths = self.named_modules(remove_duplicate=False)
        self.module_names = {path: theirs[id(value)] for path, value in paths if id(value) in theirs}

        leaves, self._layout = tree_flatten((target.sample.args, dict(target.sample.kwargs)))
        self.input_names = list(input_names(target))
        # Held in closures, since torch.export takes a module's attributes for its state and resets them.
        returned: list[str] = []
        self.output_names = lambda: returned
        inputs = tuple(copier.inputs(target.sample, _uncast_places(target)))
        others = [Tensor if isinstance(leaf, Tensor) else copier.value(leaf) for leaf in leaves]
        self.inputs, self._others, self._call = (lambda: inputs), (lambda: others), (lambda: target)
        blocks = blocks_of(target.sample.tensors) if target.keeps_memory else []
        uneven = [
            block for block in blocks if [inputs[index].numel() for index in block.views] != [block.size]
        ]
        self._blocks = lambda: uneven

    def sample(self, *tensors: Tensor) -> Sample:
        """The model's arguments, with these tensors among them."""
        feed = iter(tensors)
        leaves = [next(feed) if other is Tensor else other for other in self._others()]
        return Sample(*tree_unflatten(leaves, self._layout))

    def named_outputs(self) -> dict[str, Tensor]:
        """Call the model on its own sample."""
        outputs = self(*self.inputs())
        return dict(zip(self.output_names(), outputs, strict=True))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        views = {index: view for block in self._blocks() for index, view in block.laid_out(tensors).items()}
        sample = self.sample(*(views.get(index, tensor) for index, tensor in enumerate(tensors)))
        own = self.model.function if isinstance(self.model, _Function) else self.model
        with OnCpu():
            leaves = list(with_assigned(replace(self._call(), sample=sample), self.model, own))
        outputs = {name: tensor for name, leaf in leaves if (tensor := _as_tensor(leaf)) is not None}
        for index, view in views.items():
            tensors[index].copy_(view)
        self.output_names()[:] = outputs
        return tuple(outputs.values())


def _arguments(target: Target) -> list[tuple[str, Any]]:
    positional = [*target.parameter_names(), *[None] * len(target.sample.args)]
    named = [(positional[index] or f"args{index}", value) for index, value in enumerate(target.sample.args)]
    return [*named, *target.sample.kwargs.items()]


def input_names(target: Target) -> Iterator[str]:
    """A name for each tensor: that of its argument, with a number where the argument holds several."""
    for name, value in _arguments(target):
        count = sum(isinstance(leaf, Tensor) for leaf in tree_flatten(value)[0])
        yield from [name] if isinstance(value, Tensor) else (f"{name}[{index}]" for index in range(count))


def _as_tensor(leaf: Any) -> Tensor | None:
    """A tensor, or a number that was read from one. Other leaves are constants of the graph."""
    kinds = {torch.SymInt: torch.int64, torch.SymFloat: torch.get_default_dtype(), torch.SymBool: torch.bool}
    if type(leaf) in kinds:
        return torch.scalar_tensor(leaf, dtype=kinds[type(leaf)])
    return leaf if isinstance(leaf, Tensor) else None
