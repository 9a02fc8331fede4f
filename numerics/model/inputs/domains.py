"""What each input of a call may hold. Every call that we make up takes its values from this."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from numerics._support.tensors import is_inexact

Kind = Literal["real", "mask", "ids", "positions", "lengths", "integer", "fixed"]
Span = tuple[float, float]
_ALONE = 8
"""Beyond this many inputs, those whose names differ only in numbers change together, as a cache's do."""
_SURELY_SORTED = 8
"""So many numbers in a row are not in order by chance."""
_FILL = -1e4


@dataclass(frozen=True)
class Domain:
    """The valid values of one input."""

    name: str
    dtype: torch.dtype
    kind: Kind
    seen: Span = (0.0, 0.0)
    """The finite values of the samples, and zero."""
    limits: Span | None = None
    """What the user says that it may hold."""
    rows: int | None = None
    """The length of the shortest table that it indexes."""
    kept: float = 1
    dropped: float = 0
    """For a mask, what stands at a place that counts, and at one that is padding."""
    is_sorted: bool = False
    sets_sizes: bool = False
    """Whether some tensor's size follows from its values, so that large ones would exhaust the memory."""

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> "Domain":
        """As far as one example shows it."""
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or not tensor.numel():
            return cls(name, tensor.dtype, "fixed")
        values = torch.atleast_1d(widened(tensor))
        domain = cls(name, tensor.dtype, "real").covering(tensor)
        if tensor.is_complex():
            return domain
        if _is_mask(tensor, values):
            fill = float(values.min())
            kept = 0 if fill < 0 else int(values[..., 0].double().mean() >= 0.5 or tensor.is_floating_point())
            return replace(domain, kind="mask", kept=kept, dropped=fill if fill < 0 else 1 - kept)
        is_rising, levels = bool((values[..., 1:] >= values[..., :-1]).all()), len(values.unique())
        if is_inexact(tensor):
            return replace(domain, is_sorted=is_rising and min(levels, values.shape[-1]) >= _SURELY_SORTED)
        # Offsets and positions are sorted, and their order is their meaning.
        kind: Kind = "integer" if levels <= 2 else "positions" if is_rising else "ids"
        return replace(domain, kind=kind, is_sorted=kind == "positions")

    @classmethod
    def declared(cls, name: str, dtype: torch.dtype, rank: int, rows: int | None) -> "Domain":
        """As far as its name and its type show it, where there is no example."""
        word = name.lower()
        kinds: dict[Kind, object] = {
            "mask": "mask" in word,
            "real": dtype.is_floating_point or dtype.is_complex,
            "lengths": dtype != torch.bool and re.search("len(gth)?s?$", word),
            "positions": dtype != torch.bool and "position" in word and rank,
            "ids": rows,
        }
        return cls(name, dtype, next((kind for kind, holds in kinds.items() if holds), "integer"), rows=rows)

    def covering(self, tensor: Tensor) -> "Domain":
        """The domain with one more sample seen."""
        low, high = span_of(tensor)
        return replace(self, seen=(min(low, self.seen[0]), max(high, self.seen[1])))

    def is_ordinary(self, tensor: Tensor) -> bool:
        """Whether its values are inside the samples' own range. Any padding is."""
        return self.kind == "mask" or self.covering(tensor).seen == self.seen

    def drawn(self, shape: Sequence[int], length: int, positive: bool) -> Tensor:
        """Ordinary values, from torch's own generator. `length` is that of the call's sequences."""
        is_flat = len(shape) < 2
        if self.kind in ("mask", "lengths"):
            return torch.full(shape, self.kept if self.kind == "mask" else length, dtype=self.dtype)
        if self.kind == "real":
            return (torch.rand(shape) + 0.5 if positive or is_flat else torch.randn(shape)).to(self.dtype)
        if self.dtype == torch.bool:
            return torch.zeros(shape, dtype=self.dtype) if is_flat else torch.rand(shape) < 0.5
        if self.kind == "positions":
            return torch.arange(shape[-1], dtype=self.dtype).expand(shape).clone()
        if self.rows:
            return torch.randint(self.rows, shape).to(self.dtype)
        return torch.randint(256 if self.dtype == torch.uint8 else 2, shape).add(is_flat).to(self.dtype)

    def fitted(self, values: Tensor) -> Tensor:
        """Wide values as the input takes them: inside its limits and its dtype, and in order if it was."""
        if self.dtype == torch.bool or values.is_complex():
            return values.to(self.dtype)
        form = torch.finfo(self.dtype) if self.dtype.is_floating_point else torch.iinfo(self.dtype)
        low, high = self.limits or (-math.inf, math.inf)
        if self.dtype.is_floating_point:
            inside = values.clamp(max(low, form.min), min(high, form.max))
            values = torch.where(values.isfinite(), inside, values)
        else:
            values = values.clamp(math.ceil(max(low, form.min)), math.floor(min(high, form.max, 2**63 - 1)))
        return (values.sort().values if self.is_sorted else values).to(self.dtype)


def widened(tensor: Tensor) -> Tensor:
    """A dense copy on the CPU, in the widest dtype of its sort."""
    wide = torch.complex128 if tensor.is_complex() else torch.float64 if is_inexact(tensor) else torch.int64
    return tensor.detach().to("cpu", wide, copy=True, memory_format=torch.contiguous_format)


def span_of(tensor: Tensor) -> Span:
    """The least and the greatest of its finite values. Zeros where it has none."""
    values = widened(tensor)
    values = torch.view_as_real(values) if values.is_complex() else values
    values = values[values.isfinite()]
    return (values.min().item(), values.max().item()) if values.numel() else (0.0, 0.0)


def changing_together(names: Iterable[str]) -> list[list[str]]:
    """The inputs in groups, of which one is changed at a time."""
    names, groups = list(names), dict[str, list[str]]()
    for name in names:
        groups.setdefault(re.sub(r"\d+", "", name) if len(names) > _ALONE else name, []).append(name)
    return list(groups.values())


def _is_mask(tensor: Tensor, values: Tensor) -> bool:
    """Whether it holds only 0 and 1, or only 0 and a fill. One float, or floats that are all 0, are none."""
    if tensor.is_floating_point() and (tensor.numel() == 1 or not values.any()):
        return False
    return bool(((values == 0) | (values == 1)).all() or ((values == 0) | (values <= _FILL)).all())
