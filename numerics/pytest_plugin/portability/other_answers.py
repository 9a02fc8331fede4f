"""For a decomposition that has many right answers, another than the CPU's."""

import torch
from torch import Tensor

from numerics.policy.ops import family

_VECTORS = {
    "linalg_svd": {0: -1, 2: -2},
    "linalg_eigh": {1: -1},
    "linalg_eig": {1: -1},
    "linalg_qr": {0: -1, 1: -2},
    "linalg_eigvals": {},
}
"""The results that are unique only up to the sign of each vector, with the dim that counts the vectors."""
_VALUES = {"linalg_svd": 1, "linalg_eigh": 0}
"""The result that the vectors are sorted by."""
_TIE = 4
"""Values are equal within this many steps of the largest."""


def _name(op: str) -> str:
    return family(op).lstrip("_")


def has_many_answers(op: str) -> bool:
    return _name(op) in _VECTORS


def other_answer(op: str, results: list[Tensor], mirrored: bool, eps: float) -> list[Tensor]:
    """The results with every second vector negated. `mirrored` negates the others, and reverses ties."""
    name, results = _name(op), list(results)
    if mirrored and name in ("linalg_eig", "linalg_eigvals"):
        results = [tensor.flip(-1) for tensor in results]
    for index, dim in _VECTORS.get(name, {}).items():
        if results[index].ndim < 2 or not results[index].numel():
            continue
        vectors = results[index].movedim(dim, -1).clone()
        if mirrored and name in _VALUES:
            order = _ties_reversed(results[_VALUES[name]], vectors.shape[-1], eps)
            vectors = vectors.take_along_dim(order.unsqueeze(-2), -1)
        vectors[..., int(mirrored) :: 2].neg_()
        results[index] = vectors.movedim(-1, dim)
    return results


def _ties_reversed(values: Tensor, count: int, eps: float) -> Tensor:
    """An order of `count` vectors. Those beyond the values only complete the basis, so they tie too."""
    gaps = values.diff(prepend=values[..., :1]).abs() > _TIE * eps * values.abs().amax(-1, keepdim=True)
    groups = torch.nn.functional.pad(gaps.cumsum(-1), (0, count - values.shape[-1]), value=count)
    return (groups * count - torch.arange(count)).argsort()
