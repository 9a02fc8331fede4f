"""Which of the target's values a tensor may stand for, and in which layout, when none is exactly the same."""

import bisect
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from numerics.diagnosis.locate.parting.index import is_real
from numerics.diagnosis.locate.parting.layouts import Crop, Layout, learnt_layout, plain, usual_layouts
from numerics.diagnosis.locate.parting.values import Values, ancestors, is_view, viewed
from numerics.model.program.nodes import op_of
from numerics.policy.ops import families, family

_SAMPLED = 256
_LOOKED_BACK = 24
_PADS = families("pad constant_pad_nd cat slice_scatter")
_FILLS = re.compile(r"\.new_|_like\.")


class _Sampled(NamedTuple):
    layout: Layout
    places: Tensor
    """In the target's value, those of the elements that are sampled."""
    first: int
    """The least of all places."""


@dataclass(frozen=True, eq=False)
class Guess:
    """One of the target's values in one layout. The figures are those of a sample of its elements."""

    node: fx.Node
    layout: Layout
    crop: Crop
    error: float
    cosine: float


class Guesser:
    """Knows the usual layouts, and learns others, such as permuted heads, from earlier matches."""

    def __init__(self, own: Values, target: Values, is_true: Callable[[fx.Node], bool]) -> None:
        self._own, self._target, self._is_true = own, target, is_true
        self._usual = functools.lru_cache(512)(_usual)
        self._learnt = functools.lru_cache(512)(self._learn)
        self._earlier, self._forms = functools.cache(_earlier_alike), functools.cache(_forms)
        self._matches: dict[torch.Size, list[tuple[fx.Node, fx.Node]]] = {}
        self._unpadded: dict[int, slice] = {}
        """For each size that the candidate has padded a dimension to, the part that is not padding."""

    def crops(self, value: Tensor) -> list[Crop]:
        """The whole value, and each part that may be all but its padding."""
        whole = slice(None)
        ways = ([whole, self._unpadded[size]] if size in self._unpadded else [whole] for size in value.shape)
        return [(), *itertools.islice(itertools.product(*ways), 1, 8)]

    def note(self, node: fx.Node, anchors: Sequence[fx.Node]) -> None:
        """Hear of padding, or of a match. The keys of an attention are likely to lie as its queries do."""
        fed = [n for n in node.all_input_nodes if n in self._own.fed and not _FILLS.search(op_of(n))]
        if family(op_of(node)) in _PADS and len(fed) == 1 and self._is_true(*fed):
            self._unpadded = _places_in(self._own[node], self._own[fed[0]]) | self._unpadded
        if anchors:
            bisect.insort(self._matches.setdefault(self._own.shapes[node], []), (node, anchors[-1]))

    def layouts(self, node: fx.Node, other: fx.Node, starts: tuple[float, ...]) -> list[_Sampled]:
        shape, whole = self._own.shapes[node], self._target.shapes[other]
        if shape.numel() > whole.numel():
            return []
        ours = list(filter(self._is_true, self._earlier(self._own, node)))[:2]
        pairs = itertools.product(ours, [other, *self._earlier(self._target, other)][:6] * is_real(other))
        place = bisect.bisect(matches := self._matches.get(shape, []), (node,))
        beside = (
            (recent, form)
            for recent, anchor in matches[max(place - 2, 0) : place][::-1]
            for form in self._forms(anchor)
            if self._target.shapes.get(form) == whole
        )
        found = filter(None, itertools.starmap(self._learnt, itertools.chain(pairs, beside)))
        usual = self._usual(shape, whole, starts)
        # Each step of a decoder has values of the same shapes, and any of them would pass for this one.
        begins = {layout.first for layout in usual}
        return [*usual, *itertools.islice((one for one in found if not begins or one.first in begins), 4)]

    def _learn(self, node: fx.Node, other: fx.Node) -> _Sampled | None:
        layout = learnt_layout(self._own[node], self._target[other])
        return _sampled(layout, self._target.shapes[other]) if layout else None

    def guesses(
        self, node: fx.Node, value: Tensor, others: Sequence[fx.Node], starts: tuple[float, ...]
    ) -> Iterator[Guess]:
        """Of those that give the same elements, as views of one value do, only the first."""
        seen = set[tuple[fx.Node, float]]()
        parts = [(crop, plain(_sample(value[crop]))[0].numpy().ravel()) for crop in self.crops(value)]
        for other, (crop, own) in itertools.product(others, parts):
            shape = self._target.shapes[other]
            layouts = self._usual(value[crop].shape, shape, ()) if crop else self.layouts(node, other, starts)
            if not layouts or (whole := self._target[other]).is_complex() != value.is_complex():
                continue
            taken = _taken(whole, torch.stack([one.places for one in layouts]))
            rows, base = plain(taken)[0].numpy().reshape(len(layouts), -1), viewed(other)
            sizes = np.linalg.norm(rows, axis=1) + 1e-300
            errors = np.linalg.norm(rows - own, axis=1) / sizes
            cosines = rows @ own / sizes / (np.linalg.norm(own) or 1)
            for one, row, error, cosine in zip(layouts, rows, errors, cosines, strict=True):
                # Zeros, put in anywhere, make a sum match the term that is left.
                if (base, error) not in seen and (row.any() or not error):
                    seen.add((base, error))
                    yield Guess(other, one.layout, crop, float(error), float(cosine))


def _places_in(padded: Tensor, part: Tensor) -> dict[int, slice]:
    """For the size of each dimension that has grown, where the part lies: first, last or in the middle."""
    sizes = list(zip(padded.shape, part.shape, strict=False))
    for share in (0, 1, 0.5):
        crop = tuple(slice(at := int((most - size) * share), at + size) for most, size in sizes)
        if padded[crop].equal(part.to(padded.dtype)):
            return {most: span for (most, size), span in zip(sizes, crop, strict=True) if most > size}
    return {}


def _earlier_alike(values: Values, node: fx.Node) -> list[fx.Node]:
    behind, shape = ancestors(node, lambda _: False, _LOOKED_BACK)[1:], values.shapes[node]
    return [n for n in behind if values.shapes.get(n) == shape and n in values.fed and is_real(n)]


def _forms(node: fx.Node) -> list[fx.Node]:
    """The node and its views."""
    return [node, *(form for user in node.users if is_view(user) for form in _forms(user))]


def _usual(shape: torch.Size, whole: torch.Size, starts: tuple[float, ...]) -> list[_Sampled]:
    return [_sampled(layout, whole) for layout in usual_layouts(shape, whole, starts)]


def _sampled(layout: Layout, whole: torch.Size) -> _Sampled:
    places = layout(torch.arange(whole.numel()).view(whole))
    return _Sampled(layout, _sample(places), int(places.min()))


def _taken(tensor: Tensor, places: Tensor) -> Tensor:
    return (tensor.float() if tensor.itemsize == 1 else tensor).take(places)


def _sample(tensor: Tensor) -> Tensor:
    count = tensor.numel()
    return _taken(
        tensor, torch.arange(min(count, _SAMPLED)) * (1 if count <= _SAMPLED else 1_000_003) % count
    )
