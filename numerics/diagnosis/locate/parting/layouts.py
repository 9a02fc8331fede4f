"""How far apart two tensors are, and the ways in which one may lie in the other."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

Layout = Callable[[Tensor], Tensor]
"""Takes elements of one of the target's values, and arranges them as the candidate does."""
Crop = tuple[slice, ...]
"""The part of one of the candidate's values that is not padding. It is empty for the whole."""
EXACT = 1e-10
"""Two float64 computations of one value agree within this."""
_MASKED = -1e8
_UNLIKE = 0.25
_MOST_LAYOUTS, _BLOCK = 24, 1 << 20


def plain(tensor: Tensor) -> tuple[Tensor, Tensor | None]:
    """Real float64 values with zero for NaN, inf and a mask's fill, and a code for each of those, if any."""
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    values = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()
    low, high = values.aminmax()
    if float(low) > _MASKED and float(high) < math.inf:
        return values, None
    codes = (values <= _MASKED).byte() + 2 * values.isposinf() + 3 * values.isnan()
    return values.masked_fill(codes > 0, 0), codes


def figures(tensor: Tensor) -> np.ndarray:
    """Sums that no reordering of the elements changes."""
    sums = np.zeros(5)
    for values, codes in map(plain, blocks(tensor)):
        flat, odd = values.numpy().ravel("K"), 0 if codes is None else int(codes.sum())
        sums += flat.size, odd, np.abs(flat).sum(), flat.dot(flat), flat.sum()
    sums[3] = math.sqrt(sums[3] * sums[0])
    return sums


def blocks(tensor: Tensor) -> Sequence[Tensor]:
    """Its rows, a few at a time, so that a table of embeddings is never in float64 as a whole."""
    return tensor.chunk(tensor.numel() // _BLOCK + 1) if tensor.numel() > _BLOCK else [tensor]


def alike(table: np.ndarray, own: np.ndarray, tolerance: float) -> np.ndarray:
    """Which rows of `figures` are those of a tensor with the same elements, within a relative error."""
    limits = np.array([0, 0, 1, 1, 1]) * tolerance * own[3]
    return (np.abs(table - own) <= limits).all(-1)


def distance(own: Tensor, wanted: Tensor) -> float:
    """The relative L2 error, or a quarter of the largest error over the largest value if that is more."""
    if own.shape != wanted.shape or own.is_complex() != wanted.is_complex():
        return math.inf
    (first, codes), (second, others) = plain(own), plain(wanted)
    is_odd = (codes is None) != (others is None) or not (others is None or others.equal(codes))  # type: ignore[arg-type]
    gap = first - second
    if not (size := float(second.norm())):
        return float(is_odd or bool(gap.any()))
    peak = float(gap.abs().max()) / float(second.abs().max()) / 4
    return max(float(gap.norm()) / size, peak) + _UNLIKE * is_odd


def put_in(value: Tensor, true: Tensor, crop: Crop = ()) -> Tensor:
    """The true values in the dtype, the strides and the padding of the candidate's."""
    if value[crop].shape != true.shape:
        return true.to(value.dtype)
    mended = torch.empty_like(value).copy_(value)
    mended[crop] = true
    return mended


def found_in(ordered: np.ndarray, values: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Which of the values a sorted array has, and where."""
    slack = EXACT * (np.abs(values) + scale) / 100
    places = np.minimum(np.searchsorted(ordered, values - slack), len(ordered) - 1)
    return np.abs(ordered[places] - values) <= slack, places


def learnt_layout(own: Tensor, whole: Tensor) -> Layout | None:
    """Where in `whole` each element of `own` is, if all of them are. This is any order at all."""
    if own.is_complex() or whole.is_complex():
        return None
    values, others = plain(own)[0].flatten().numpy(), plain(whole)[0].flatten().numpy()
    scale = float(np.abs(values).mean())
    if np.abs(others - values.max()).min() > EXACT * scale:
        return None
    order = others.argsort(kind="stable")
    found, places = found_in(others[order], values, scale)
    index = torch.from_numpy(order[places]).view(own.shape)
    return (lambda tensor: tensor.flatten()[index]) if found.all() else None


def by_rank(own: Tensor) -> Layout:
    """The layout that puts each element where the one of its rank is. Only a tiny error shows anything."""
    return lambda tensor: tensor.flatten().sort().values[own.flatten().argsort().argsort()].view(own.shape)


def usual_layouts(shape: Sequence[int], whole: Sequence[int], starts: Sequence[float]) -> list[Layout]:
    """Reshapes and transposes, or else slices that begin at one of these shares of a dimension."""
    sizes, full = [size for size in shape if size != 1], [size for size in whole if size != 1]
    if math.prod(sizes) != math.prod(full):
        return list(itertools.islice(_slices(shape, sizes, full, starts), _MOST_LAYOUTS)) if starts else []

    def permuted(order: tuple[int, ...]) -> Layout:
        return lambda tensor: tensor.reshape(full).permute(order).reshape(shape)

    same = tuple(range(len(full)))
    orders = itertools.permutations(same) if len(full) < 6 else ()
    fitting = (order for order in orders if order != same and _merges([full[dim] for dim in order], sizes))
    return [permuted(order) for order in (same, *itertools.islice(fitting, _MOST_LAYOUTS))]


def _merges(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether one shape is the other with some neighbouring dimensions joined."""
    ours, theirs = ({math.prod(shape[: dim + 1]) for dim in range(len(shape))} for shape in (first, second))
    return ours <= theirs or theirs <= ours


def _slices(
    shape: Sequence[int], sizes: list[int], full: list[int], starts: Sequence[float]
) -> Iterator[Layout]:
    def sliced(spans: Sequence[slice]) -> Layout:
        return lambda tensor: tensor.reshape(full)[tuple(spans)].reshape(shape)

    def offsets(size: int, most: int, is_alone: bool) -> list[slice]:
        places = dict.fromkeys(
            [*(round(start * most) for start in starts), *[0] * (size > 1 or not is_alone)]
        )
        return [slice(at, at + size) for at in places if at + size <= most]

    ways = []
    for dims in itertools.combinations(range(len(full)), len(sizes)):
        pairs = [(sizes[dims.index(dim)] if dim in dims else 1, most) for dim, most in enumerate(full)]
        if all(size <= most for size, most in pairs):
            ways.append((sum(size < most for size, most in pairs), pairs))
    for count, pairs in ways:
        if count == min(ways)[0] <= 2:
            yield from map(sliced, itertools.product(*(offsets(*pair, count == 1) for pair in pairs)))
