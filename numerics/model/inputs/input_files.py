"""Putting the inputs that a file or a function gives in place of a call's own."""

import inspect
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from numerics._support.errors import TargetError, counted, unknown
from numerics._support.tensors import tensors_in
from numerics._support.torch_internals import tree_flatten, tree_unflatten
from numerics.model.capture.flat import input_names
from numerics.model.inputs import polygraphy
from numerics.model.inputs.tensor_files import JSON, SUFFIXES, converted, from_numpy, read_tensors
from numerics.model.program.sample import Sample
from numerics.model.saved_graph import SavedGraph
from numerics.model.target import Target

_POSITIONAL = re.compile(r"(?:arr_)?(\d+)")
_NESTED = re.compile(r".+\[\d+\]")


def with_inputs(target: Target, path: Path, replace_all: bool = False) -> Target:
    """`call` with the file's inputs in place of its own. The others stay, unless `replace_all`."""
    samples = samples_in(target, path, replace_all)
    first = next(samples)
    if more := sum(1 for _ in samples):
        raise TargetError(f"{path} holds {counted(more + 1, 'sample')}, not one. Give it to --samples.")
    return replace(target, sample=first)


def samples_in(target: Target, path: Path, replace_all: bool = False) -> Iterator[Sample]:
    """The calls that a file holds. Only Polygraphy's can hold more than one."""
    if path.suffix.lower() not in SUFFIXES:
        raise TargetError(
            f"{path}: inputs are read from {', '.join(SUFFIXES)} files. Save them as one of these."
        )
    if path.suffix.lower() != JSON:
        yield sample_of(target, read_tensors(path), str(path), replace_all)
        return
    for iteration in polygraphy.saved_inputs(path):
        yield sample_of(target, _renamed(target, polygraphy.decoded(iteration, path)), str(path), replace_all)


def sample_of(
    target: Target, content: Any, where: str, replace_all: bool = False, any_keyword: bool = False
) -> Sample:
    """The call's arguments with those in `content`: a tensor, a tuple, a dict, or `(args, kwargs)`.

    With `replace_all`, the call's other tensors are left out wherever the model can do without them.
    With `any_keyword`, a model that has `**kwargs` takes any name.
    """
    given = _by_place_or_name(content, where)
    if isinstance(target.model, SavedGraph):
        return target.model.sample_of(given, where)
    names, parameters = target.parameter_names(), _parameters(target)
    args, kwargs = dict(enumerate(target.sample.args)), dict(target.sample.kwargs)
    later = names[len(args) :]
    by_keyword = [name for name in later if name in kwargs]
    slots: list[int | str] = [
        *args,
        *by_keyword,
        *(name for name in later if by_keyword and name not in kwargs),
    ]
    is_open = any_keyword and any(
        parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()
    )
    filled: dict[int | str, Any] = {}
    given, unfilled_parts = _nested(target, given, where)
    for key, value in given.items():
        slot = slots[key] if isinstance(key, int) and key < len(slots) else key
        if isinstance(slot, int):
            skips = slot > len(args) and slot - 1 not in filled
            if skips and slot >= len(names):
                raise TargetError(f"{where} has argument {slot}, but not argument {slot - 1}. Add that.")
            slot = names[slot] if skips else slot
        elif slot in names[: len(args)]:
            slot = names.index(slot)
        elif not (slot in kwargs or slot in names or is_open or _is_keyword_only(parameters.get(slot))):
            raise TargetError(f"{where}: {unknown('input', slot, {*names, *kwargs})} Rename it there.")
        name = names[slot] if isinstance(slot, int) and slot < len(names) else slot
        if slot in filled:
            raise TargetError(f'{where} has input "{name}" both by place and by name. Remove one.')
        example = args.get(slot) if isinstance(slot, int) else kwargs.get(slot)
        filled[slot] = _like(example, value, f'{where}: input "{name}"', target)

    def is_spare(slot: int | str, value: Any) -> bool:
        name = names[slot] if isinstance(slot, int) and slot < len(names) else str(slot)
        is_needed = name in parameters and parameters[name].default is inspect.Parameter.empty
        return replace_all and slot not in filled and bool(tensors_in(value)) and not is_needed

    args |= {slot: value for slot, value in filled.items() if isinstance(slot, int)}
    kwargs |= {slot: value for slot, value in filled.items() if isinstance(slot, str)}
    while args and is_spare(len(args) - 1, args[len(args) - 1]):
        del args[len(args) - 1]
    kwargs = {name: value for name, value in kwargs.items() if not is_spare(name, value)}
    own = [
        names[slot] if isinstance(slot, int) and slot < len(names) else str(slot)
        for slot, value in (*args.items(), *kwargs.items())
        if slot not in filled and tensors_in(value)
    ]
    caveats = tuple(
        f'where a sample lacks the input "{name}", the target\'s own value was used. Add it to judge yours.'
        for name in (*own, *unfilled_parts)
    )
    return Sample(tuple(args[place] for place in sorted(args)), kwargs, caveats)


