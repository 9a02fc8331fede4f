"""Where in the model an error of decoding enters, as far as the cache shows it."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from numerics._support.formats.precision import Precision
from numerics._support.formats.rounding import roundoff
from numerics.comparison.decoding.replies import Reply, plain_copier, running_plainly
from numerics.comparison.reference import NoReferenceError
from numerics.model.decoding.steps import cache_in, tensors_of
from numerics.reference.judge.measure import measure

_STANDS_OUT = 4
_LEAST = {"float32": 256 * roundoff("float32"), "float64": 256 * roundoff("float64")}
"""The cache that it is held against is no wider than these, so a smaller error cannot be told."""


@dataclass(frozen=True)
class Entry:
    """The first layer whose cache is off."""

    layer: int
    relative_l2: float
    is_stored_wrongly: bool
    """Whether the prompt's own entries are off, though the first step was right."""

    def __str__(self) -> str:
        if self.is_stored_wrongly:
            return f"it enters at layer {self.layer}'s cache"
        since = f", after layer {self.layer - 1}'s" if self.layer else ""
        return f"it enters at or before layer {self.layer}'s cache{since}"


def entry_of(cache: Mapping[str, Tensor], reply: Reply, dtype: str, first_failure: int) -> Entry | None:
    """Hold the cache after the last step against the one that a single pass fills."""
    exact, sound = _filled(reply, None), _filled(reply, dtype)
    call = reply.reference.source.target.sample.kwargs
    mask = None if "decoder_input_ids" in call else call.get("attention_mask")
    found = []
    for path, truth in exact.items():
        layer, theirs = re.search(r"\[(\d+)\]", path), cache.get(f"output[{path!r}]")
        if not layer or theirs is None or path not in sound or theirs.shape != truth.shape:
            continue
        values = theirs, sound[path], truth
        if mask is not None and mask.ndim == 2 and truth.ndim == 4 and truth.shape[2] == mask.shape[1]:
            live = mask.bool()[:, None, :, None]  # What padding leaves there is never read.
            values = theirs.where(live, 0), sound[path].where(live, 0), truth.where(live, 0)
        if error := _error(values, dtype):
            old = truth.shape[2] - reply.tokens.shape[1] + 1 if truth.ndim == 4 else 0
            is_stored = first_failure and old > 0 and _error([part[:, :, :old] for part in values], dtype)
            found.append(Entry(int(layer[1]), error, bool(is_stored)))
    return min(found, key=lambda entry: (entry.layer, not entry.is_stored_wrongly), default=None)


def _error(values: Sequence[Tensor], dtype: str) -> float:
    """The relative L2 error, or 0 if rounding explains it."""
    actual, sound, truth = values
    error, noise = (measure(value, truth).relative_l2 for value in (actual, sound))
    return error if error > max(_STANDS_OUT * noise, _LEAST.get(dtype) or 2 * roundoff(dtype)) else 0.0


def _filled(reply: Reply, dtype: str | None) -> dict[str, Tensor]:
    source = reply.reference.source
    assert source.eager
    copier = plain_copier(Precision(dtype), source.eager)
    with contextlib.suppress(NoReferenceError), running_plainly(source.eager, source.seed):
        call = {**copier.sample(source.target.sample).kwargs, "use_cache": True}
        return tensors_of(cache_in(copier.model(source.target.model)(**call)))
    return {}
