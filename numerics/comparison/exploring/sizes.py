"""Edits of the inputs' sizes. The model itself shows which can change, and which must agree."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Generator, Tensor, nn

from numerics._support.errors import NumericsError
from numerics._support.tensors import tensors_in
from numerics._support.torch_internals import Args, DispatchMode, Kwargs
from numerics.comparison.exploring.ranges import Axis
from numerics.comparison.exploring.space import Edit, Space, Step
from numerics.comparison.exploring.values import in_turns
from numerics.model.inputs.domains import Domain
from numerics.model.program.sample import Sample

_BYTES, _MOST_BYTES, _OPS = 1 << 25, 1 << 30, 1500
"""What the ops of a long call may write and number, unless the sample's own come near that."""
_LONGEST = 70_000
"""Just past what 16 bits count."""
_CONFIGURED = 8


@dataclass(frozen=True)
class Dimension:
    """Axes of the inputs that have one size, and change together."""

    edit: Edit
    """Its amount is the sample's size."""
    least: int
    most: int
    is_ranged: bool

    @property
    def size(self) -> int:
        return int(self.edit.amount)

    def at(self, size: int) -> Edit:
        return replace(self.edit, amount=size)

    def allows(self, size: int) -> bool:
        return self.least <= size <= self.most


class _Work(DispatchMode):
    """Counts the ops of a run, and the bytes that they write."""

    ops = written = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.ops += 1
        if not op.is_view:
            self.written += sum(tensor.numel() * tensor.itemsize for tensor in tensors_in(result))
        if "attention" in str(op):  # Its float64 form holds every score.
            self.written += 4 * math.prod(args[0].shape[:-1]) * args[1].shape[-2]
        return result


