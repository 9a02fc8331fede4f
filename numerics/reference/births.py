"""Where NaN and inf start in the float64 truth, and what they leave of its outputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.tensors import is_inexact, map_tensors, tensors_in
from numerics._support.torch_internals import Args, Kwargs
from numerics.model.program.nodes import float_dtypes, info, op_of
from numerics.policy.ops import families, family, op_class

_MOST, _NEARLY_ALL = 0.5, 0.9
"""An output is lost beyond the first share, or beyond the second where the model puts numbers in for NaN."""
UNINITIALISED = families("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")


@dataclass(frozen=True)
class Birth:
    """The first op that gives NaN, or inf, from inputs that have none."""

    node: fx.Node
    what: str

    def __str__(self) -> str:
        return f"the {self.what} that {op_of(self.node)} in {info(self.node).module or 'the model'} makes"


class Births:
    """Hears of each op of one run."""

    def __init__(self) -> None:
        self.nan: Birth | None = None
        self.inf: Birth | None = None
        self._narrowed: Birth | None = None
        """An overflow in a cast that the model itself spells out."""

    def note(self, node: fx.Node, args: Args, kwargs: Kwargs, result: Any, is_narrowed: bool) -> None:
        if not self.nan and makes_nan(node, args, kwargs, result):
            self.nan = Birth(node, "NaN")
        if (is_narrowed or not self.inf) and _computes(node) and _has(torch.isinf, result):
            is_asked = any(
                isinstance(value, float) and math.isinf(value) for value in (*args, *kwargs.values())
            )
            if not is_asked and not _has(torch.isinf, (args, kwargs)):
                self.inf = self.inf or Birth(node, "inf")
                self._narrowed = self._narrowed or (Birth(node, "inf") if is_narrowed else None)

    def loss_of(self, value: Tensor, replaced: Tensor | None) -> str | None:
        """Why an output shows nothing, if so. `replaced` is the output with numbers in place of each NaN."""
        if not value.numel() or not (self.nan or self.inf or is_inexact(value)):
            return None
        lost = torch.zeros(value.shape, dtype=torch.bool)
        if self.nan and replaced is not None:
            lost = (
                ~((replaced == value) | (replaced.isnan() & value.isnan()))
                if replaced.shape == value.shape
                else ~lost
            )
        birth = self.nan if bool(lost.any()) else self._narrowed or self.inf
        if is_inexact(value):
            lost |= ~value.isfinite() if self.inf else False
            if not birth and _has(torch.isinf, value) and not bool(value.isfinite().any()):
                return "the truth has no finite value"
        if not (count := int(lost.sum())):
            return None
        most = _NEARLY_ALL if is_inexact(value) and bool(value[lost].isfinite().all()) else _MOST
        if count > most * value.numel() or birth is self._narrowed or not is_inexact(value):
            return f"even in float64, {count:,} of its {value.numel():,} elements come from {birth}"
        return None


def makes_nan(node: fx.Node, args: Args, kwargs: Kwargs, result: Any) -> bool:
    """Whether an op gives NaN where no input has one, or casts one to an integer, which is undefined."""
    if not _computes(node):
        return False
    if _casts_to_integers(node):
        return _has(torch.isnan, args[0])
    return _has(torch.isnan, result) and not _has(
        torch.isnan,
        [
            value
            for source, value in zip(node.args, args, strict=True)
            if not (isinstance(source, fx.Node) and source.op == "get_attr")
        ],
    )


def with_stand_ins(node: fx.Node, args: Args, result: Any) -> Any:
    """The result with a different odd number for each NaN, so that whatever reads one changes."""

    def replaced(value: Tensor, where: Tensor) -> Tensor:
        numbers = torch.rand(value.shape, generator=torch.Generator().manual_seed(0)) * 1.8 - 0.8
        return torch.where(
            where, (numbers if is_inexact(value) else 50 * numbers.abs() + 1).to(value.dtype), value
        )

    if _casts_to_integers(node):
        return replaced(result, args[0].isnan())
    return map_tensors(lambda value: replaced(value, value.isnan()) if is_inexact(value) else value, result)


def _computes(node: fx.Node) -> bool:
    name = op_of(node)
    return op_class(name) != "movement" and family(name) not in UNINITIALISED and bool(node.all_input_nodes)


def _casts_to_integers(node: fx.Node) -> bool:
    return op_class(op_of(node)) == "cast" and not float_dtypes(node) and info(node).dtypes != (torch.bool,)


def _has(test: Callable[[Tensor], Tensor], values: Any) -> bool:
    """A sum is finite unless a term is not, and is the quickest way to know."""
    floats = (
        value.to(torch.complex64) if value.dtype == torch.complex32 else value
        for value in tensors_in(values)
        if is_inexact(value) and value.itemsize > 1 and value.layout == torch.strided
    )
    return any(not bool(value.sum().isfinite()) and bool(test(value).any()) for value in floats)
