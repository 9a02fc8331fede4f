"""Edits of an input's values, for each kind of input. The likeliest to show a fault come first."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Generator, Tensor

from numerics.comparison.exploring.space import Edit, Space, Step
from numerics.model.inputs.domains import Domain

Function = Callable[[Tensor, Domain, float, Generator], Tensor]
"""New values for a matrix of an input's rows, from the input's domain and an amount."""
Row = tuple[str, Function, float]
T = TypeVar("T")


def value_edits(space: Space) -> list[list[Edit]]:
    """One list for each input, and one for all floating inputs together."""
    reals = list(space.groups("real"))
    together = [space.places("real")] if len(reals) > 1 else []
    found = [_edits(space, places, Step.VALUES, _reals) for places in (*together, *reals)]
    if together:
        found[0].insert(1, _opposed(space))
    found += [_edits(space, places, Step.IDS, _masks) for places in space.groups("mask")]
    found += [
        _edits(space, places, Step.IDS, _integers) for places in space.groups("ids", "positions", "integer")
    ]
    return found


def scaling(space: Space, factor: float) -> Edit:
    """All floating inputs, so many times as large."""
    return _edits(space, space.places("real"), Step.VALUES, lambda *_: iter([(_SCALED, _scaled, factor)]))[0]


def _opposed(space: Space) -> Edit:
    """Their products are then far below zero throughout, and their sums cancel."""
    places = space.places("real")

    def change(tensors: list[Tensor], offset: float, _: Generator) -> None:
        for turn, place in enumerate(places):
            tensors[place] = tensors[place] + offset * (-1) ** turn

    size = max(_size(space.domains[place]) for place in places)
    return Edit(
        Step.VALUES, space.subject(places), "has an offset of {}, up and down in turn", change, 30 * size
    )


def _edits(
    space: Space, places: Sequence[int], step: Step, rows: Callable[[Domain, Tensor], Iterator[Row]]
) -> list[Edit]:
    def edit(predicate: str, function: Function, amount: float) -> Edit:
        def change(tensors: list[Tensor], amount: float, generator: Generator) -> None:
            for place in places:
                shape = tensors[place].shape
                matrix = tensors[place].reshape(-1, shape[-1] if shape else 1)
                new = function(matrix, space.domains[place], amount, generator)
                tensors[place] = new.to(matrix.dtype).expand_as(matrix).reshape(shape).clone()

        whose = "its range" if space.domains[places[0]].limits else "the samples' range"
        return Edit(step, space.subject(places), predicate.replace("its range", whose), change, amount)

    return [edit(*row) for row in rows(space.domains[places[0]], space.sample.tensors[places[0]])]


def _uniform(like: Tensor, generator: Generator) -> Tensor:
    return torch.rand(like.shape, generator=generator, dtype=torch.float64)


def _at(rows: Tensor, index: object, value: float | Tensor) -> Tensor:
    rows[index] = value  # type: ignore[index]
    return rows


def _anywhere(rows: Tensor, generator: Generator) -> tuple[int, ...]:
    return tuple(int(torch.randint(size, (), generator=generator)) for size in rows.shape)


def _ends(domain: Domain) -> tuple[float, float]:
    return domain.limits or domain.seen


def _size(domain: Domain) -> float:
    return max(map(abs, domain.seen)) or 1.0


_SCALED = "is {} times as large"


def _scaled(rows: Tensor, domain: Domain, factor: float, generator: Generator) -> Tensor:
    return (rows if rows.any() else 2 * _uniform(rows, generator) - 1) * factor


def _shifted(rows: Tensor, domain: Domain, offset: float, generator: Generator) -> Tensor:
    return rows + (offset if rows.is_floating_point() or rows.is_complex() else int(offset))


def _outlier(rows: Tensor, domain: Domain, value: float, generator: Generator) -> Tensor:
    return _at(rows, _anywhere(rows, generator), value)


def _tails(rows: Tensor, domain: Domain, factor: float, generator: Generator) -> Tensor:
    return rows * factor ** _uniform(rows, generator)


def _one_row_scaled(rows: Tensor, domain: Domain, factor: float, generator: Generator) -> Tensor:
    return _at(rows, -1, rows[-1] * factor)


def _between(rows: Tensor, ends: tuple[float, float], share: Tensor | float) -> Tensor:
    return torch.where(rows.isfinite(), torch.as_tensor(ends[0] * (1 - share) + ends[1] * share), rows)


def _near(end: int) -> Function:
    def near(rows: Tensor, domain: Domain, parts: float, generator: Generator) -> Tensor:
        return _between(rows, _ends(domain), abs(end - _uniform(rows, generator) / parts))

    return near


def _constant(end: int) -> Function:
    return lambda rows, domain, *_: torch.full_like(rows, _ends(domain)[end])


def _spread(rows: Tensor, domain: Domain, _: float, generator: Generator) -> Tensor:
    return _between(rows, _ends(domain), _uniform(rows, generator))


def _shuffled(rows: Tensor, domain: Domain, _: float, generator: Generator) -> Tensor:
    return rows.flatten()[torch.randperm(rows.numel(), generator=generator)].view_as(rows)


def _sparse(rows: Tensor, domain: Domain, _: float, generator: Generator) -> Tensor:
    return rows.masked_fill(_uniform(rows, generator) < 0.4, 0)


def _rounded(steps: int) -> Function:
    def rounded(rows: Tensor, domain: Domain, *_: object) -> Tensor:
        return (rows * (steps / min(_size(domain), 1))).trunc() * (min(_size(domain), 1) / steps)

    return rounded


_ANY: list[Row] = [
    ("has a row of zeros", lambda rows, *_: _at(rows, -1, 0), 0),
    ("holds zeros among its values", _sparse, 0),
    ("is all zeros", lambda rows, *_: rows * 0, 0),
    ("has equal rows", lambda rows, *_: rows[:1], 0),
    ("has constant rows", lambda rows, *_: rows[:, :1], 0),
    ("holds its values in another order", _shuffled, 0),
]
_ORDERED: list[Row] = [
    ("is spread over its range", _spread, 0),
    ("is at the top of its range throughout", _constant(1), 0),
    ("lies in the top 1/{} of its range", _near(1), 4),
    ("is at the bottom of its range throughout", _constant(0), 0),
    ("lies in the bottom 1/{} of its range", _near(0), 4),
    (
        "holds only the two ends of its range",
        lambda x, d, _, g: _between(x, _ends(d), _uniform(x, g).round()),
        0,
    ),
    ("rises along each row", lambda rows, *_: rows.sort().values, 0),
    ("falls along each row", lambda rows, *_: rows.sort(descending=True).values, 0),
]


def _reals(domain: Domain, sample: Tensor) -> Iterator[Row]:
    size, outlier, offset = _size(domain), "has one value of {}", "has an offset of {}"
    tails, row = "has values up to {} times as large", "has one row that is {} times as large"
    first: list[Row] = [(_SCALED, _scaled, 128), (offset, _shifted, -100 * size), (_SCALED, _scaled, 2**-12)]
    later: list[Row] = [
        (offset, _shifted, 1000 * size),
        (tails, _tails, 2**12),
        (outlier, _outlier, 300 * size),
        (_SCALED, _scaled, 8),
        (_SCALED, _scaled, 2**16),
        (outlier, _outlier, -300 * size),
        (row, _one_row_scaled, 2**-16),
        (_SCALED, _scaled, 2**-24),
        (outlier, _outlier, 1e25),
        (offset, _shifted, 10 * size),
        (_SCALED, _scaled, 2**-6),
        (row, _one_row_scaled, 2**10),
        (offset, _shifted, -1e5 * size),
        (_SCALED, _scaled, 2**33),
        (outlier, _outlier, -1e25),
        (_SCALED, _scaled, 2**-70),
        (_SCALED, _scaled, 32),
        (tails, _tails, 2**-30),
    ]
    if sample.is_complex():
        yield from (*first, *_ANY, *later)
        return
    inside = [*_ANY, *_ORDERED[:3], ("has ties", _rounded(2), 0), *_ORDERED[3:]]
    inside += [("is whole numbers", _rounded(1), 0), ("lies in the top 1/{} of its range", _near(1), 1000)]
    inside += [("is all negative", lambda x, *_: -x.abs(), 0), ("is all positive", lambda x, *_: x.abs(), 0)]
    values = sample.detach().double()
    for special in {str(value): value for value in values[~values.isfinite()].unique().tolist()}.values():
        for where, index in (
            ("a row of", -1),
            ("rows that start with", (..., 0)),
            ("rows that end in", (..., -1)),
        ):
            first.append((f"has {where} {special}", lambda x, *_, i=index, v=special: _at(x, i, v), 0))
        first.append(
            (f"has rows whose first half is {special}", lambda x, *_, v=special: _padded(x, 0.5, v), 0)
        )
    yield from in_turns([_ORDERED if domain.limits else [], [*first, *later], inside])


def _padded(rows: Tensor, share: float | Tensor, fill: float, left: bool = True) -> Tensor:
    """Each row keeps a place at least."""
    length = rows.shape[1]
    count = torch.as_tensor(share * length).ceil().clamp(max=length - 1)
    places = torch.arange(length) if left else torch.arange(length).flip(0)
    return torch.where(places < count, torch.as_tensor(fill, dtype=rows.dtype), rows)


def _masks(domain: Domain, sample: Tensor) -> Iterator[Row]:
    def padding(share: float | None, left: bool) -> Function:
        def pad(rows: Tensor, domain: Domain, _: float, generator: Generator) -> Tensor:
            whole = torch.where((rows == rows[:1]).all() | (sample.ndim < 3), domain.kept, rows).to(
                rows.dtype
            )
            return _padded(whole, share or _uniform(rows[:, :1], generator), domain.dropped, left)

        return pad

    def holes(rows: Tensor, domain: Domain, _: float, generator: Generator) -> Tensor:
        is_hole = (_uniform(rows, generator) < 0.4) & ((rows == domain.kept).cumsum(1) > 1)
        return rows.masked_fill(is_hole, domain.dropped)

    yield "is padded on the left", padding(0.6, True), 0
    yield "is padded on the right", padding(0.6, False), 0
    yield "leaves only the first place", padding(1, False), 0
    yield "has gaps", holes, 0
    yield "is padded unevenly on the left", padding(None, True), 0
    yield "has no padding", lambda rows, domain, *_: torch.full_like(rows, domain.kept), 0
    yield "leaves only the last place", padding(1, True), 0
    yield "is padded unevenly on the right", padding(None, False), 0


def _integers(domain: Domain, sample: Tensor) -> Iterator[Row]:
    """Where the model refuses them, as a table does an id past its end, they are no calls."""
    offset, form, last = "has an offset of {}", torch.iinfo(domain.dtype), (domain.rows or 1) - 1

    def whole(rows: Tensor, domain: Domain, factor: float, generator: Generator) -> Tensor:
        scaled = rows.double() * factor + abs(factor) * _uniform(rows, generator) * (rows != 0)
        return scaled.clamp(-(2.0**62), 2.0**62)

    def spread(rows: Tensor, domain: Domain, _: float, generator: Generator) -> Tensor:
        low, high = domain.limits or (0, last)
        return (low + _uniform(rows, generator) * (high - low + 1)).floor()

    def repeated(rows: Tensor, *_: object) -> Tensor:
        middle = rows.shape[1] // 2
        return _at(rows, (..., middle), rows[:, middle - 1].clone())

    if domain.kind == "positions":  # Between two equal offsets lies an empty sequence.
        yield "has two equal neighbours", repeated, 0
    if domain.kind == "positions" and domain.rows:
        yield "ends at the last row of its table", lambda x, *_: x + (last - x.max()), 0
    elif domain.rows:
        yield "holds the last id of its table", lambda x, d, _, g: _outlier(x, d, last, g), 0
        yield "holds ids from all of its table", spread, 0
    inside: list[Row] = [("repeats one value", lambda rows, *_: rows[:1, :1], 0), *_ANY, *_ORDERED]
    beyond: list[Row] = [("holds a -1", lambda rows, domain, _, g: _outlier(rows, domain, -1, g), 0)]
    beyond += [
        ("holds a -100", lambda rows, domain, _, g: _outlier(rows, domain, -100, g), 0)
    ]  # An ignored label.
    beyond += [("is negated", lambda rows, *_: -rows, 0), (offset, _shifted, -math.ceil(_size(domain) / 2))]
    for bits in () if domain.rows else (33, 12, 25, 17, 54, 5, 42):
        if 2**bits < form.max * 4:
            beyond += [("is about {} times as large", whole, max(2**bits / _size(domain), 2.0))]
            beyond += [(offset, _shifted, 2**bits)]
    if not domain.rows:
        extreme = min(form.max, 2**62)
        beyond += [("has one value of {}", _outlier, extreme), ("has one value of {}", _outlier, -extreme)]
    yield from in_turns([beyond, inside])


def in_turns(lists: Sequence[Sequence[T]]) -> Iterator[T]:
    """The first item of each list, then the second of each, and so on."""
    for rank in range(max(map(len, lists), default=0)):
        yield from (items[rank] for items in lists if rank < len(items))
