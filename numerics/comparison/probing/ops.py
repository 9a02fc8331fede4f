"""The ops that can be probed, each written as a function of a table of rows."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from numerics._support.errors import NumericsError, unknown
from numerics.comparison.probing.hidden import HiddenSum
from numerics.policy.ops import family, op_name

_COLUMNS = 16
_EPS = 1e-30


@dataclass(frozen=True)
class PlainSum:
    """An op that gives its sum, or its mean, as it is."""

    function: Callable[..., Tensor]
    """Gives each row's sum in the first column. It gets `operand` too, which a compiler cannot fold."""
    operand: Callable[[int, torch.dtype], Tensor] | None = None
    averages: bool = False


def _ones(*shape: int) -> Callable[[int, torch.dtype], Tensor]:
    return lambda terms, dtype: torch.ones(terms * _COLUMNS, dtype=dtype).reshape(shape)


def _slots(terms: int, dtype: torch.dtype) -> Tensor:
    return torch.arange(terms) * 0


PROBES: dict[str, tuple[str, PlainSum | HiddenSum]] = {
    "sum": ("aten.sum.dim_IntList", PlainSum(lambda x: x.sum(-1, keepdim=True))),
    "mean": ("aten.mean.dim", PlainSum(lambda x: x.mean(-1, keepdim=True), averages=True)),
    "var": (
        "aten.var.correction",
        HiddenSum(lambda x: x.var(-1, correction=0, keepdim=True), 1, centred=True),
    ),
    "cumsum": ("aten.cumsum.default", PlainSum(lambda x: x.cumsum(-1)[:, -1:])),
    "matmul": ("aten.matmul.default", PlainSum(torch.matmul, _ones(-1, _COLUMNS))),
    "convolution": (
        "aten.convolution.default",
        PlainSum(lambda x, w: F.conv2d(x.reshape(len(x), -1, 2, 2), w).flatten(1), _ones(_COLUMNS, -1, 2, 2)),
    ),
    "softmax": ("aten.softmax.int", HiddenSum(lambda x: x.softmax(-1), -1, squares=False)),
    "layer_norm": (
        "aten.layer_norm.default",
        HiddenSum(lambda x: F.layer_norm(x, x.shape[-1:], eps=_EPS), -0.5, centred=True),
    ),
    "group_norm": (
        "aten.group_norm.default",
        HiddenSum(
            lambda x: F.group_norm(x.reshape(len(x), 4, -1), 1, eps=_EPS).flatten(1), -0.5, centred=True
        ),
    ),
    "rms_norm": ("aten.rms_norm.default", HiddenSum(lambda x: F.rms_norm(x, x.shape[-1:], eps=_EPS), -0.5)),
    "scatter_add": (
        "aten.scatter_add.default",
        PlainSum(lambda x, slots: x.new_zeros(len(x), 2).scatter_add(1, slots.expand(x.shape), x), _slots),
    ),
    "index_add": (
        "aten.index_add.default",
        PlainSum(lambda x, slots: x.new_zeros(2, len(x)).index_add(0, slots, x.t().contiguous()).t(), _slots),
    ),
    "index_put": (
        "aten.index_put.default",
        PlainSum(
            lambda x, slots: x.new_zeros(2, len(x)).index_put((slots,), x.t(), accumulate=True).t(), _slots
        ),
    ),
}
_ON_REQUEST = ("index_add", "index_put")
_NORMS = ("layer_norm", "group_norm", "rms_norm")
_GROUPS = {
    "norm": _NORMS,
    "norms": _NORMS,
    "scatter": ("scatter_add",),
    "conv": ("convolution",),
    "linear": ("matmul",),
}


def probe_names(spellings: Iterable[str]) -> list[str]:
    names: list[str] = []
    for spelling in spellings:
        word = spelling.strip().lower()
        try:
            found = _GROUPS.get(word) or (family(op_name(word)),)
        except NumericsError:
            found = (word,)
        if found[0] not in PROBES:
            raise NumericsError(unknown("op to probe", spelling, PROBES))
        names += found
    return list(dict.fromkeys(names or (name for name in PROBES if name not in _ON_REQUEST)))
