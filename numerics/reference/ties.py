"""Indices that an op picks by score, and the scores that other indices would select."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from numerics._support.torch_internals import Args, Kwargs, OpOverload, named_arguments
from numerics.policy.ops import family

_OPEN = ("topk", "sort", "argsort", "kthvalue", "median", "nanmedian", "mode")
SELECTING = (*_OPEN, "argmax", "argmin", "max", "min")
"""The families whose integer result, where they have one, indexes their first argument."""


@dataclass(frozen=True)
class Selection:
    """The scores that an op picks indices into, and where its right indices point."""

    scores: Tensor
    dim: int
    places: Tensor
    """For each right index, the place of its score among the flattened scores."""
    is_open: bool
    """Whether PyTorch leaves ties open, as it does for topk and an unstable sort."""
    key: str | None = None
    """The name of the decision, under which other runs keep their scores."""

    def places_of(self, actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
        """Where `actual` points, and which of its indices are in range and not repeated."""
        inside = actual.long().clamp(0, self.scores.shape[self.dim] - 1)
        places = self.places + (inside - expected.long()) * math.prod(self.scores.shape[self.dim + 1 :])
        return places, (inside == actual) & (_repeats(places) <= _repeats(self.places))

    def gaps(self, places: Tensor, scores: Tensor | None = None) -> Tensor:
        """The scores at `places` less those of the right indices. `scores` are another run's."""
        flat = (self.scores if scores is None else scores).reshape(-1)
        picked, wanted = flat[places], flat[self.places]
        equal = (picked == wanted) | (picked.isnan() & wanted.isnan())
        return torch.where(equal, 0.0, picked.double() - wanted.double())

    def reconcile(self, actual: Tensor, expected: Tensor) -> Tensor:
        """`expected`, with `actual`'s index wherever that is another valid way to break a tie."""
        if not self.is_open or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return expected
        places, valid = self.places_of(actual, expected)
        picked, wanted = (self.scores.reshape(-1)[tensor] for tensor in (places, self.places))
        equal = (picked == wanted) | (picked.isnan() & wanted.isnan())
        return torch.where(valid & equal, actual, expected)


def _repeats(places: Tensor) -> Tensor:
    _, which, counts = places.unique(return_inverse=True, return_counts=True)
    return torch.as_tensor(counts[which])


def selection_of(
    op: OpOverload, args: Args, kwargs: Kwargs, indices: object, key: str | None = None
) -> Selection | None:
    """For a call whose last result is `indices`, if it picks by score."""
    name = family(str(op))
    if name not in SELECTING or not isinstance(indices, Tensor) or indices.dtype != torch.int64:
        return None
    given = named_arguments(op, args, kwargs)
    scores = given["self"]
    if "dim" not in given or not (scores.ndim and indices.numel()):
        return None
    is_open = name in _OPEN and not given.get("stable")
    if given["dim"] is None:
        return Selection(scores.reshape(-1), 0, indices, is_open, key)
    dim = given["dim"] % scores.ndim
    kept = indices if indices.ndim == scores.ndim else indices.unsqueeze(dim)
    places = torch.arange(scores.numel()).view(scores.shape).gather(dim, kept)
    return Selection(scores, dim, places.reshape(indices.shape), is_open, key)