def in_declared_order(target: Target) -> dict[str, Tensor]:
    """The call's tensors by name, in the order of the model's parameters, which is an exporter's order."""
    rank = {name: index for index, name in enumerate(_parameters(target))}
    keywords = sorted(target.sample.kwargs.items(), key=lambda item: rank.get(item[0], len(rank)))
    ordered = replace(target, sample=Sample(target.sample.args, dict(keywords)))
    return dict(zip(input_names(ordered), ordered.sample.tensors, strict=True))


def later_inputs(target: Target) -> set[str]:
    """The names of every input but the first, which is the one that a lone array stands for."""
    if isinstance(target.model, SavedGraph):
        return set(target.model.input_names[1:])
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    declared = [name for name, parameter in _parameters(target).items() if parameter.kind not in variadic]
    tensors = list(in_declared_order(target))
    return {*declared, *tensors} - {*declared[:1], *tensors[:1]}


def _by_place_or_name(content: Any, where: str) -> dict[int | str, Any]:
    if isinstance(content, Tensor | np.ndarray):
        return {0: content}
    if not isinstance(content, Mapping | tuple | list) or not content:
        raise TargetError(f"{where} holds no inputs. Give a tensor, or a tuple or dict of tensors.")
    if not isinstance(content, Mapping):
        is_call = len(content) == 2 and isinstance(content[0], tuple | list) and isinstance(content[1], dict)
        return {**dict(enumerate(content[0])), **content[1]} if is_call else dict(enumerate(content))
    places = {int(match[1]): key for key in content if (match := _POSITIONAL.fullmatch(str(key)))}
    named = {str(key): value for key, value in content.items() if key not in places.values()}
    return {place: content[places[place]] for place in sorted(places)} | named


def _renamed(target: Target, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give the names that an exporter made up to the inputs that are not named, in order."""
    if isinstance(target.model, SavedGraph):
        return tensors
    ours = in_declared_order(target)
    foreign = [name for name in tensors if name not in ours and name not in _parameters(target)]
    free = [name for name in ours if name not in tensors]
    if [tensors[name].dim() for name in foreign] != [ours[name].dim() for name in free]:
        return tensors
    names = dict(zip(foreign, free, strict=True))
    return {names.get(name, name): tensor for name, tensor in tensors.items()}


def _nested(
    target: Target, given: dict[int | str, Any], where: str
) -> tuple[dict[int | str, Any], list[str]]:
    """Gather names such as `past[0]` into their argument. Also gives the names that are lacking."""
    if not any(_NESTED.fullmatch(str(key)) for key in given):
        return given, []
    given, lacking = dict(given), []
    own = {**dict(zip(target.parameter_names(), target.sample.args, strict=False)), **target.sample.kwargs}
    for name, value in own.items():
        leaves, layout = tree_flatten(value)
        places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        keys = {f"{name}[{index}]": place for index, place in enumerate(places)}
        if keys.keys() & given.keys():
            if name in given:
                raise TargetError(f'{where} has input "{name}" both whole and in parts. Remove one.')
            lacking += [key for key in keys if key not in given]
            parts = {place: given.pop(key) for key, place in keys.items() if key in given}
            given[name] = tree_unflatten([parts.get(at, leaf) for at, leaf in enumerate(leaves)], layout)
    return given, lacking


def _parameters(target: Target) -> Mapping[str, inspect.Parameter]:
    model = target.runnable().model
    try:
        return inspect.signature(getattr(model, "forward", model)).parameters
    except (TypeError, ValueError):
        return {}


def _is_keyword_only(parameter: inspect.Parameter | None) -> bool:
    """A bare `**kwargs` does not count, as it would swallow a misspelling."""
    return parameter is not None and parameter.kind == parameter.KEYWORD_ONLY


def _like(example: Any, value: Any, what: str, target: Target) -> Any:
    """`value` in the types of the argument that it replaces."""
    if isinstance(value, np.ndarray) and not isinstance(example, np.ndarray):
        value = from_numpy(value)
    if not isinstance(value, Tensor):
        (leaves, layout), (examples, expected) = tree_flatten(value), tree_flatten(example)
        if layout.is_leaf() or layout != expected:
            return value
        return tree_unflatten(
            [_like(*pair, what, target) for pair in zip(examples, leaves, strict=True)], layout
        )
    if isinstance(example, Tensor):
        return converted(value, example.dtype, what)
    if isinstance(example, bool | int | float) and value.dim() == 0:
        return value.item()
    if value.dtype == torch.float64 and target.sample.tensors:
        return converted(value, getattr(torch, target.dtype()), what)
    return value
