"""Reductions, scans, softmax and picks by score."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from numerics.onnx.ops.movement import flatten
from numerics.onnx.ops.registry import Ints, NodeCall, listed, op, ops, single

Reduce = Callable[[Tensor, list[int], bool], Tensor]


def _reduction(reduce: Reduce) -> Callable[..., Tensor]:
    def compute(
        x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        chosen = listed(axes) or ([] if noop_with_empty_axes else list(range(x.ndim)))
        result = reduce(x, chosen, bool(keepdims)) if chosen else reduce(x.unsqueeze(0), [0], False)
        return result if result.dtype == x.dtype else result.to(x.dtype)

    return compute


def _real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double()


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    axes = sorted(axis % x.ndim for axis in axes)
    if len(axes) == 1:
        return x.prod(axes[0], keep)
    result = x.movedim(axes, list(range(len(axes)))).flatten(0, len(axes) - 1).prod(0)
    return (
        result.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)]) if keep else result
    )


def _extreme(largest: bool) -> Reduce:
    def reduce(x: Tensor, axes: list[int], keep: bool) -> Tensor:
        if x.numel():
            return x.amax(axes, keep) if largest else x.amin(axes, keep)
        if x.is_floating_point() or x.dtype == torch.bool:
            ends: Any = (torch.inf, -torch.inf) if x.is_floating_point() else (True, False)
        else:
            ends = torch.iinfo(x.dtype).max, torch.iinfo(x.dtype).min
        return torch.full(x.sum(axes, keep).shape, ends[largest], dtype=x.dtype)

    return reduce


_REDUCTIONS: dict[str, Reduce] = {
    "Sum": torch.sum,
    "Mean": lambda x, axes, keep: _real(x).mean(axes, keep),
    "Max": _extreme(True),
    "Min": _extreme(False),
    "Prod": _product,
    "L1": lambda x, axes, keep: x.abs().sum(axes, keep),
    "L2": lambda x, axes, keep: torch.linalg.vector_norm(_real(x), 2, axes, keep),
    "SumSquare": lambda x, axes, keep: (x * x).sum(axes, keep),
    "LogSum": lambda x, axes, keep: x.sum(axes, keep).log(),
    "LogSumExp": lambda x, axes, keep: _real(x).logsumexp(axes, keep),
}
ops({f"Reduce{name}": _reduction(reduce) for name, reduce in _REDUCTIONS.items()})


def _pick(pick: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def compute(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - pick(x.flip(axis), axis, bool(keepdims))
        return pick(x, axis, bool(keepdims))

    return compute


def _running(scan: Callable[..., Tensor], neutral: int) -> Callable[..., Tensor]:
    def compute(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        dim = single(axis)
        x = x.flip(dim) if reverse else x
        if exclusive and x.numel():
            x = torch.cat([torch.full_like(x.narrow(dim, 0, 1), neutral), x], dim).narrow(
                dim, 0, x.shape[dim]
            )
        x = scan(x, dim) if x.is_floating_point() else scan(x, dim, dtype=x.dtype)
        return x.flip(dim) if reverse else x

    return compute


def _along_axis(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def compute(x: Tensor, *, at: NodeCall, axis: int | None = None) -> Tensor:
        axis = (-1 if at.opset >= 13 else 1) if axis is None else axis
        if at.opset >= 13 or axis in (-1, x.ndim - 1):
            return function(x, axis)
        return function(flatten(x, axis=axis), 1).reshape(x.shape)

    return compute


@op("TopK")
def _top_k(x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    # Of equal values ONNX takes the first, which torch's topk does not promise.
    values, indices = x.sort(dim=axis, descending=bool(largest), stable=True)
    count = single(k)
    return values.narrow(axis, 0, count), indices.narrow(axis, 0, count)


ops(
    {
        "ArgMax": _pick(torch.argmax),
        "ArgMin": _pick(torch.argmin),
        "CumSum": _running(torch.cumsum, 0),
        "CumProd": _running(torch.cumprod, 1),
        "LogCumSumExp": lambda x, axis=0: x.logcumsumexp(axis),
        "Softmax": _along_axis(torch.softmax),
        "LogSoftmax": _along_axis(torch.log_softmax),
        "Hardmax": _along_axis(lambda x, axis: torch.zeros_like(x).scatter(axis, x.argmax(axis, True), 1)),
    }
)