def dimensions_of(space: Space, accepts: Callable[[Sample], bool], may_part: bool) -> list[Dimension]:
    """Those that the model takes in another size. A ranged one comes first, and then the later axes.

    Unless `may_part`, axes that the model takes together are not also tried apart.
    """

    def work_of(edit: Edit, size: int) -> _Work | None:
        with _Work() as work:
            sample = space.made((replace(edit, amount=size),))
            return work if sample and accepts(sample) else None

    found, covered, wholes = [], set[Axis](), list[set[Axis]]()
    for axes, is_further in _candidates(space):
        ranges = [space.ranges.sizes[axis] for axis in axes if axis in space.ranges.sizes]
        is_part = any(set(axes) < other for other in wholes)
        if covered.issuperset(axes) and not (is_further and (may_part or not is_part)):
            continue
        edit, size = _resizing(space, axes), space.size_of(axes[0])
        if any(
            work_of(edit, other)
            for other in dict.fromkeys((2 * size, max(size // 2, 2), size + 1))
            if other != size
        ):
            wholes.append(set(axes))
            covered.update(axes)
            least = max((low for low, _ in ranges), default=1 + is_part)  # A 1 would be broadcast.
            most = min((high for _, high in ranges), default=None) or _longest(edit, work_of)
            found.append(Dimension(edit, least, most, bool(ranges)))
    for place, dim in space.ranges.sizes.keys() - covered:
        if space.ranges.sizes[place, dim] != (space.size_of((place, dim)),) * 2:
            raise NumericsError(
                f"the model takes no other size for {space.names[place]}.shape[{dim}]. Leave out its range."
            )
    return sorted(found, key=lambda dimension: not dimension.is_ranged)


def _candidates(space: Space) -> Iterator[tuple[tuple[Axis, ...], bool]]:
    """Sets of axes of one size, each with whether it is of use even where others cover its axes."""
    by_size: dict[int, list[Axis]] = {}
    for axis in sorted(space.axes(), key=lambda axis: (-axis[1], axis[0])):
        by_size.setdefault(space.size_of(axis), []).append(axis)
    found: dict[tuple[Axis, ...], bool] = {}
    for size, axes in by_size.items():
        ranks = {place: len(space.sample.shapes[place]) for place, _ in axes}
        for key in (lambda axis: axis[1], lambda axis, ranks=ranks: axis[1] - ranks[axis[0]]):
            for value in dict.fromkeys(map(key, axes)):
                found.setdefault(tuple(axis for axis in axes if key(axis) == value), False)
        found.setdefault(tuple(axes), size > 1)  # Both sides of a picture.
        if size > 1 and len(axes) <= 6:  # Keys may outnumber queries.
            for axis in (axis for axis in axes if space.domains[axis[0]].kind == "real"):
                found.setdefault((axis,), True)
                found.setdefault(tuple(other for other in axes if other != axis), len(axes) == 3)
    return ((axes, is_further) for axes, is_further in found.items() if axes)


def _resizing(space: Space, axes: Sequence[Axis]) -> Edit:
    def change(tensors: list[Tensor], size: float, generator: Generator) -> None:
        for place, dim in axes:
            tensors[place] = _resized(tensors[place], dim, int(size), space.domains[place], generator)

    first, *others = (f"{space.names[place]}.shape[{dim}]" for place, dim in sorted(axes))
    subject = f"{first}, with {others[0]}{' and others' * (len(others) > 1)}," if others else first
    return Edit(Step.SIZE, subject, "is {}", change, space.size_of(axes[0]))


def _resized(tensor: Tensor, dim: int, size: int, domain: Domain, generator: Generator) -> Tensor:
    """New places hold values of the sample's own, and a mask keeps its share of padding."""
    old, shape = tensor.shape[dim], list(tensor.shape)
    is_last = dim == tensor.ndim - 1
    if domain.kind == "mask" or (domain.kind == "positions" and not is_last):
        return tensor.index_select(dim, torch.arange(size) * old // size)
    if size <= old:
        return tensor.narrow(dim, 0, size).clone()
    shape[dim] = size - old
    if domain.kind == "positions":
        return torch.cat([tensor, tensor[..., -1:] + 1 + torch.arange(size - old)], dim)
    drawn = tensor.flatten()[torch.randint(tensor.numel(), shape, generator=generator)]
    if domain.kind == "real":  # So that no two are equal.
        drawn = drawn * (1 - torch.rand(shape, generator=generator, dtype=torch.float64) / 16)
    return torch.cat([tensor, drawn], dim)


def _longest(edit: Edit, work_of: Callable[[Edit, int], _Work | None]) -> int:
    """The largest size that is worth a call. It is one that the model refuses, if it refuses any."""
    size = int(edit.amount)
    last = own = work_of(edit, size) or _Work()
    room, growth = max(_BYTES, min(12 * own.written, _MOST_BYTES)), 2.0
    while (
        size < _LONGEST
        and last.written * growth <= room
        and last.ops * (last.ops / (own.ops or 1) > 1.2) <= _OPS / 2
    ):
        size = min(2 * size, _LONGEST)
        if not (work := work_of(edit, size)):
            break
        growth, last = max(work.written / (last.written or 1), 2), work
    return max(size, int(edit.amount) + 1)


def size_edits(space: Space, dimensions: Sequence[Dimension], model: Any) -> list[Edit]:
    """Among them is the size of each other axis, since code may tell axes apart by their sizes."""
    limits, others = sorted(set(_numbers_in(model))), sorted(set(map(space.size_of, space.axes())))

    def sizes(dimension: Dimension) -> list[Edit]:
        own, most = dimension.size, dimension.most
        ends = [most, dimension.least] if dimension.is_ranged else []
        near = sorted((n for n in limits if 2 < n <= most), key=lambda n: (n < own, abs(math.log(n / own))))
        configured = [size for n in near[:_CONFIGURED] for size in (n + 1, n)]
        powers = [2**bits + side for side in (1, -1, 0) for bits in range(5, 17) if 2**bits > own]
        first = [own + 1, min(10 * own, most), 1]
        plain = [most, 2 * own, own - 1, 3, own // 2, 2, 7, 3 * own + 2]
        chosen = dict.fromkeys([*ends, *first, *in_turns([plain, configured, powers[:16], others])])
        return [dimension.at(size) for size in chosen if size != own and dimension.allows(size)]

    return list(in_turns(list(map(sizes, dimensions))))


def _numbers_in(model: Any) -> Iterator[int]:
    """Those in the settings of a model's modules, and in its code, at which it may take another path."""
    holders = list(model.modules()) if isinstance(model, nn.Module) else [model]
    for holder in holders:
        settings = {
            **getattr(holder, "__dict__", {}),
            **getattr(getattr(holder, "config", None), "__dict__", {}),
        }
        values = [
            *settings.values(),
            *(v for part in settings.values() if type(part) is dict for v in part.values()),
        ]
        with contextlib.suppress(AttributeError):
            function: Any = getattr(holder, "forward", holder)
            values += [*function.__code__.co_consts, *(function.__defaults__ or ())]
        values += [
            size
            for buffer in getattr(holder, "_buffers", {}).values()
            for size in getattr(buffer, "shape", ())
        ]
        yield from (value for value in values if type(value) is int)
