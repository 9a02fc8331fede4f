"""Samples with one input changed at a time, for calls that show whether a build has baked that input in."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from numerics._support.tensors import identical, is_inexact
from numerics._support.torch_internals import tree_flatten, tree_unflatten
from numerics.model.capture.copier import Copier
from numerics.model.capture.flat import input_names
from numerics.model.inputs.domains import Domain, Span, changing_together, widened
from numerics.model.program.sample import Sample
from numerics.model.target import Target
from numerics.reference.judge.measure import measure

CHANGED = "a call with changed inputs"
_PLAINLY, _AT_ALL = 0.1, 1e-5
"""The relative L2 by which a change should move an output, and below which it has not moved it."""
Outputs = Mapping[str, Tensor]
Variant = Callable[[Any], Any]


@dataclass(frozen=True)
class Change:
    """Some inputs, and a sample in which other values of theirs move the outputs."""

    name: str
    inputs: tuple[str, ...]
    sample: Sample | None
    """None where the model accepts no other value that was tried."""
    is_constant: bool = False
    """Whether it is a Python number or flag, which a graph holds as a constant."""


def changes_of(
    target: Target, outputs_on: Callable[[Sample], Outputs | None], seed: int, ranges: Mapping[str, Span]
) -> Iterator[Change]:
    """Each input in turn, but none that moves nothing. Then all together, if one showed nothing alone."""
    sample, before = target.sample, outputs_on(target.sample)
    leaves = tree_flatten((sample.args, dict(sample.kwargs)))[0]
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    domains = {at: Domain.of(name, leaves[at]) for name, at in zip(input_names(target), places, strict=True)}
    tensors = {domain.name: place for place, domain in domains.items() if domain.kind != "fixed"}
    if before is None:
        return

    def best(options: Iterable[Mapping[int, Variant]]) -> tuple[float, Sample | None]:
        """The first change that plainly moves the outputs, or else the one that moves them most."""
        found: tuple[float, Sample | None] = -1.0, None
        for variants in options:
            if found[0] < _PLAINLY and (changed := _with(sample, variants)):
                found = max(found, (_move(before, outputs_on(changed)), changed), key=lambda pair: pair[0])
        return found

    def tried(chosen: Iterable[int]) -> Iterator[dict[int, Variant]]:
        generator = torch.Generator().manual_seed(seed)
        rows = {place: _variants(leaves[place], domains.get(place), generator) for place in chosen}
        for place, row in rows.items():
            if place in domains and (limits := ranges.get(domains[place].name)):
                rows[place] = [
                    functools.partial(_within, replace(domains[place], limits=limits), one) for one in row
                ]
        for rank in range(max(map(len, rows.values()), default=0)):
            yield {place: row[rank] for place, row in rows.items() if rank < len(row)}

    constants, shown = dict(_constants(target)), set[str]()
    for names in (*changing_together(tensors), *([name] for name in constants)):
        move, changed = best(tried((tensors | constants)[name] for name in names))
        name = CHANGED if len(tensors) == 1 and names[0] in tensors else f"a call with another {names[0]}"
        if move > _AT_ALL or (move < 0 and names[0] in tensors):
            yield Change(name, tuple(names), changed if move > 0 else None, names[0] in constants)
        shown.update(names if move > _AT_ALL else ())
    values = {domain.name: place for place, domain in domains.items() if domain.kind in ("real", "ids")}
    if len(values) > 1 and values.keys() - shown:
        move, changed = best(itertools.islice(tried(values.values()), 2))
        if move >= 0:
            yield Change(CHANGED, (), changed)


def _within(domain: Domain, variant: Variant, tensor: Tensor) -> Tensor:
    return domain.fitted(widened(variant(tensor)))


def _constants(target: Target) -> Iterator[tuple[str, int]]:
    """The name and the place among the leaves of each argument that is one number or flag."""
    sample, place = target.sample, 0
    positional = itertools.chain(target.parameter_names(), map("argument{}".format, itertools.count()))
    for name, value in (*zip(positional, sample.args, strict=False), *sample.kwargs.items()):
        if type(value) in (bool, int, float):
            yield name, place
        place += len(tree_flatten(value)[0])


def _with(sample: Sample, variants: Mapping[int, Variant]) -> Sample | None:
    """A copy with these leaves changed, and its tensors laid out as they were. None if nothing changes."""
    copy = Copier(device=None).sample(sample)
    leaves, layout = tree_flatten((copy.args, dict(copy.kwargs)))
    is_changed = False
    for place, variant in variants.items():
        if not isinstance(old := leaves[place], Tensor):
            leaves[place], is_changed = variant(old), True
            continue
        new = variant(old.cpu() if old.itemsize > 1 or not old.is_floating_point() else old.float().cpu()).to(
            old
        )
        is_changed |= not identical(new.cpu(), old.cpu())
        leaves[place] = new if 0 in old.stride() else old.copy_(new)
    return Sample(*tree_unflatten(leaves, layout)) if is_changed else None


def _move(before: Outputs, after: Outputs | None) -> float:
    """The largest relative L2 between two calls' outputs. -1 if the second has left the model's domain."""
    if after is None or after.keys() != before.keys():
        return -1.0
    old, new = (
        sum(int((~value.float().isfinite()).sum()) for value in call.values() if value.is_floating_point())
        for call in (before, after)
    )
    if new > old:
        return -1.0
    moves = (
        measure(after[name], value).finite_relative_l2 if after[name].shape == value.shape else _PLAINLY / 2
        for name, value in before.items()
    )
    return max(moves, default=0.0)


def _variants(value: Any, domain: Domain | None, generator: torch.Generator) -> list[Variant]:
    """Other values for one input, the likeliest to be valid first."""
    if domain is None:
        if isinstance(value, bool):
            return [operator.not_]
        return (
            [lambda n: n - 1 if n > 1 else n + 1, lambda n: n + 1]
            if isinstance(value, int)
            else [lambda x: x * 0.75 or 0.5]
        )

    # Equal values throughout, such as a square's height and width, would hide which is read for which.
    is_uniform = value.numel() > 1 and identical(value.flatten(), value.flatten().roll(1))

    def jittered(tensor: Tensor) -> Tensor:
        # Signs, zeros, ties and symmetries stay, and nothing grows. The draws are the same on every machine.
        if is_uniform:
            sizes, places = tensor.flatten(), torch.arange(tensor.numel()).view(tensor.shape)
        else:
            sizes, places = tensor.abs().double().unique(return_inverse=True)
        return tensor * (1 - torch.rand(sizes.shape, generator=generator, dtype=torch.float32) / 2)[places]

    def drawn(tensor: Tensor) -> Tensor:
        size = float(tensor.abs().nan_to_num(0, 0, 0).max()) or 1.0
        return torch.rand(tensor.shape, generator=generator, dtype=torch.float32) * 0.75 * size

    def rolled(tensor: Tensor) -> Tensor:
        return tensor.flatten().roll(1).reshape(tensor.shape)

    if domain.kind == "mask":
        return [_toggled, rolled, *([jittered] if is_inexact(value) else [])]
    if is_inexact(value):
        # Each also moves the extremes and the mean, which a trace may have baked in.
        return [jittered, lambda tensor: tensor * 0.75, lambda tensor: rolled(jittered(tensor)), drawn]
    halved, raised = (lambda tensor: tensor.long() // 2), (lambda tensor: tensor.long() + 1)
    if domain.kind == "ids":
        return [rolled, halved]
    if value.numel() == 1:
        return [halved, raised]
    return [_last_halved, raised, halved] if is_uniform else [raised, halved, rolled, _middle_lowered]


def _middle_lowered(tensor: Tensor) -> Tensor:
    """Offsets keep their order, and both their ends."""
    values, middle = tensor.flatten().clone(), tensor.numel() // 2
    values[middle] = (values[middle - 1].long() + values[middle]) // 2
    return values.view(tensor.shape)


def _last_halved(tensor: Tensor) -> Tensor:
    values = tensor.long().flatten()
    return torch.cat([values[:-1], values[-1:] // 2]).view(tensor.shape)


def _toggled(mask: Tensor) -> Tensor:
    """The mask with more padding at the end of each row. One with nothing set gets its end set."""
    rows = torch.atleast_1d(mask).float()
    fill = float(rows.min()) if float(rows.min()) < 0 else None
    is_set = rows == 0 if fill else rows != 0
    count, rank = is_set.sum(-1, keepdim=True), is_set.cumsum(-1)
    if rows.shape[-1] == 1:
        toggled = ~is_set if rows.numel() == 1 else is_set & (torch.arange(rows.numel()) > 0).view_as(rows)
    elif bool(is_set.any()):
        toggled = is_set & (rank <= (count - (count + 3) // 4).clamp(min=1))
    else:
        toggled = (torch.arange(rows.shape[-1]) >= rows.shape[-1] // 2).expand_as(rows)
    return (torch.where(toggled, 0.0, fill) if fill else toggled).reshape(mask.shape)
