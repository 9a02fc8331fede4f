"""Edits of how the inputs lie in memory."""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from numerics.comparison.exploring.space import Edit, Space, Step

_PAIRS = 3


def _strided(tensor: Tensor) -> Tensor:
    return tensor.repeat_interleave(2, -1)[..., ::2]


def _sliced(tensor: Tensor) -> Tensor:
    return torch.cat([tensor, tensor.flip(-1)], -1)[..., : tensor.shape[-1]]


def _expanded(tensor: Tensor) -> Tensor:
    dim = next((dim for dim, size in enumerate(tensor.shape) if size > 1), 0)
    return tensor.narrow(dim, 0, 1).expand_as(tensor)


_LAYOUTS: list[tuple[str, int, Callable[[Tensor], Tensor]]] = [
    ("is transposed in memory", 2, lambda tensor: tensor.mT.contiguous().mT),
    ("is a slice of longer rows", 2, _sliced),
    ("is channels-last", 3, lambda tensor: tensor.movedim(1, -1).contiguous().movedim(-1, 1)),
    ("is every second element of longer rows", 1, _strided),
    ("is expanded, with a stride of 0", 1, _expanded),
    (
        "has its first two dimensions swapped in memory",
        3,
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    ),
]
"""Each with the fewest dimensions that it needs."""


def layout_edits(space: Space, may_alias: bool) -> Iterator[Edit]:
    groups = list(space.groups())
    layouts = itertools.product([space.places(), *groups] if len(groups) > 1 else groups, _LAYOUTS)
    for rank, (places, (predicate, fewest, function)) in enumerate(layouts):
        if chosen := [place for place in places if len(space.sample.shapes[place]) >= fewest]:
            yield _layout(space, chosen, predicate, function)
        if may_alias and not rank:
            yield from itertools.islice(_aliases(space), _PAIRS)


def _layout(space: Space, places: list[int], predicate: str, function: Callable[[Tensor], Tensor]) -> Edit:
    def change(tensors: list[Tensor], *_: object) -> bool:
        before = [tensors[place].stride() for place in places]
        for place in places:
            tensors[place] = function(tensors[place].detach()).requires_grad_(tensors[place].requires_grad)
        return any(
            tensors[at].stride() != was and tensors[at].numel() > 1
            for at, was in zip(places, before, strict=True)
        )

    return Edit(Step.LAYOUT, space.subject(places), predicate, change)


def _aliases(space: Space) -> Iterator[Edit]:
    for first, second in itertools.combinations(space.places("real", "integer", "ids"), 2):
        one, other = space.sample.tensors[first], space.sample.tensors[second]

        def change(tensors: list[Tensor], *_: object, first: int = first, second: int = second) -> bool:
            fits, tensors[second] = tensors[first].shape == tensors[second].shape, tensors[first]
            return fits

        if (one.shape, one.dtype) == (other.shape, other.dtype) and space.ranges.values.get(
            first
        ) == space.ranges.values.get(second):
            yield Edit(
                Step.LAYOUT, space.names[second], f"is the same tensor as {space.names[first]}", change
            )
